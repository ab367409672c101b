//! Memory that touches an inaccessible page, so that one byte too many is a crash.

#[cfg(unix)]
pub use mapped::{allocate, free};
#[cfg(not(unix))]
pub use unguarded::{allocate, free};

/// Says that there are no guard pages, where there are none.
pub fn notice_if_unguarded() {
    if cfg!(not(unix)) {
        super::notice("guard pages are not checked, because this system has no mmap");
    }
}

#[cfg(unix)]
mod mapped {
    use std::alloc::Layout;
    use std::ptr::null_mut;

    fn page_size() -> usize {
        // SAFETY: this only asks for a number.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    /// Memory with the guard right after its end, or else right before its start. Null if there is
    /// none to be had.
    pub fn allocate(layout: Layout, at_end: bool) -> *mut u8 {
        let page = page_size();
        let open = layout.size().next_multiple_of(page);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a private mapping is made, and all but its first and last page are opened.
        unsafe {
            let mapping = libc::mmap(null_mut(), open + 2 * page, libc::PROT_NONE, flags, -1, 0);
            if mapping == libc::MAP_FAILED {
                return null_mut();
            }
            // qemu refuses to open no page at all.
            if open > 0
                && libc::mprotect(mapping.add(page), open, libc::PROT_READ | libc::PROT_WRITE) != 0
            {
                libc::munmap(mapping, open + 2 * page);
                return null_mut();
            }
            mapping
                .add(if at_end {
                    page + open - layout.pad_to_align().size()
                } else {
                    page
                })
                .cast()
        }
    }

    /// # Safety
    /// `start` came from [`allocate`] with this layout, and is not used again.
    pub unsafe fn free(start: *mut u8, layout: Layout) {
        let page = page_size();
        // SAFETY: on either side, the memory starts in the second page of its own mapping.
        unsafe {
            let mapping = start.sub(start.addr() % page + page);
            libc::munmap(
                mapping.cast(),
                layout.size().next_multiple_of(page) + 2 * page,
            );
        }
    }
}

#[cfg(not(unix))]
mod unguarded {
    use std::alloc::{GlobalAlloc, Layout, System};

    fn not_empty(layout: Layout) -> Layout {
        Layout::from_size_align(layout.size().max(1), layout.align()).unwrap()
    }

    /// Ordinary memory. Null if there is none to be had.
    pub fn allocate(layout: Layout, _at_end: bool) -> *mut u8 {
        // SAFETY: the size is not zero.
        unsafe { System.alloc(not_empty(layout)) }
    }

    /// # Safety
    /// `start` came from [`allocate`] with this layout, and is not used again.
    pub unsafe fn free(start: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(start, not_empty(layout)) }
    }
}

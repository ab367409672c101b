//! Puts the engine's own buffers, its scratch and its packed weights, against inaccessible pages.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::Range;

use crate::common::{noise, pages};

/// The engine's buffers are whole cache lines, and nothing else in these tests has this alignment.
const BUFFER_ALIGNMENT: usize = 64;

thread_local!(static LAST_BUFFER: Cell<Option<Range<usize>>> = const { Cell::new(None) });

/// The result of `work`, and the addresses of the last buffer that it allocated on this thread, if
/// any.
pub fn with_last_buffer<T>(work: impl FnOnce() -> T) -> (T, Option<Range<usize>>) {
    LAST_BUFFER.set(None);
    (work(), LAST_BUFFER.take())
}

/// Guards whatever it allocates. Zeroing and growing come with the trait.
struct Buffers;

// SAFETY: `pages` gives fresh memory of the layout, and takes it back with the same one.
unsafe impl GlobalAlloc for Buffers {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // The side follows from the size alone, so that a crash comes back when its test is run
        // again.
        let at_end = noise(layout.size() as u64, 1).all(|bits| !bits.is_multiple_of(4));
        let start = pages::allocate(layout, at_end);
        LAST_BUFFER.set(Some(start.addr()..start.addr() + layout.size()));
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { pages::free(start, layout) }
    }
}

struct ByAlignment;

fn allocator_of(layout: Layout) -> &'static dyn GlobalAlloc {
    if layout.align() == BUFFER_ALIGNMENT {
        &Buffers
    } else {
        &System
    }
}

// SAFETY: an allocation never changes its alignment, so every call for it goes to the same
// allocator.
unsafe impl GlobalAlloc for ByAlignment {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        unsafe { allocator_of(layout).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on from the caller.
        unsafe { allocator_of(layout).alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: passed on from the caller.
        unsafe { allocator_of(layout).realloc(start, layout, new_size) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { allocator_of(layout).dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: ByAlignment = ByAlignment;

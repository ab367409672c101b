//! *Windows*: memory of the root's that the other ranks of its host address too.
//!
//! A window is a file in `/dev/shm` that has lost its name. MPI's own windows would not do. Nothing
//! makes them reserve their pages, so a full `/dev/shm` may be a bus error. And freeing one waits
//! for all ranks, which a `Drop` must not.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use conv_gemm::Element;
use memmap2::MmapRaw;
use tempfile::NamedTempFile;

use super::{Cluster, Error, ROOT};
use crate::aligned::Aligned;

const FOLDER: &str = "/dev/shm";

/// A tensor of the root's, on which the other ranks of its host compute in place.
/// [`Cluster::buffer`] makes one.
///
/// It is a slice on the root, and an empty slice on the other ranks. Each rank drops its own
/// whenever it likes.
pub struct SharedBuffer<T> {
    window: Option<Rc<Window>>,
    /// The elements, if there is no window.
    own: Aligned<T>,
    len: usize,
}

struct Window {
    /// The window has this number on all ranks.
    number: usize,
    memory: MmapRaw,
}

/// The windows of one rank.
#[derive(Default)]
pub struct Windows {
    made: usize,
    alive: Vec<Weak<Window>>,
}

/// Where a slice of the root's lies, in terms that hold on every rank.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Place {
    /// The window's number. Windows count from 1, and 0 stands for any other memory.
    window: u64,
    offset: u64,
    bytes: u64,
}

impl Windows {
    pub fn place_of<T>(&self, slice: &[T]) -> Place {
        // Other processes will reach the slice, so the compiler must not think that it knows all
        // who do.
        let address = slice.as_ptr().expose_provenance();
        let within = |window: Rc<Window>| {
            let offset = address.checked_sub(window.memory.as_ptr().addr())?;
            let place = Place {
                window: window.number as u64,
                offset: offset as u64,
                bytes: size_of_val(slice) as u64,
            };
            (offset + size_of_val(slice) <= window.memory.len()).then_some(place)
        };
        self.alive
            .iter()
            .filter_map(Weak::upgrade)
            .find_map(within)
            .unwrap_or_default()
    }

    /// This rank's view of a place, if it has that window. It lasts as long as this rank's buffer.
    pub fn slice_at<T>(&self, place: Place) -> Option<*mut [T]> {
        let window = self
            .alive
            .iter()
            .filter_map(Weak::upgrade)
            .find(|window| window.number as u64 == place.window)?;
        let start = window
            .memory
            .as_mut_ptr()
            .wrapping_add(place.offset as usize)
            .cast::<T>();
        let is_valid =
            place.offset + place.bytes <= window.memory.len() as u64 && start.is_aligned();
        is_valid.then(|| {
            std::ptr::slice_from_raw_parts_mut(start, place.bytes as usize / size_of::<T>())
        })
    }
}

impl Cluster {
    /// Makes a tensor of the root's `len` zeros, aligned to 64 bytes. *Collective.*
    ///
    /// If all the tensors of a run lie in such buffers, whole or in part, nothing is copied on the
    /// root's host. Where memory cannot be [shared](SharedBuffer::is_shared), the buffer is an
    /// ordinary one and runs use messages.
    pub fn buffer<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>, Error> {
        let [bytes] = self
            .channel
            .broadcast_numbers(ROOT, [len.saturating_mul(size_of::<T>())]);
        let len = if self.is_root() { len } else { 0 };
        let memory = self.map_window(bytes)?;
        let mut windows = self.windows.borrow_mut();
        windows.made += 1;
        let window = memory.map(|memory| {
            Rc::new(Window {
                number: windows.made,
                memory,
            })
        });
        windows.alive.retain(|window| window.strong_count() > 0);
        windows.alive.extend(window.as_ref().map(Rc::downgrade));
        let own = self.agree(Aligned::filled(
            if window.is_some() { 0 } else { len },
            T::zeroed(),
        ))?;
        Ok(SharedBuffer { window, own, len })
    }

    /// Maps a new window, or gives `None` on a rank that has no part in it. The file is empty for
    /// as long as it has a name, so a killed job leaves no memory behind.
    fn map_window(&self, bytes: usize) -> Result<Option<MmapRaw>, Error> {
        let create = || {
            tempfile::Builder::new()
                .prefix("conv-dist-")
                .rand_bytes(16)
                .tempfile_in(FOLDER)
                .ok()
        };
        let named = (self.is_root() && self.shares_memory && bytes > 0)
            .then(create)
            .flatten();
        let path = self.channel.publish(
            self.is_root()
                .then(|| named.as_ref().map(NamedTempFile::path)),
        )?;
        let path: Option<PathBuf> = self.agree(path.decode())?;
        let file = path
            .filter(|_| self.shares_memory)
            .and_then(|path| File::options().read(true).write(true).open(path).ok());
        let opened = self.channel.of_each(u64::from(file.is_some()));
        drop(named);

        let count = |ranks: &[u64]| ranks.iter().sum::<u64>() as usize;
        let users = count(&opened);
        let fits = |file: &File| users > 1 && has_room(file, bytes, users);
        if self
            .channel
            .any(self.is_root() && !file.as_ref().is_some_and(fits))
        {
            return Ok(None);
        }
        // A page belongs to the socket that allocates it, so each rank takes the part that it is
        // likely to work on.
        let part = crate::shard(bytes, count(&opened[..self.rank()]), users);
        let reserved = file.as_ref().map_or(Ok(()), |file| reserve(file, part));
        if self.channel.any(reserved.is_err()) {
            return Ok(None);
        }
        let memory =
            file.and_then(|file| memmap2::MmapOptions::new().len(bytes).map_raw(&file).ok());
        let root_lacks_it = self.channel.any(self.is_root() && memory.is_none());
        Ok(memory.filter(|_| !root_lacks_it))
    }
}

/// Whether a window of `bytes` leaves room for MPI.
/// MPI keeps its own queues in the same folder, and takes their pages only as it needs them.
fn has_room(file: &File, bytes: usize, users: usize) -> bool {
    const LEFT_FOR_A_RANK: u64 = 16 << 20;
    crate::room::of(file).is_some_and(|room| {
        (bytes as u64).saturating_add(users as u64 * LEFT_FOR_A_RANK) <= room.free
    })
}

/// Allocates the pages now, while a lack of them is still an error and not a signal.
#[cfg(target_os = "linux")]
fn reserve(file: &File, bytes: Range<usize>) -> io::Result<()> {
    let flags = rustix::fs::FallocateFlags::empty();
    if bytes.is_empty() {
        Ok(())
    } else {
        Ok(rustix::fs::fallocate(
            file,
            flags,
            bytes.start as u64,
            bytes.len() as u64,
        )?)
    }
}

#[cfg(not(target_os = "linux"))]
fn reserve(_: &File, _: Range<usize>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

impl<T> SharedBuffer<T> {
    /// Whether this rank shares the memory with another. It does not if it is on another host than
    /// the root, if it is alone there, if `/dev/shm` lacks the room, or if the system is not Linux.
    pub fn is_shared(&self) -> bool {
        self.window.is_some()
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let Some(window) = &self.window else {
            return &self.own;
        };
        // SAFETY: the window starts on a page and holds the elements, for which any bits are valid.
        // Other ranks write to it only during a run that has borrowed it mutably.
        unsafe { std::slice::from_raw_parts(window.memory.as_ptr().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let Some(window) = &self.window else {
            return &mut self.own;
        };
        // SAFETY: as above. They read it only during a run that has borrowed it too.
        unsafe { std::slice::from_raw_parts_mut(window.memory.as_mut_ptr().cast(), self.len) }
    }
}

impl<T> std::fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter
            .debug_struct("SharedBuffer")
            .field("len", &self.len)
            .field("is_shared", &self.is_shared())
            .finish()
    }
}

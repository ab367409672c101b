//! The pointer of the inner loops.

use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use bytemuck::Pod;

use super::cache::{hidden, prefetch};
use super::simd::Simd;

/// A place in a slice, or near it, at any alignment.
///
/// A kernel checks its slices once, and then walks them with cursors. In a release build a cursor
/// is a bare pointer. In a debug build it remembers its slice, and every access asserts that it
/// stays inside.
#[derive(Debug)]
pub struct Cursor<'a, T, const WRITABLE: bool = false> {
    at: *mut T,
    #[cfg(debug_assertions)]
    slice: Addresses,
    lifetime: PhantomData<&'a [T]>,
}

/// Where a slice starts and ends.
#[cfg(debug_assertions)]
#[derive(Clone, Copy, Debug)]
struct Addresses {
    start: usize,
    end: usize,
}

/// A [`Cursor`] that may write. It can be copied, but never leaves its thread.
pub type CursorMut<'a, T> = Cursor<'a, T, true>;

impl<T, const WRITABLE: bool> Copy for Cursor<'_, T, WRITABLE> {}

impl<T, const WRITABLE: bool> Clone for Cursor<'_, T, WRITABLE> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, T: Pod> From<&'a [T]> for Cursor<'a, T> {
    #[inline(always)]
    fn from(slice: &'a [T]) -> Self {
        Cursor::at_start(std::ptr::from_ref(slice).cast_mut())
    }
}

impl<'a, T: Pod> From<&'a mut [T]> for CursorMut<'a, T> {
    #[inline(always)]
    fn from(slice: &'a mut [T]) -> Self {
        Cursor::at_start(slice)
    }
}

impl<'a, T: Pod> CursorMut<'a, T> {
    /// A cursor at the start of memory that may never have been written. Until it is, nothing may
    /// be read there.
    #[inline(always)]
    pub fn fresh(slice: &'a mut [MaybeUninit<T>]) -> Self {
        Cursor::at_start(std::ptr::from_mut(slice) as *mut [T])
    }
}

impl<'a, T: Pod, const WRITABLE: bool> Cursor<'a, T, WRITABLE> {
    #[inline(always)]
    fn at_start(slice: *mut [T]) -> Self {
        Cursor {
            at: slice.cast(),
            #[cfg(debug_assertions)]
            slice: Addresses {
                start: slice.addr(),
                end: slice.addr() + slice.len() * size_of::<T>(),
            },
            lifetime: PhantomData,
        }
    }

    #[inline(always)]
    fn moved<U, const STILL_WRITABLE: bool>(self, at: *mut U) -> Cursor<'a, U, STILL_WRITABLE> {
        Cursor {
            at,
            #[cfg(debug_assertions)]
            slice: self.slice,
            lifetime: PhantomData,
        }
    }

    /// Moves on by `count` elements. The address wraps, so a negative count moves back.
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        self.moved(self.at.wrapping_add(count))
    }

    /// As [`skip`](Self::skip), but the compiler cannot tell where it lands. It would otherwise
    /// keep an address of its own for each access of an unrolled loop, and those do not fit the
    /// registers.
    #[inline(always)]
    pub fn step(self, count: usize) -> Self {
        self.moved(hidden(self.at.wrapping_add(count)))
    }

    #[inline(always)]
    pub fn cast<U: Pod>(self) -> Cursor<'a, U, WRITABLE> {
        self.moved(self.at.cast())
    }

    #[inline(always)]
    pub fn read_only(self) -> Cursor<'a, T> {
        self.moved(self.at)
    }

    #[inline(always)]
    pub fn is_at(self, other: Self) -> bool {
        self.at == other.at
    }

    /// Asks for the line to be brought to the second-level cache. The place may lie anywhere.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch::<false>(self.at.cast());
    }

    /// Asks for the line to be brought to the first-level cache, because it is about to be loaded.
    #[inline(always)]
    pub fn prefetch_near(self) {
        prefetch::<true>(self.at.cast());
    }

    #[inline(always)]
    fn checked(self, _bytes: usize) -> *mut u8 {
        #[cfg(debug_assertions)]
        if self.at.addr() < self.slice.start
            || self.at.addr().saturating_add(_bytes) > self.slice.end
        {
            outside();
        }
        self.at.cast()
    }

    /// # Safety
    /// The element lies in the slice.
    #[inline(always)]
    pub unsafe fn read(self) -> T {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { self.checked(size_of::<T>()).cast::<T>().read_unaligned() }
    }

    /// As [`Simd::load_bytes`], for `count` elements.
    ///
    /// # Safety
    /// The `count` elements lie in the slice.
    #[inline(always)]
    pub unsafe fn load_first<S: Simd>(self, simd: S, count: usize) -> S::Vector {
        let bytes = count * size_of::<T>();
        // SAFETY: the slice is borrowed for `'a`, and this reference ends before any cursor can
        // write.
        simd.load_bytes(unsafe { &*std::ptr::slice_from_raw_parts(self.checked(bytes), bytes) })
    }

    /// As [`Simd::load_part`], for `count` words.
    ///
    /// # Safety
    /// The `count` elements lie in the slice.
    #[inline(always)]
    pub unsafe fn load_part<S: Simd>(self, simd: S, count: usize) -> S::Vector {
        let bytes = count * size_of::<T>();
        // SAFETY: the slice is borrowed for `'a`, and this reference ends before any cursor can
        // write.
        simd.load_part(unsafe { &*std::ptr::slice_from_raw_parts(self.checked(bytes), bytes) })
    }

    /// Loads up to a vector of elements that lie `step` apart.
    ///
    /// # Safety
    /// The `count` elements lie in the slice.
    #[inline(always)]
    pub unsafe fn load_spaced<S: Simd>(self, simd: S, step: usize, count: usize) -> S::Vector {
        // SAFETY: passed on from the caller.
        unsafe {
            match (step, count == S::LANES) {
                (1, true) => self.load_first(simd, S::LANES),
                (1, false) => self.load_first(simd, count),
                _ => {
                    let mut lanes = [simd.zero()];
                    // The hint keeps the loop rolled.
                    for (lane, value) in bytemuck::cast_slice_mut(&mut lanes)[..black_box(count)]
                        .iter_mut()
                        .enumerate()
                    {
                        *value = self.skip(lane * step).read();
                    }
                    lanes[0]
                }
            }
        }
    }

    /// # Safety
    /// The whole vector lies in the slice.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, simd: S) -> S::Vector {
        let _ = simd;
        // SAFETY: the slice is borrowed for `'a`, and any bits are a vector.
        unsafe {
            self.checked(size_of::<S::Vector>())
                .cast::<S::Vector>()
                .read_unaligned()
        }
    }
}

impl<T: Pod> CursorMut<'_, T> {
    /// # Safety
    /// The value lies in the slice.
    #[inline(always)]
    pub unsafe fn write<U: Pod>(self, value: U) {
        // SAFETY: the slice is borrowed exclusively, and only cursors point into it.
        unsafe {
            self.checked(size_of::<U>())
                .cast::<U>()
                .write_unaligned(value)
        }
    }

    /// As [`Simd::store_bytes`], for `count` elements.
    ///
    /// # Safety
    /// The `count` elements lie in the slice.
    #[inline(always)]
    pub unsafe fn store_first<S: Simd>(self, simd: S, count: usize, vector: S::Vector) {
        let bytes = count * size_of::<T>();
        // SAFETY: the slice is borrowed exclusively, and this reference ends before any other
        // cursor is used.
        simd.store_bytes(
            unsafe { &mut *std::ptr::slice_from_raw_parts_mut(self.checked(bytes).cast(), bytes) },
            vector,
        )
    }

    /// As [`Simd::store_part`], for `count` elements, of which there are at most a constant `most`.
    ///
    /// # Safety
    /// The `count` elements lie in the slice.
    #[inline(always)]
    pub unsafe fn store_part<S: Simd>(self, simd: S, count: usize, most: usize, vector: S::Vector) {
        let bytes = count * size_of::<T>();
        // SAFETY: the slice is borrowed exclusively, and this reference ends before any other
        // cursor is used.
        let to =
            unsafe { &mut *std::ptr::slice_from_raw_parts_mut(self.checked(bytes).cast(), bytes) };
        simd.store_part::<T>(to, most * size_of::<T>(), vector)
    }

    /// Stores up to a vector of elements that lie `step` apart.
    ///
    /// # Safety
    /// The `count` elements lie in the slice.
    #[inline(always)]
    pub unsafe fn store_spaced<S: Simd>(
        self,
        simd: S,
        step: usize,
        count: usize,
        vector: S::Vector,
    ) {
        // SAFETY: passed on from the caller.
        unsafe {
            match (step, count == S::LANES) {
                (1, true) => self.store_first(simd, S::LANES, vector),
                (1, false) => self.store_first(simd, count, vector),
                _ if size_of::<T>() == 4
                    && simd.scatter(
                        self.checked(4 * (count - 1) * step + 4),
                        step,
                        count,
                        vector,
                    ) => {}
                // This loop is unrolled, which is worth its code for the phases of a transposed
                // layer.
                (_, true)
                    if const { size_of::<T>() == 4 && !S::CPU.masks_lanes && !S::CPU.is_compact } =>
                {
                    let mut to = self;
                    for &value in bytemuck::cast_slice::<_, T>(&[vector]) {
                        to.write(value);
                        to = to.step(step);
                    }
                }
                _ => {
                    for (lane, &value) in bytemuck::cast_slice::<_, T>(&[vector])
                        [..black_box(count)]
                        .iter()
                        .enumerate()
                    {
                        self.skip(lane * step).write(value);
                    }
                }
            }
        }
    }
}

#[cfg(debug_assertions)]
#[cold]
#[inline(never)]
extern "C" fn outside() -> ! {
    // An `extern "C"` function cannot unwind, which spares each of a kernel's accesses a landing
    // pad.
    panic!("a kernel left its slice");
}

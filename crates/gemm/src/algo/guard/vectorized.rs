//! Plain loops, which the compiler vectorises with the CPU's own vectors once they are inlined here.

use conv_pack::cpu::{Cpu, Routine, Simd};

struct Vectorized<F>(F);

impl<R, F: FnOnce() -> R> Routine for Vectorized<F> {
    type Real = f32;
    type Output = R;
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> R {
        self.0()
    }
}

/// The closure must be `#[inline(always)]`. It should be `move` too, or each store could change what it has borrowed.
#[inline(always)]
pub fn vectorized<R>(cpu: Cpu, loops: impl FnOnce() -> R) -> R {
    cpu.with_words::<f32>().run(Vectorized(loops))
}

/// The values that slide together. As many zeros must follow the last.
pub const SLACK: usize = 32;

/// Joins each of the first `count` values with the one that lies `distance` after it.
#[inline(always)]
pub fn slide<T: Copy>(values: &mut [T], count: usize, distance: usize, join: impl Fn(T, T) -> T) {
    for first in (0..count.saturating_sub(distance)).step_by(SLACK) {
        let later: [T; SLACK] = *values[first + distance..].first_chunk().expect("the slack follows");
        values[first..][..SLACK].iter_mut().zip(later).for_each(|(value, later)| *value = join(*value, later));
    }
}

/// The distances of the slides after which each value stands for `count` of them. Each slide doubles that number.
pub fn doublings(count: usize) -> impl Iterator<Item = usize> {
    let covered = (0..).map(|doublings| 1 << doublings).take_while(move |&covered| covered < count);
    covered.map(move |covered: usize| covered.min(count - covered))
}

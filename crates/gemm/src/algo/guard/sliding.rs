//! The largest value, or any other join, under a sliding window, in loops that the compiler can
//! vectorise.

/// The values that slide together. As many zeros must follow the last.
pub const SLACK: usize = 32;

/// Joins each of the first `count` values with the one that lies `distance` after it.
#[inline(always)]
pub fn slide<T: Copy>(values: &mut [T], count: usize, distance: usize, join: impl Fn(T, T) -> T) {
    for first in (0..count.saturating_sub(distance)).step_by(SLACK) {
        let later: [T; SLACK] = *values[first + distance..]
            .first_chunk()
            .expect("the slack follows");
        values[first..][..SLACK]
            .iter_mut()
            .zip(later)
            .for_each(|(value, later)| *value = join(*value, later));
    }
}

/// The distances of the slides after which each value stands for `count` of them. Each slide
/// doubles that number.
pub fn doublings(count: usize) -> impl Iterator<Item = usize> {
    let covered = (0..)
        .map(|doublings| 1 << doublings)
        .take_while(move |&covered| covered < count);
    covered.map(move |covered: usize| covered.min(count - covered))
}

//! Arithmetic on shapes that come from a user, and may be of any size.

/// The number of elements of a shape. It saturates, and so stays too large for any allocation.
pub fn elements(shape: &[usize]) -> usize {
    shape
        .iter()
        .fold(1, |count, &size| count.saturating_mul(size))
}

//! Refuses problems that are too large, before anything is allocated for them.

use anyhow::{Result, ensure};
use indicatif::HumanBytes;

/// The number of elements of a shape. It saturates, and so stays too large for any allocation.
pub fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// Asks the system for the sum in one piece, untouched. Asked for one by one, tensors that fit alone but not
/// together would all be granted, and the process killed while it fills them.
pub fn ensure_room(what: impl std::fmt::Display, bytes: &[usize]) -> Result<()> {
    let total = bytes.iter().fold(0, |total: usize, &bytes| total.saturating_add(bytes));
    let mut probe = Vec::<u8>::new();
    let granted = probe.try_reserve_exact(total).is_ok();
    std::hint::black_box(&probe);
    let bound = if total == usize::MAX { "more than " } else { "" };
    ensure!(granted, "too large for memory: {what} would take {bound}{}", HumanBytes(total as u64));
    Ok(())
}

//! How much memory there is. A problem that is too large is refused before anything is allocated for it.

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

/// The least of the caps on this process's memory: its own limits, and those of its control groups.
#[cfg(target_os = "linux")]
pub fn cap() -> Option<usize> {
    use std::fs::read_to_string;
    use std::path::Path;

    use rustix::process::{Resource, getrlimit};

    let own = [Resource::As, Resource::Data].into_iter().filter_map(|resource| getrlimit(resource).current);
    let of_group = |line: &str| {
        let (controller, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controller {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit =
            |group: &Path| read_to_string(format!("{root}{}/{file}", group.display())).ok()?.trim().parse().ok();
        Path::new(path).ancestors().filter_map(limit).min()
    };
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    groups.lines().filter_map(of_group).chain(own).min()?.try_into().ok()
}

#[cfg(not(target_os = "linux"))]
pub fn cap() -> Option<usize> {
    None
}

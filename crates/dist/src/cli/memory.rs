//! How much memory there is. A problem that is too large is refused before anything is allocated
//! for it.

use anyhow::{Result, ensure};
use indicatif::HumanBytes;

/// The stack of each thread that a command starts. A cap counts all of it, used or not.
pub const STACK_BYTES: usize = 1 << 20;

/// Asks the system for the sum in one allocation, untouched. Asked for one by one, tensors that fit
/// alone but not together would all be granted, and the process killed while it fills them.
pub fn ensure_room(what: impl std::fmt::Display, bytes: &[usize]) -> Result<()> {
    let total = bytes
        .iter()
        .fold(0, |total: usize, &bytes| total.saturating_add(bytes));
    let mut probe = Vec::<u8>::new();
    let granted = probe.try_reserve_exact(total).is_ok();
    std::hint::black_box(&probe);
    let bound = if total == usize::MAX {
        "more than "
    } else {
        ""
    };
    ensure!(
        granted,
        "too large for memory: {what} would take {bound}{}",
        HumanBytes(total as u64)
    );
    Ok(())
}

/// The most threads whose stacks leave two thirds of the available memory to the work.
pub fn threads_that_fit() -> usize {
    available().map_or(usize::MAX, |bytes| (bytes / 3 / STACK_BYTES).max(1))
}

pub use system::{available, obey_control_groups, spare_address_space};

#[cfg(target_os = "linux")]
mod system {
    use std::fs::read_to_string;
    use std::path::Path;

    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    use crate::cli::control_groups;

    /// What a control group is charged beside the heap: page tables, the code, and files that are
    /// being written.
    const UNCOUNTED_SHARE: u64 = 16;

    /// A size from `/proc/self/status`, in bytes.
    fn own_size(name: &str) -> u64 {
        let status = read_to_string("/proc/self/status").unwrap_or_default();
        control_groups::number_after(&status, name).unwrap_or(0) << 10
    }

    /// The bytes that this process may still allocate, if it has a cap.
    pub fn available() -> Option<usize> {
        let left =
            |resource, name| Some(getrlimit(resource).current?.saturating_sub(own_size(name)));
        let least = [
            left(Resource::As, "VmSize:"),
            left(Resource::Data, "VmData:"),
        ]
        .into_iter()
        .flatten()
        .min()?;
        least.try_into().ok()
    }

    /// Makes the room that the control groups have left this process's own cap. A group grants any
    /// allocation, and kills the process that fills it. Under its own cap, the allocation fails
    /// instead.
    ///
    /// The threads should have started, since a group does not count the unused part of their
    /// stacks.
    pub fn obey_control_groups() {
        let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
        let Some(room) = control_groups::room(Path::new("/sys/fs/cgroup"), &membership) else {
            return;
        };
        let cap = own_size("VmData:").saturating_add(room - room / UNCOUNTED_SHARE);
        let limit = getrlimit(Resource::Data);
        if limit.current.is_none_or(|current| cap < current) {
            // Lowering a limit cannot fail.
            let _ = setrlimit(
                Resource::Data,
                Rlimit {
                    current: Some(cap),
                    ..limit
                },
            );
        }
    }

    /// Under a cap on the address space, keeps glibc from reserving 64 MiB of it for the heap of
    /// each thread.
    pub fn spare_address_space() {
        #[cfg(target_env = "gnu")]
        if getrlimit(Resource::As).current.is_some() {
            // SAFETY: it takes no pointer, and changes a setting under the allocator's own lock.
            unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn available() -> Option<usize> {
        None
    }

    pub fn obey_control_groups() {}

    pub fn spare_address_space() {}
}

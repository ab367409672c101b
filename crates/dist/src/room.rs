//! How large a file may grow.

use std::fs::File;

/// The room for a file, in bytes.
pub struct Room {
    /// What the file system has left, or this process's limit on a file if that is less.
    pub free: u64,
    /// The size of the whole file system.
    #[cfg(feature = "cli")]
    pub capacity: u64,
}

/// The room for `file`, or `None` if the system does not tell.
#[cfg(target_os = "linux")]
pub fn of(file: &File) -> Option<Room> {
    use rustix::process::{Resource, getrlimit};
    // File systems without a size, as some of FUSE's, report no blocks.
    let system = rustix::fs::fstatvfs(file)
        .ok()
        .filter(|system| system.f_blocks > 0)?;
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    let free = system.f_bavail.saturating_mul(system.f_frsize).min(limit);
    Some(Room {
        free,
        #[cfg(feature = "cli")]
        capacity: system.f_blocks.saturating_mul(system.f_frsize),
    })
}

#[cfg(not(target_os = "linux"))]
pub fn of(_: &File) -> Option<Room> {
    None
}

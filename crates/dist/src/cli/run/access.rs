//! Gives a new file the owner, the group and the rights of the one that it replaces.
//!
//! Only root may give a file away, and a user may choose only among their own groups. An owner or a
//! group that cannot be kept gets an entry in the access list instead, and the new group gets no
//! more than it had.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

use super::access_list::AccessList;

/// The bits of a mode that say in whose name a program runs, and the sticky bit.
const SPECIAL_BITS: u32 = 0o7000;

pub fn imitate(file: &File, earlier: &File) -> io::Result<()> {
    attributes::copy_others(earlier, file);
    let old = earlier.metadata()?;
    // One call for both would lose the group wherever the owner is refused.
    let _ = fchown(file, None, Some(old.gid()));
    let _ = fchown(file, Some(old.uid()), None);
    let new = file.metadata()?;

    let stored = attributes::access_list(earlier)?;
    let mut list = match &stored {
        Some(bytes) => AccessList::parse(bytes)
            .ok_or_else(|| io::Error::other("its access list is of an unknown kind"))?,
        None => AccessList::of_mode(old.mode()),
    };
    if new.gid() != old.gid() {
        list.change_group(old.gid(), new.gid());
    }
    if new.uid() != old.uid() {
        list.change_owner(old.uid(), old.gid());
    }
    let special_bits = if (new.uid(), new.gid()) == (old.uid(), old.gid()) {
        old.mode() & SPECIAL_BITS
    } else {
        0
    };
    // This also replaces a list that the file has inherited from its folder.
    let mode = match attributes::set_access_list(file, &list.to_bytes()) {
        Ok(()) => file.metadata()?.mode() & 0o777,
        Err(error) if stored.is_some() => return Err(error),
        // The file system has no lists.
        Err(_) => list.plain_mode(),
    };
    file.set_permissions(Permissions::from_mode(mode | special_bits))
}

#[cfg(target_os = "linux")]
mod attributes {
    use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};
    use rustix::io::Errno;

    use super::{File, io};

    const ACCESS_LIST: &str = "system.posix_acl_access";
    /// The other attributes that belong to the file and not to its contents, by the start of their
    /// names.
    const KEPT: [&[u8]; 3] = [b"user.", b"system.nfs4_acl", b"security.selinux"];
    /// Linux allows no longer value, and no longer list of names.
    const MAX_BYTES: usize = 64 << 10;

    fn read(fill: impl FnOnce(&mut [u8]) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; MAX_BYTES];
        let len = fill(&mut bytes)?;
        bytes.truncate(len);
        Ok(bytes)
    }

    pub fn access_list(file: &File) -> io::Result<Option<Vec<u8>>> {
        match read(|bytes| fgetxattr(file, ACCESS_LIST, bytes)) {
            Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
            list => Ok(Some(list?)),
        }
    }

    pub fn set_access_list(file: &File, list: &[u8]) -> io::Result<()> {
        Ok(fsetxattr(file, ACCESS_LIST, list, XattrFlags::empty())?)
    }

    /// Copies as many as this process may.
    pub fn copy_others(from: &File, to: &File) {
        let names = read(|bytes| flistxattr(from, bytes)).unwrap_or_default();
        for name in names
            .split(|&byte| byte == 0)
            .filter(|name| KEPT.iter().any(|start| name.starts_with(start)))
        {
            if let Ok(value) = read(|bytes| fgetxattr(from, name, bytes)) {
                let _ = fsetxattr(to, name, &value, XattrFlags::empty());
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod attributes {
    use super::{File, io};

    pub fn access_list(_: &File) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }

    pub fn set_access_list(_: &File, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn copy_others(_: &File, _: &File) {}
}

//! Who may use an output that `conv-run` has replaced.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::folder::{FILES, Folder, RUN, succeeded};
use crate::notice::notice;
use crate::run::{line, result};

const OWN_LIST: &str = "system.posix_acl_access";

/// A list under which the owner and one more user may read and write, and nobody else.
fn list_for(user: u32) -> Vec<u8> {
    let entries = [
        (0x01, 6, u32::MAX),
        (0x02, 6, user),
        (0x04, 0, u32::MAX),
        (0x10, 6, u32::MAX),
        (0x20, 0, u32::MAX),
    ];
    let words = entries
        .into_iter()
        .flat_map(|(tag, rights, id): (u32, u32, u32)| [tag | rights << 16, id]);
    std::iter::once(2)
        .chain(words)
        .flat_map(u32::to_le_bytes)
        .collect()
}

/// Tells whether the file system has such attributes.
fn set(path: &Path, name: &str, value: &[u8]) -> bool {
    let outcome = setxattr(path, name, value, XattrFlags::empty());
    outcome
        .inspect_err(|error| {
            notice(&format!(
                "{name} is not tested, since it cannot be set: {error}"
            ))
        })
        .is_ok()
}

fn get(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    let len = getxattr(path, name, &mut value[..]).ok()?;
    Some(value[..len].to_vec())
}

fn with_earlier_output(mode: u32) -> Folder {
    let folder = line(f32::from, f32::from);
    fs::write(folder.path("y.npy"), "earlier").unwrap();
    fs::set_permissions(folder.path("y.npy"), Permissions::from_mode(mode)).unwrap();
    folder
}

#[test]
fn a_replaced_output_keeps_its_access_list_and_attributes() {
    for (name, value) in [
        (OWN_LIST, list_for(4321)),
        ("user.origin", b"a camera".to_vec()),
    ] {
        let folder = with_earlier_output(0o600);
        if set(&folder.path("y.npy"), name, &value) {
            assert_eq!(result::<f32>(&folder, ""), [21., 32., 43.]);
            assert_eq!(get(&folder.path("y.npy"), name), Some(value));
        }
    }
}

#[test]
fn a_replaced_output_gains_no_list_from_its_folder() {
    let folder = with_earlier_output(0o640);
    if set(
        &folder.path(""),
        "system.posix_acl_default",
        &list_for(4321),
    ) {
        assert_eq!(result::<f32>(&folder, ""), [21., 32., 43.]);
        assert_eq!(get(&folder.path("y.npy"), OWN_LIST), None);
        assert_eq!(
            folder.path("y.npy").metadata().unwrap().mode() & 0o777,
            0o640
        );
    }
}

#[test]
fn another_user_who_replaces_an_output_changes_nobodys_access() {
    if !rustix::process::geteuid().is_root() {
        return notice("outputs of other users are not tested, since that takes root");
    }
    const OWNER: u32 = 60001;
    const WRITER: u32 = 60002;
    const TEAM: u32 = 60010;
    const WRITERS_GROUP: u32 = 60020;
    const STRANGER: u32 = 60003;
    let shared_folder = |mode: u32| {
        let folder = with_earlier_output(mode);
        fs::copy(RUN, folder.path("conv-run")).unwrap();
        for name in ["", "conv-run", "x.npy", "w.npy"] {
            fs::set_permissions(folder.path(name), Permissions::from_mode(0o777)).unwrap();
        }
        chown(folder.path("y.npy"), Some(OWNER), Some(TEAM)).unwrap();
        folder
    };
    let run_as = |folder: &Folder, user: u32, groups: [u32; 2], command: &str| {
        let identity = format!(
            "--reuid={user} --regid={} --groups={}",
            groups[0], groups[1]
        );
        folder
            .command("setpriv", &identity)
            .args(["sh", "-c", command])
            .output()
            .unwrap()
    };
    let replace = format!("./conv-run {FILES}");
    let may_write = |folder: &Folder, user, group| {
        run_as(folder, user, [group; 2], ": >> y.npy")
            .status
            .success()
    };

    let of_team = shared_folder(0o660);
    succeeded(run_as(&of_team, WRITER, [WRITERS_GROUP, TEAM], &replace));
    let replaced = of_team.path("y.npy").metadata().unwrap();
    assert_eq!((replaced.gid(), replaced.mode() & 0o777), (TEAM, 0o660));

    let listed = shared_folder(0o600);
    if set(&listed.path("y.npy"), OWN_LIST, &list_for(WRITER)) {
        succeeded(run_as(&listed, WRITER, [WRITERS_GROUP; 2], &replace));
        assert!(may_write(&listed, OWNER, TEAM) && may_write(&listed, WRITER, WRITERS_GROUP));
        assert!(
            !may_write(&listed, STRANGER, TEAM) && !may_write(&listed, STRANGER, WRITERS_GROUP)
        );
    }
}

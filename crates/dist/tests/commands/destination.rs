//! How `conv-run` writes its output.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::folder::{FILES, RUN, assert_refused, succeeded};
use crate::run::{line, result, run};

#[test]
fn an_output_that_cannot_be_written_is_refused() {
    let folder = line(f32::from, f32::from);
    symlink("cycle", folder.path("cycle")).unwrap();
    for (path, status) in [("absent/y.npy", 1), ("cycle", 1), (".", 2), ("absent/", 2)] {
        let output = folder
            .command(RUN, "--input x.npy --weight w.npy --output")
            .arg(path)
            .output()
            .unwrap();
        assert_refused(&output, status, &format!("--output {path}"));
    }
}

#[test]
fn a_replaced_output_keeps_its_permissions() {
    let folder = line(f32::from, f32::from);
    for mode in [0o600, 0o666, 0o640] {
        fs::write(folder.path("y.npy"), "earlier").unwrap();
        fs::set_permissions(folder.path("y.npy"), Permissions::from_mode(mode)).unwrap();
        assert_eq!(result::<f32>(&folder, ""), [21., 32., 43.]);
        assert_eq!(
            folder
                .path("y.npy")
                .metadata()
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            mode
        );
    }
}

#[test]
fn a_read_only_output_is_left_alone() {
    let folder = line(f32::from, f32::from);
    fs::write(folder.path("y.npy"), "earlier").unwrap();
    fs::set_permissions(folder.path("y.npy"), Permissions::from_mode(0o444)).unwrap();
    assert_refused(&run(&folder, ""), 1, "--output y.npy: it is read-only");
    assert_eq!(fs::read(folder.path("y.npy")).unwrap(), b"earlier");
}

#[test]
fn the_longest_names_are_written_and_replaced() {
    let folder = line(f32::from, f32::from);
    for len in [248, 255, 255] {
        succeeded(
            folder
                .command(RUN, "--input x.npy --weight w.npy --output")
                .arg("y".repeat(len))
                .output()
                .unwrap(),
        );
        fs::copy(folder.path(&"y".repeat(len)), folder.path("y.npy")).unwrap();
        assert_eq!(folder.output::<f32>().1, [21., 32., 43.]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn an_output_without_room_is_refused_before_the_work() {
    let folder = line(f32::from, f32::from);
    fs::write(folder.path("y.npy"), "earlier").unwrap();
    let script = format!("ulimit -f 100; exec \"$0\" {FILES} --pad 1000000");
    assert_refused(
        &folder
            .command("sh", "-c")
            .args([&script, RUN])
            .output()
            .unwrap(),
        1,
        "there is space for",
    );
    assert_eq!(fs::read(folder.path("y.npy")).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 3);
}

#[test]
fn links_are_followed_whether_or_not_their_target_exists() {
    let folder = line(f32::from, f32::from);
    fs::create_dir(folder.path("results")).unwrap();
    symlink("results/latest", folder.path("y.npy")).unwrap();
    symlink("first.npy", folder.path("results/latest")).unwrap();
    assert_eq!(result::<f32>(&folder, ""), [21., 32., 43.]);
    assert_eq!(result::<f32>(&folder, "--stride 2"), [21., 43.]);
    assert!(folder.path("y.npy").is_symlink() && folder.path("results/latest").is_symlink());
    assert!(folder.path("results/first.npy").is_file());
}

#[cfg(target_os = "linux")]
#[test]
fn a_signal_during_the_write_leaves_the_folder_as_it_was() {
    use std::os::unix::process::ExitStatusExt;

    use rustix::process::{Pid, Signal, kill_process};

    let folder = line(f32::from, f32::from);
    let is_draft = |descriptor: fs::DirEntry| {
        descriptor
            .path()
            .metadata()
            .is_ok_and(|file| file.is_file() && file.len() > 1 << 20)
            && descriptor
                .path()
                .read_link()
                .is_ok_and(|path| path.starts_with(folder.path("").canonicalize().unwrap()))
    };
    fs::write(folder.path("y.npy"), "earlier").unwrap();
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        // A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
        let mut command = folder.command("env", "--default-signal=INT");
        command
            .arg(RUN)
            .args(FILES.split(' '))
            .args(["--pad", "20000000"]);
        let mut child = command.spawn().unwrap();
        while !fs::read_dir(format!("/proc/{}/fd", child.id()))
            .unwrap()
            .flatten()
            .any(is_draft)
        {
            assert_eq!(
                child.try_wait().unwrap(),
                None,
                "it ended before its draft was seen"
            );
        }
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
        assert_eq!(fs::read(folder.path("y.npy")).unwrap(), b"earlier");
        assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 3);
    }
}

//! The commands under a cap on their memory.

use std::io::Write;
use std::process::Output;

use crate::folder::{BENCH, FILES, Folder, RUN, assert_refused, succeeded};
use crate::notice::notice;

/// Zeros that take no room on the disk.
fn save_zeros(folder: &Folder, name: &str, shape: &[u64], order: &str) {
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '<f4', 'fortran_order': {order}, 'shape': ({sizes})}}");
    let mut file = std::fs::File::create(folder.path(name)).unwrap();
    file.write_all(
        &[
            b"\x93NUMPY\x01\0",
            &[header.len() as u8, 0][..],
            header.as_bytes(),
        ]
        .concat(),
    )
    .unwrap();
    file.set_len(file.metadata().unwrap().len() + 4 * shape.iter().product::<u64>())
        .unwrap();
}

fn run_under(folder: &Folder, cap: &str, flags: &str) -> Output {
    folder
        .command("sh", "-c")
        .args([&format!("ulimit {cap}; exec \"$0\" {FILES} {flags}"), RUN])
        .output()
        .unwrap()
}

#[test]
fn memory_grows_neither_with_the_files_nor_past_a_cap_with_the_threads() {
    let folder = Folder::new();
    folder.save("w.npy", &[1, 1], &[1_f32]);
    save_zeros(&folder, "x.npy", &[8192, 8192], "False");
    for (cap, threads) in [
        ("-d 65536", 1),
        ("-d 262144", 64),
        ("-d 65536", 1024),
        ("-v 262144", 64),
    ] {
        succeeded(run_under(
            &folder,
            cap,
            &format!("--stride 4 --threads {threads}"),
        ));
        assert_eq!(folder.output::<f32>().0, [2048, 2048]);
    }
}

#[test]
fn fewer_threads_compute_where_the_scratch_of_all_does_not_fit() {
    let folder = Folder::new();
    folder.save_random("w.npy", &[1, 1, 65, 65]);
    folder.save_random("x.npy", &[2, 1, 900, 900]);
    succeeded(run_under(&folder, "-d unlimited", "--algo fft --threads 1"));
    let wanted = folder.output::<f32>();
    succeeded(run_under(&folder, "-d 65536", "--algo fft --threads 16"));
    assert!(folder.output::<f32>() == wanted);
}

#[test]
fn a_problem_too_large_for_its_control_group_is_refused() {
    let folder = Folder::new();
    // The command sees these files in place of the real ones, through mounts of its own.
    std::fs::create_dir_all(folder.path("groups/memory")).unwrap();
    for limit in ["groups/memory.max", "groups/memory/memory.limit_in_bytes"] {
        std::fs::write(folder.path(limit), (64 << 20).to_string()).unwrap();
    }
    let in_group = |program: &str, arguments: &str| {
        let script = format!("mount --bind groups /sys/fs/cgroup && exec \"$0\" {arguments}");
        folder
            .command("unshare", "--map-root-user --mount sh -c")
            .args([&script, program])
            .output()
    };
    if !in_group("true", "").is_ok_and(|output| output.status.success()) {
        return notice("control groups are not tested, since this user may not unshare the mounts");
    }
    assert_refused(
        &in_group(BENCH, "1 1 4096 4096 1 1 1").unwrap(),
        2,
        "too large for memory",
    );
    folder.save("w.npy", &[1, 1], &[1_f32]);
    save_zeros(&folder, "x.npy", &[5000, 5000], "True");
    assert_refused(&in_group(RUN, FILES).unwrap(), 2, "too large for memory");
    save_zeros(&folder, "x.npy", &[5000, 5000], "False");
    succeeded(in_group(RUN, &format!("{FILES} --stride 4 --threads 64")).unwrap());
}

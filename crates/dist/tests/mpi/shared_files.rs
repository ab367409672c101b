//! `conv-run` on files that the root reads in blocks, and on those that every rank reads.

use std::fs;
use std::process::Output;
use std::time::{Duration, Instant};

use crate::folder::{FILES, Folder, RUN, assert_refused, succeeded};
use crate::launch::{finish, is_rank, mpirun};

/// Starts one rank in each folder.
fn run_in(folders: &[&Folder], arguments: &str) -> Output {
    let mut command = mpirun();
    for (rank, folder) in folders.iter().enumerate() {
        command
            .args((rank > 0).then_some(":"))
            .args(["-np", "1", "-wdir"])
            .arg(folder.path(""));
        command.arg(RUN).args(arguments.split_whitespace());
    }
    finish(&mut command)
}

fn files(folder: &Folder) -> usize {
    fs::read_dir(folder.path("")).unwrap().count()
}

#[test]
fn ranks_write_the_bytes_of_one_process() {
    let folder = Folder::new();
    folder.save_random("w.npy", &[2, 2, 5, 5]);
    for (shape, flags) in [
        ([1, 2, 1500, 1100], "--pad-mode circular"),
        ([4, 9, 8, 2], "--layout nhwc"),
    ] {
        folder.save_random("x.npy", &shape);
        let arguments = format!("{FILES} --residual x.npy --pad 2 --threads 1 {flags}");
        succeeded(folder.command(RUN, &arguments).output().unwrap());
        let expected = fs::read(folder.path("y.npy")).unwrap();
        for way in ["", "--shared-files"] {
            fs::write(folder.path("y.npy"), "earlier").unwrap();
            succeeded(run_in(&[&folder; 3], &format!("{arguments} {way}")));
            assert!(
                fs::read(folder.path("y.npy")).unwrap() == expected,
                "{shape:?} {way}"
            );
            assert_eq!(files(&folder), 3);
        }
    }
}

#[test]
fn ranks_that_see_other_files_say_so() {
    let [folder, elsewhere] = [Folder::new(), Folder::new()];
    folder.save("w.npy", &[1], &[1_f32]);
    let mut signal = folder.save_random("x.npy", &[1 << 20]);
    fs::write(folder.path("y.npy"), "earlier").unwrap();
    let run = |output: &str| {
        run_in(
            &[&folder, &elsewhere],
            &format!("--shared-files --input x.npy --weight w.npy --output {output}"),
        )
    };
    let absolute = folder.path("y.npy").display().to_string();
    assert_refused(
        &run(&absolute),
        1,
        "rank 1: --shared-files needs the same files on every rank: cannot read --input",
    );

    signal[100_000] = 7.0;
    elsewhere.save("x.npy", &[1 << 20], &signal);
    assert_refused(
        &run(&absolute),
        1,
        "rank 1: --input x.npy is not the file that rank 0 sees",
    );
    assert_refused(
        &run("y.npy"),
        1,
        "cannot open the root's draft of --output y.npy",
    );
    assert_eq!(fs::read(folder.path("y.npy")).unwrap(), b"earlier");
    assert_eq!((files(&folder), files(&elsewhere)), (3, 1));
}

#[test]
fn a_killed_rank_leaves_the_folder_as_it_was() {
    use rustix::process::{Signal, getpid, kill_process};

    if is_rank() {
        std::thread::spawn(|| {
            while fs::read_dir(".").unwrap().count() < 4 {
                std::thread::sleep(Duration::from_millis(10));
            }
            // By then the ranks are at work.
            std::thread::sleep(Duration::from_millis(500));
            let is_victim =
                |name| std::env::var(name).is_ok_and(|rank| Ok(rank) == std::env::var("VICTIM"));
            if ["OMPI_COMM_WORLD_RANK", "PMI_RANK"]
                .into_iter()
                .any(is_victim)
            {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
        });
        // This would take many minutes.
        let arguments = format!(
            "conv-run {FILES} --shared-files --strict --pad same --pad-mode circular --threads 1"
        );
        conv_dist::conv_run(arguments.split(' ').map(Into::into).collect());
        std::process::exit(0);
    }
    let folder = Folder::new();
    folder.save_random("x.npy", &[2000, 2000]);
    folder.save_random("w.npy", &[1500, 1500]);
    fs::write(folder.path("y.npy"), "earlier").unwrap();
    for victim in ["0", "1"] {
        let mut command =
            crate::launch::again("shared_files::a_killed_rank_leaves_the_folder_as_it_was", 2);
        let output = finish(command.env("VICTIM", victim).current_dir(folder.path("")));
        let text =
            String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
        assert!(
            !output.status.success() && text.contains("signal 9"),
            "{output:?}"
        );
        let start = Instant::now();
        while files(&folder) > 3 {
            assert!(start.elapsed() < Duration::from_secs(30), "the draft stays");
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(fs::read(folder.path("y.npy")).unwrap(), b"earlier");
    }
}

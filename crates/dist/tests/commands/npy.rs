//! How `conv-run` reads its files.

use std::fs;

use crate::folder::Folder;
use crate::run::{assert_refused_without_loss, line, result, run};

fn file_of_version(version: u8, header: &str, data: &[u8]) -> Vec<u8> {
    let length = &(header.len() as u32).to_le_bytes()[..if version == 1 { 2 } else { 4 }];
    [
        b"\x93NUMPY",
        &[version, 0][..],
        length,
        header.as_bytes(),
        data,
    ]
    .concat()
}

#[test]
fn fortran_order_and_big_endian_files_of_every_version_are_read() {
    let folder = Folder::new();
    folder.save("w.npy", &[1, 1, 1, 1], &[1f32]);
    let header = "{'descr': '>f4', 'fortran_order': True, 'shape': (1, 1, 2, 3)}";
    let data = [1f32, 4., 2., 5., 3., 6.].map(f32::to_be_bytes).concat();
    for version in 1..=3 {
        fs::write(
            folder.path("x.npy"),
            file_of_version(version, header, &data),
        )
        .unwrap();
        assert_eq!(result::<f32>(&folder, ""), [1., 2., 3., 4., 5., 6.]);
    }
}

#[test]
fn what_is_wrong_with_a_file_is_named_in_one_line() {
    let folder = line(f32::from, f32::from);
    let whole = fs::read(folder.path("x.npy")).unwrap();
    let of_header = |header: &str| file_of_version(1, header, &[]);
    for (bytes, cause) in [
        (b"1,2\n3,4\n".into(), "it is not a NumPy file"),
        (
            b"PK\x03\x04\x2d\0\0\0".into(),
            "it is a ZIP archive, such as an .npz",
        ),
        (Vec::new(), "it is cut short"),
        (whole[..3].into(), "it is cut short"),
        (whole[..9].into(), "it is cut short"),
        (whole[..40].into(), "it is cut short"),
        (
            whole[..whole.len() - 1].into(),
            "it is cut short: its shape [1, 1, 4] takes 16 bytes, and it has 15",
        ),
        (
            of_header(
                "{'descr': '<f4', 'fortran_order': False, 'shape': (1000000, 1, 1000000000)}",
            ),
            "it is cut short",
        ),
        (
            b"\x93NUMPY\x02\0\xff\xff\xff\xff{".into(),
            "its header claims 4294967295 bytes",
        ),
        (of_header(&"[".repeat(40)), "its header nests brackets"),
        (of_header(&"{".repeat(60_000)), "its header nests brackets"),
        (of_header(&"(')',".repeat(40)), "its header nests brackets"),
        (
            of_header("{'descr': '<f4', 'shape"),
            "its header is not valid",
        ),
    ] {
        fs::write(folder.path("x.npy"), bytes).unwrap();
        assert_refused_without_loss(&folder, "", 1, &format!("--input x.npy: {cause}"));
        assert_eq!(
            String::from_utf8(run(&folder, "").stderr)
                .unwrap()
                .lines()
                .count(),
            1,
            "{cause}"
        );
    }
    fs::remove_file(folder.path("x.npy")).unwrap();
    assert_refused_without_loss(&folder, "", 1, "x.npy");
}

#[cfg(unix)]
#[test]
fn a_pipe_is_read_and_its_early_end_is_named() {
    use std::io::Write;

    use crate::folder::{RUN, assert_refused, succeeded};

    let folder = line(f32::from, f32::from);
    let piped = |bytes: &[u8]| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(bytes).unwrap();
        drop(writer);
        folder
            .command(RUN, "--input /dev/stdin --weight w.npy --output y.npy")
            .stdin(reader)
            .output()
            .unwrap()
    };
    let whole = fs::read(folder.path("x.npy")).unwrap();
    succeeded(piped(&whole));
    assert_refused(&piped(&whole[..whole.len() - 1]), 1, "it is cut short");
    assert_eq!(folder.output::<f32>().1, [21., 32., 43.]);
}

use super::*;

fn sources(files: &[(&str, &str)]) -> Sources {
    files
        .iter()
        .map(|(file, code)| (file.to_string(), code.parse().unwrap()))
        .collect()
}

/// The files that `algo/fft/run.rs` imports, if it holds this code.
fn imported_by(code: &str) -> Vec<String> {
    let others = [
        "lib.rs",
        "algo/mod.rs",
        "algo/fft/mod.rs",
        "algo/fft/pack.rs",
        "exec.rs",
        "exec/task.rs",
    ];
    let mut tree = sources(&others.map(|file| (file, "")));
    tree.extend(sources(&[("algo/fft/run.rs", code)]));
    imports(&tree)
        .into_iter()
        .map(|(_, to)| to.to_owned())
        .collect()
}

#[test]
fn paths_lead_to_their_files() {
    assert_eq!(
        imported_by("use super::pack::Packed;"),
        ["algo/fft/pack.rs"]
    );
    assert_eq!(imported_by("use super::*;"), ["algo/fft/mod.rs"]);
    assert_eq!(imported_by("use super::super::Choice;"), ["algo/mod.rs"]);
    assert_eq!(imported_by("use crate::Error;"), ["lib.rs"]);
    assert_eq!(
        imported_by("use crate::{exec as e, exec::task::{self, Task}};"),
        ["exec.rs", "exec/task.rs"]
    );
    assert_eq!(
        imported_by("fn f(x:&u8) { assert!(x as crate::exec::task::Id > 0) }"),
        ["exec/task.rs"]
    );
    assert_eq!(
        imported_by("mod inner { use super::super::pack::Packed; }"),
        ["algo/fft/pack.rs"]
    );
}

#[test]
fn comments_visibilities_and_other_crates_import_nothing() {
    let code = "/// See [`crate::Plan`].
        pub(in crate::algo) fn f() {} // crate::exec
        pub(super) use std::{fmt, ops::Range};
        mod tests { use super::*; }";
    assert!(imported_by(code).is_empty());
}

#[test]
fn a_floor_names_only_itself_and_those_below() {
    let tree = sources(&[
        ("lib.rs", "mod api; pub use api::Conv;"),
        ("api/mod.rs", "use crate::kernel::Tile;"),
        ("exec/task.rs", "use super::team::Team;"),
        ("exec/team.rs", "use crate::Conv;"),
        ("kernel/mod.rs", "use super::exec::task::Task;"),
        ("util.rs", ""),
    ]);
    let faults = [
        "util.rs is on no floor",
        "exec/team.rs names lib.rs, which is above it",
        "kernel/mod.rs names exec/task.rs, which is above it",
    ];
    assert_eq!(floor_faults(&tree, &FLOORS), faults);
}

#[test]
fn no_two_files_import_each_other() {
    let tree = sources(&[
        (
            "exec/mod.rs",
            "mod a; mod b; mod c; mod d; pub use c::C; struct Shared;",
        ),
        ("exec/a.rs", "use super::b::B;"),
        ("exec/b.rs", "use crate::exec::a::A;"),
        ("exec/c.rs", "use super::Shared;"),
        ("exec/d.rs", "use super::{Shared, a::A};"),
    ]);
    let faults = [
        "exec/a.rs and exec/b.rs import each other",
        "exec/c.rs and exec/mod.rs import each other",
    ];
    assert_eq!(mutual_imports(&tree), faults);
}

#[test]
fn only_comments_name_an_instruction_set() {
    let tree = sources(&[
        ("a.rs", "//! AVX2\n/// Avx512\nfn f() {} // portable"),
        ("b.rs", "fn f() { g(HAS_VNNI) }"),
        ("c.rs", r#"#[target_feature(enable = "avx2")] fn f() {}"#),
    ]);
    let faults = [
        "b.rs names an instruction set: HAS_VNNI",
        r#"c.rs names an instruction set: "avx2""#,
    ];
    assert_eq!(named_instruction_sets(&tree), faults);
}

#[test]
fn the_files_of_the_cpus_and_of_tests_are_exempt() {
    let shell = Shell::new().unwrap();
    let folder = shell.create_temp_dir().unwrap();
    shell.change_dir(folder.path());
    shell
        .write_file("crates/pack/src/cpu/avx2.rs", "struct Avx2;")
        .unwrap();
    shell
        .write_file("crates/gemm/src/kernel/tests.rs", "use crate::Avx2;")
        .unwrap();
    shell.create_dir("crates/net/src").unwrap();
    run(&shell).unwrap();
    shell
        .write_file("crates/pack/src/copy.rs", "use crate::cpu::Avx2;")
        .unwrap();
    assert!(
        run(&shell)
            .unwrap_err()
            .to_string()
            .ends_with("conv-pack: copy.rs names an instruction set: Avx2")
    );
}

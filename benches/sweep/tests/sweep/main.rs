//! Runs the program as `cargo xtask bench` does. No test depends on how long anything takes.

#[cfg(unix)]
mod faults;
mod results;

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const TWO_LAYERS: &str = "mb1ic4oc4ih8kh3ph1n\"first*2\"\nmb1ic4oc8ih8kh3sh2ph1n\"second\"\n";

/// A folder with a suite in `layers.txt`, where a sweep saves into `out`.
struct Folder(TempDir);

impl Folder {
    fn new(layers: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("layers.txt", layers);
        folder
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_conv-sweep"));
        command
            .current_dir(self.0.path())
            .args(arguments.split(' '));
        command
    }

    fn sweep(&self, arguments: &str) -> Outcome {
        self.command(&format!("--quick --seconds 0.001 --out out {arguments}"))
            .output()
            .unwrap()
            .into()
    }

    fn saved(&self) -> Value {
        serde_json::from_str(&self.read("out/run.json")).unwrap()
    }

    /// One field of each saved row.
    fn column(&self, pointer: &str) -> Vec<Value> {
        self.saved()["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row.pointer(pointer).unwrap().clone())
            .collect()
    }
}

struct Outcome {
    code: Option<i32>,
    out: String,
    err: String,
}

impl From<Output> for Outcome {
    fn from(
        Output {
            status,
            stdout,
            stderr,
        }: Output,
    ) -> Self {
        Self {
            code: status.code(),
            out: String::from_utf8(stdout).unwrap(),
            err: String::from_utf8(stderr).unwrap(),
        }
    }
}

impl Outcome {
    #[track_caller]
    fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.err);
        self.out
    }

    #[track_caller]
    fn failed(self, message: &str) -> String {
        assert!(
            matches!(self.code, Some(1 | 2)) && self.err.contains(message),
            "{:?}: {}",
            self.code,
            self.err
        );
        self.out
    }
}

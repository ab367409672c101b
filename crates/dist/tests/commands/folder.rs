//! A scratch folder with NumPy files, in which commands run.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::PathBuf;
use std::process::{Command, Output};

use npyz::{AutoSerialize, Deserialize, NpyFile, WriteOptions, WriterBuilder};

pub const BENCH: &str = env!("CARGO_BIN_EXE_conv-bench");
pub const RUN: &str = env!("CARGO_BIN_EXE_conv-run");
pub const FILES: &str = "--input x.npy --weight w.npy --output y.npy";

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn save<T: AutoSerialize + Copy>(&self, name: &str, shape: &[u64], values: &[T]) -> &Self {
        let file = BufWriter::new(File::create(self.path(name)).unwrap());
        let mut writer = WriteOptions::new()
            .default_dtype()
            .shape(shape)
            .writer(file)
            .begin_nd()
            .unwrap();
        writer.extend(values.iter().copied()).unwrap();
        writer.finish().unwrap();
        self
    }

    pub fn save_random(&self, name: &str, shape: &[u64]) -> Vec<f32> {
        let len = shape.iter().product();
        let mut rng = fastrand::Rng::with_seed(len);
        let values: Vec<_> = (0..len).map(|_| rng.f32() - 0.5).collect();
        self.save(name, shape, &values);
        values
    }

    /// The shape and the values of `y.npy`.
    pub fn output<T: Deserialize>(&self) -> (Vec<u64>, Vec<T>) {
        let file = NpyFile::new(BufReader::new(File::open(self.path("y.npy")).unwrap())).unwrap();
        (file.shape().to_vec(), file.into_vec().unwrap())
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path());
        command
    }
}

pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn json_rows(output: Output) -> Vec<serde_json::Value> {
    succeeded(output)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// One error, with this status, that mentions the value at fault.
pub fn assert_refused(output: &Output, status: i32, mention: &str) {
    let text = String::from_utf8_lossy(&output.stderr);
    let errors: Vec<_> = text
        .lines()
        .filter(|line| line.starts_with("error: "))
        .collect();
    assert!(
        matches!(errors[..], [error] if error.contains(mention)),
        "expected one error about {mention}: {output:?}"
    );
    assert_eq!(output.status.code(), Some(status), "{output:?}");
}

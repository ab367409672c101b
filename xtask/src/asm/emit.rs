//! Gets the assembly of a library's release build from the compiler.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

pub const RUSTC_FLAGS: [&str; 3] = [
    "--emit=asm",
    // `--emit=asm` alone drops to one unit, which inlines differently from the 16 of a user's
    // release build.
    "-Ccodegen-units=16",
    // Only these names keep their generic arguments.
    "-Csymbol-mangling-version=v0",
];
pub const INTEL_SYNTAX: &str = "-Cllvm-args=-x86-asm-syntax=intel";

/// The assembly of `package` for this machine, in Intel syntax.
pub fn assembly(shell: &Shell, package: &str) -> Result<String> {
    // Cargo hashes these flags into the file names, so the ordinary release build stays fresh
    // beside this one.
    let cargo = cmd!(
        shell,
        "cargo rustc --release --lib --package {package} --message-format=json-render-diagnostics"
    );
    let messages = cargo.arg("--").args(RUSTC_FLAGS).arg(INTEL_SYNTAX).read()?;
    read(shell, &messages, &package.replace('-', "_"))
}

/// The assembly of all the codegen units of a library that cargo's messages name.
pub fn read(shell: &Shell, cargo_messages: &str, library: &str) -> Result<String> {
    let metadata = metadata_file(cargo_messages, library)
        .with_context(|| format!("cargo named no .rmeta file for {library}"))?;
    let directory = metadata
        .parent()
        .context("the .rmeta file has no directory")?;
    let stem = metadata
        .file_stem()
        .and_then(|stem| stem.to_str()?.strip_prefix("lib"))
        .context("odd .rmeta name")?;

    // rustc writes the .d file first. Older assembly belongs to units of an earlier build.
    let build_start = fs::metadata(directory.join(format!("{stem}.d")))?.modified()?;
    let mut assembly = String::new();
    for path in shell.read_dir(directory)? {
        let is_unit = path
            .file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|name| name.starts_with(stem) && name.ends_with(".s"));
        if is_unit && fs::metadata(&path)?.modified()? >= build_start {
            assembly += &shell.read_file(path)?;
        }
    }
    ensure!(
        !assembly.is_empty(),
        "no assembly for {library} in {}",
        directory.display()
    );
    Ok(assembly)
}

/// Only the .rmeta file is reported with the hash in its name.
fn metadata_file(cargo_messages: &str, library: &str) -> Option<PathBuf> {
    let mut messages = cargo_messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let artifact = messages.find(|message| {
        message["reason"] == "compiler-artifact" && message["target"]["name"] == library
    })?;
    let mut files = artifact["filenames"]
        .as_array()?
        .iter()
        .filter_map(Value::as_str);
    files
        .find(|file| file.ends_with(".rmeta"))
        .map(PathBuf::from)
}

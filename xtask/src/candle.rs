//! A crate that takes `conv-candle` under the name `candle-nn`, as the manual shows.

use anyhow::Result;
use xshell::{Shell, cmd};

/// The manifest names the features that `candle-transformers` does.
const MANIFEST: &str = r#"
[workspace]

[package]
name = "candle-user"
edition = "2024"

[dependencies]
candle-nn = { package = "conv-candle", path = "../../crates/candle" }

[features]
libraries = ["candle-nn/accelerate", "candle-nn/mkl"]
devices = ["candle-nn/cuda", "candle-nn/cudnn", "candle-nn/metal", "candle-nn/metal-debug-labels"]
"#;

/// Only resolves the crate's dependencies, since building them needs those libraries and devices.
pub fn check_renamed(shell: &Shell) -> Result<()> {
    let folder = shell.create_dir("target/candle-user")?;
    shell.write_file(folder.join("Cargo.toml"), MANIFEST)?;
    shell.write_file(folder.join("src/lib.rs"), "")?;
    shell.copy_file("Cargo.lock", &folder)?;
    Ok(cmd!(
        shell,
        "cargo update --quiet --workspace --manifest-path {folder}/Cargo.toml"
    )
    .run()?)
}

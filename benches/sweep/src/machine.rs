//! Where a run was made.

use std::{env, fs, thread};

use serde::{Deserialize, Serialize};
use xshell::{Shell, cmd};

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: usize,
    pub compiler: String,
    /// Ends in `-dirty` if tracked files had changes.
    pub commit: String,
}

impl Machine {
    pub fn describe() -> anyhow::Result<Self> {
        let shell = Shell::new()?;
        shell.change_dir(REPOSITORY);
        let ask = |command: xshell::Cmd| command.quiet().ignore_stderr().read().ok();
        let unknown = || "unknown".to_owned();
        let rustc = env::var_os("RUSTC").unwrap_or("rustc".into());
        Ok(Self {
            cpu: linux_cpu()
                .or_else(|| ask(cmd!(shell, "sysctl -n machdep.cpu.brand_string")))
                .unwrap_or_else(unknown),
            cores: cores(),
            compiler: ask(cmd!(shell, "{rustc} --version")).unwrap_or_else(unknown),
            commit: ask(cmd!(shell, "git describe --always --dirty --abbrev=12"))
                .unwrap_or_else(unknown),
        })
    }
}

/// Virtual machines often blur the name, so the family and model go with it.
fn linux_cpu() -> Option<String> {
    let info = fs::read_to_string("/proc/cpuinfo").ok()?;
    let field = |key| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find_map(|(name, value)| (name.trim() == key).then_some(value.trim()))
    };
    Some(format!(
        "{} (family {}, model {})",
        field("model name")?,
        field("cpu family")?,
        field("model")?
    ))
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

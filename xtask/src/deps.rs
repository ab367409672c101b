//! Finds the tools that the checks need, and installs the missing ones when allowed to.

use std::env;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

pub struct Dependencies<'a> {
    shell: &'a Shell,
    may_install: bool,
}

impl<'a> Dependencies<'a> {
    pub fn new(shell: &'a Shell, may_install: bool) -> Self {
        Self { shell, may_install }
    }

    /// Makes sure that `cargo SUBCOMMAND` works. A toolchain that is not rustup's takes the Debian package.
    pub fn require_component(&self, subcommand: &str, component: &str, debian_package: &str) -> Result<()> {
        // rustup puts a proxy on the path even for a missing component, so only running it tells.
        if cmd!(self.shell, "cargo {subcommand} --version").quiet().ignore_stderr().read().is_ok() {
            return Ok(());
        }
        if !is_on_path("rustup") {
            return self.require_program(&format!("cargo-{subcommand}"), &[debian_package]);
        }
        ensure!(
            self.may_install,
            "{component} is missing: pass --install-deps, or run `rustup component add {component}`"
        );
        Ok(cmd!(self.shell, "rustup component add {component}").run()?)
    }

    /// Makes sure that `program` is on the path.
    pub fn require_program(&self, program: &str, debian_packages: &[&str]) -> Result<()> {
        if is_on_path(program) {
            return Ok(());
        }
        let names = debian_packages.join(" ");
        ensure!(is_on_path("apt-get"), "{program} is missing: install your system's equivalent of Debian's {names}");
        ensure!(self.may_install, "{program} is missing: pass --install-deps, or run `apt-get install {names}`");
        self.apt_get(&["update"])?;
        self.apt_get(&[&["install", "--yes", "--no-install-recommends"], debian_packages].concat())?;
        ensure!(is_on_path(program), "{program} is still missing after installing {names}");
        Ok(())
    }

    fn apt_get(&self, arguments: &[&str]) -> Result<()> {
        let is_root = cmd!(self.shell, "id -u").read()? == "0";
        // Through `env`, because sudo drops the caller's variables.
        let launcher = if is_root { cmd!(self.shell, "env") } else { cmd!(self.shell, "sudo env") };
        Ok(launcher.args(["DEBIAN_FRONTEND=noninteractive", "apt-get"]).args(arguments).run()?)
    }
}

fn is_on_path(program: &str) -> bool {
    let file = format!("{program}{}", env::consts::EXE_SUFFIX);
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|directory| directory.join(&file).is_file())
}

//! Finds the tools that the checks need, and installs the missing ones when allowed to.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

pub struct Dependencies<'a> {
    shell: &'a Shell,
    may_install: bool,
}

impl<'a> Dependencies<'a> {
    pub fn new(shell: &'a Shell, may_install: bool) -> Self {
        Self { shell, may_install }
    }

    /// Makes sure that `cargo SUBCOMMAND` works. A toolchain that is not rustup's takes the Debian
    /// package.
    pub fn require_component(
        &self,
        subcommand: &str,
        component: &str,
        debian_package: &str,
    ) -> Result<()> {
        // rustup puts a proxy on the path even for a missing component, so only running it tells.
        if cmd!(self.shell, "cargo {subcommand} --version")
            .quiet()
            .ignore_stderr()
            .read()
            .is_ok()
        {
            return Ok(());
        }
        if !is_on_path("rustup") {
            return self.require_program(&format!("cargo-{subcommand}"), &[debian_package]);
        }
        ensure!(
            self.may_install,
            "{component} is missing: pass --install-deps, or run `rustup component add \
             {component}`"
        );
        Ok(cmd!(self.shell, "rustup component add {component}").run()?)
    }

    /// Makes sure of this version of Rust, and returns the folder that holds its `cargo` and
    /// `rustc`.
    pub fn require_rust(&self, version: &str) -> Result<PathBuf> {
        let prefix = self
            .shell
            .current_dir()
            .join(format!("target/rust-{version}"));
        let find = || {
            let by_rustup = [version.to_owned(), format!("{version}.0")].map(|name| {
                let which = cmd!(self.shell, "rustup which rustc --toolchain {name}")
                    .env("RUSTUP_AUTO_INSTALL", "0");
                which.quiet().ignore_stderr().read().ok().map(PathBuf::from)
            });
            let current = cmd!(self.shell, "rustc --print sysroot")
                .quiet()
                .read()
                .ok()
                .map(PathBuf::from);
            let by_prefix =
                [current, Some(prefix.clone())].map(|root| Some(root?.join("bin/rustc")));
            let rustc = by_rustup
                .into_iter()
                .chain(by_prefix)
                .flatten()
                .find(|rustc| self.is_rust(rustc, version))?;
            rustc.parent().map(Path::to_owned)
        };
        if let Some(folder) = find() {
            return Ok(folder);
        }
        // micromamba comes first, because some machines have a rustup that cannot fetch toolchains.
        let install = if is_on_path("micromamba") {
            cmd!(
                self.shell,
                "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge rust={version}"
            )
        } else {
            ensure!(
                is_on_path("rustup"),
                "Rust {version} is missing, and installing it needs rustup or micromamba"
            );
            cmd!(
                self.shell,
                "rustup toolchain install {version} --profile minimal --no-self-update"
            )
        };
        ensure!(
            self.may_install,
            "Rust {version} is missing: pass --install-deps, or run `{install}`"
        );
        install.run()?;
        find().with_context(|| format!("Rust {version} is still missing after `{install}`"))
    }

    /// Makes sure that the current Rust can build for `target`, and returns the folder of its
    /// `cargo` and `rustc`.
    pub fn add_target(&self, target: &str) -> Result<PathBuf> {
        let root = PathBuf::from(cmd!(self.shell, "rustc --print sysroot").quiet().read()?);
        if !root.join("lib/rustlib").join(target).exists() {
            ensure!(
                self.may_install,
                "{target} is missing: pass --install-deps, or run `rustup target add {target}`"
            );
            cmd!(self.shell, "rustup target add {target}").run()?;
        }
        Ok(root.join("bin"))
    }

    /// Does what [`Self::add_target`] does, but installs conda-forge's Rust if rustup cannot add
    /// the target.
    pub fn require_target(&self, target: &str) -> Result<PathBuf> {
        let prefix = self
            .shell
            .current_dir()
            .join(format!("target/rust-{target}"));
        let added = self.add_target(target);
        if added.is_ok() || !self.may_install || !is_on_path("micromamba") {
            return added;
        }
        cmd!(
            self.shell,
            "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge rust rust-std-{target}"
        )
        .run()?;
        Ok(prefix.join("bin"))
    }

    /// Makes sure of a virtual environment `target/NAME` with these requirements, and returns the
    /// folder of its programs.
    pub fn require_python(&self, name: &str, requirements: &str) -> Result<PathBuf> {
        let prefix = self.shell.current_dir().join("target").join(name);
        let programs = prefix.join(if cfg!(windows) { "Scripts" } else { "bin" });
        let installed = prefix.join("requirements.txt");
        let wanted = self.shell.read_file(requirements)?;
        if self.shell.read_file(&installed).ok().as_ref() != Some(&wanted) {
            ensure!(
                self.may_install,
                "Python's tools are missing from {}: pass --install-deps",
                prefix.display()
            );
            let has_venv = || {
                cmd!(self.shell, "python3 -c 'import ensurepip'")
                    .quiet()
                    .ignore_stderr()
                    .run()
                    .is_ok()
            };
            self.require("Python with venv", has_venv, &["python3-venv"])?;
            cmd!(self.shell, "python3 -m venv --clear {prefix}").run()?;
            cmd!(
                self.shell,
                "{programs}/python -m pip install --quiet --no-compile --requirement {requirements}"
            )
            .run()?;
            self.shell.write_file(installed, wanted)?;
        }
        Ok(programs)
    }

    fn is_rust(&self, rustc: &Path, version: &str) -> bool {
        let answer = cmd!(self.shell, "{rustc} --version")
            .quiet()
            .ignore_stderr()
            .read()
            .unwrap_or_default();
        answer
            .strip_prefix(&format!("rustc {version}"))
            .is_some_and(|rest| rest.starts_with(['.', ' ']))
    }

    /// Makes sure that `program` is on the path.
    pub fn require_program(&self, program: &str, debian_packages: &[&str]) -> Result<()> {
        self.require(program, || is_on_path(program), debian_packages)
    }

    /// Makes sure of an MPI library with its launcher, and of the libclang that reads its headers.
    pub fn require_mpi(&self) -> Result<()> {
        let is_set = |variable| env::var_os(variable).is_some();
        let has = |variable, program| is_set(variable) || is_on_path(program);
        // libclang has no program to look for. Where dpkg cannot be asked, the build says that it
        // is missing.
        let has_libclang = || {
            let states = cmd!(
                self.shell,
                "dpkg-query --show --showformat '${db:Status-Abbrev}' libclang-[0-9]*-dev"
            );
            let installed = || {
                states
                    .quiet()
                    .ignore_stderr()
                    .read()
                    .is_ok_and(|states| states.contains("ii"))
            };
            is_set("LIBCLANG_PATH") || !is_on_path("dpkg-query") || installed()
        };
        let has_mpi = || has("MPICC", "mpicc") && has("MPIRUN", "mpirun");
        self.require(
            "MPI",
            has_mpi,
            &["libopenmpi-dev", "openmpi-bin", "libclang-dev"],
        )?;
        self.require("libclang", has_libclang, &["libclang-dev"])
    }

    fn require(
        &self,
        what: &str,
        is_present: impl Fn() -> bool,
        debian_packages: &[&str],
    ) -> Result<()> {
        if is_present() {
            return Ok(());
        }
        let names = debian_packages.join(" ");
        ensure!(
            is_on_path("apt-get"),
            "{what} is missing: install your system's equivalent of Debian's {names}"
        );
        ensure!(
            self.may_install,
            "{what} is missing: run `apt-get install {names}`, or `cargo xtask test \
             --install-deps`"
        );
        // apt refuses to run twice at once.
        static APT: Mutex<()> = Mutex::new(());
        let _turn = APT.lock();
        self.apt_get(&["update"])?;
        self.apt_get(
            &[
                &["install", "--yes", "--no-install-recommends"],
                debian_packages,
            ]
            .concat(),
        )?;
        ensure!(
            is_present(),
            "{what} is still missing after installing {names}"
        );
        Ok(())
    }

    fn apt_get(&self, arguments: &[&str]) -> Result<()> {
        let is_root = cmd!(self.shell, "id -u").read()? == "0";
        // Through `env`, because sudo drops the caller's variables.
        let launcher = if is_root {
            cmd!(self.shell, "env")
        } else {
            cmd!(self.shell, "sudo env")
        };
        Ok(launcher
            .args(["DEBIAN_FRONTEND=noninteractive", "apt-get"])
            .args(arguments)
            .run()?)
    }
}

/// The value of `PATH` under which the programs in `folder` are found first.
pub fn path_starting_with(folder: &Path) -> Result<OsString> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths(
        [folder.to_owned()]
            .into_iter()
            .chain(env::split_paths(&inherited)),
    )?)
}

fn is_on_path(program: &str) -> bool {
    let file = format!("{program}{}", env::consts::EXE_SUFFIX);
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(&file).is_file())
}

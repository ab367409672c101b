//! Builds and runs benches/onednn/driver.cpp.

use std::env;
use std::path::{self, Path};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::Round;
use crate::case::Case;
use crate::conv_bench::complaint;
use crate::machine::REPOSITORY;

const HOW_TO_INSTALL: &str = "\
--vs onednn needs a C++ compiler and oneDNN 3 built with OpenMP. Where the system's package \
                              (libdnnl-dev) is older:
    micromamba create -p ~/onednn -c conda-forge 'onednn=3.*=omp*'
    export DNNL_ROOT=~/onednn";

pub struct OneDnn {
    folder: TempDir,
}

impl OneDnn {
    /// Compiles the driver anew each time, as the library may have changed.
    pub fn build() -> Result<Self> {
        let peer = Self {
            folder: tempfile::tempdir()?,
        };
        let mut compiler = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
        compiler
            .args(["-std=c++17", "-O1"])
            .arg(Path::new(REPOSITORY).join("benches/onednn/driver.cpp"));
        if let Some(root) = env::var_os("DNNL_ROOT").filter(|root| !root.is_empty()) {
            let root = path::absolute(root)?;
            // Otherwise the compiler might find the system's copy, and the wrong library would be
            // timed.
            ensure!(
                root.join("include/dnnl.hpp").is_file(),
                "{} has no include/dnnl.hpp\n{HOW_TO_INSTALL}",
                root.display()
            );
            compiler.arg("-I").arg(root.join("include"));
            for libraries in [root.join("lib"), root.join("lib64")] {
                compiler
                    .arg("-L")
                    .arg(&libraries)
                    .args(["-Xlinker", "-rpath", "-Xlinker"])
                    .arg(libraries);
            }
        }
        compiler
            .args(["-ldnnl", "-o"])
            .arg(peer.folder.path().join("driver"));
        let output = compiler
            .output()
            .with_context(|| format!("{HOW_TO_INSTALL}\ncannot start the compiler"))?;
        let messages = String::from_utf8_lossy(&output.stderr);
        let error = messages
            .lines()
            .find(|line| line.contains("error"))
            .unwrap_or_default();
        ensure!(
            output.status.success(),
            "cannot build the oneDNN driver: {error}\n{HOW_TO_INSTALL}"
        );
        Ok(peer)
    }

    pub fn time(&self, case: &Case, seconds: f64) -> Result<Round> {
        let Case {
            problem, settings, ..
        } = case;
        let mut sizes = vec![
            problem.transposed.into(),
            problem.groups,
            problem.batch,
            problem.channels,
            problem.filters,
        ];
        for (axis, output) in problem.axes.iter().zip(problem.output_size()) {
            sizes.extend([
                axis.input,
                output,
                axis.kernel,
                axis.stride,
                axis.dilation,
                axis.pads[0],
            ]);
        }
        let isa = match settings.isa.as_str() {
            "avx2" => "AVX2",
            "avxvnni" => "AVX2_VNNI",
            "avx512" => "AVX512_CORE",
            "avx512vnni" => "AVX512_CORE_VNNI",
            _ => "ALL",
        };
        let mut driver = Command::new(self.folder.path().join("driver"));
        driver
            .args([&settings.dtype, &settings.layout, &seconds.to_string()])
            .args(sizes.iter().map(usize::to_string));
        driver
            .env("OMP_NUM_THREADS", settings.workers().to_string())
            .env("ONEDNN_MAX_CPU_ISA", isa);
        driver
            .env("OMP_PROC_BIND", "spread")
            .env("OMP_PLACES", "threads");
        let output = driver.output().context("cannot start the oneDNN driver")?;
        ensure!(output.status.success(), "{}", complaint(&output));

        // ONEDNN_VERBOSE writes its lines first.
        let text = String::from_utf8_lossy(&output.stdout);
        let (seconds, implementation) = text
            .lines()
            .last()
            .and_then(|line| line.split_once(' '))
            .context("no report")?;
        Ok(Round {
            seconds: seconds.parse()?,
            implementation: implementation.to_owned(),
        })
    }
}

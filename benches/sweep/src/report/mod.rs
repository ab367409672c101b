//! What a sweep leaves behind: a table, and a folder with JSON, CSV and plots.

mod baseline;
mod plots;
mod spreadsheet;
pub mod table;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::machine::REPOSITORY;
use crate::run::Run;
pub use baseline::Baseline;
pub use plots::Speedups;

pub struct Folder(PathBuf);

impl Folder {
    /// Never one that holds files: they might be a baseline, and old plots would pass for new ones.
    pub fn create(path: Option<&Path>, started: u64) -> Result<Self> {
        let numbered =
            (started..).map(|number| Path::new(REPOSITORY).join(format!("target/bench/{number}")));
        let path = path
            .map(Path::to_owned)
            .or_else(|| numbered.into_iter().find(|path| !path.exists()));
        let path = path.context("no free folder in target/bench")?;
        fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
        ensure!(
            path.read_dir()?.next().is_none(),
            "{} holds files; expected a new or empty folder",
            path.display()
        );
        Ok(Self(path.canonicalize()?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn save(&self, run: &Run) -> Result<()> {
        self.write("run.json", &serde_json::to_vec_pretty(run)?)?;
        self.write("run.csv", &spreadsheet::csv(run)?)
    }

    pub fn draw(&self, run: &Run) -> Result<()> {
        plots::draw(run)?
            .iter()
            .try_for_each(|(name, svg)| self.write(name, svg.as_bytes()))
    }

    pub fn draw_speedups(
        &self,
        titles: [&str; 2],
        cores: &[usize],
        suites: &[Speedups],
    ) -> Result<()> {
        self.write(
            "cores.svg",
            plots::speedups(titles, cores, suites)?.as_bytes(),
        )
    }

    /// By renaming, so that a kill leaves the last whole file.
    fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        let draft = self.0.join(".draft");
        let path = self.0.join(name);
        let outcome = fs::write(&draft, contents).and_then(|()| fs::rename(&draft, &path));
        outcome.with_context(|| format!("cannot write {}", path.display()))
    }
}

//! What the root tells the other ranks about the files, with `--shared-files`.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};

use super::destination::Destination;
use super::stream::Sources;

/// All that a rank needs besides the plan. Paths need not be UTF-8, and so travel as strings of the
/// system.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct SharedFiles {
    pub(super) input: OsString,
    pub(super) residual: Option<OsString>,
    pub(super) output: OsString,
    pub(super) draft: OsString,
    pub(super) header_bytes: usize,
    pub(super) batch: usize,
    /// The multiply-adds of an output.
    pub(super) depth: usize,
}

impl SharedFiles {
    pub(super) fn new(
        sources: &Sources,
        destination: &Destination,
        header_bytes: usize,
        batch: usize,
        depth: usize,
    ) -> Result<Self> {
        for array in sources.arrays() {
            ensure!(
                array.can_seek,
                "{} is a pipe; --shared-files needs a file that every rank can open",
                array.label
            );
        }
        Ok(SharedFiles {
            input: sources.input.path.clone().into(),
            residual: sources
                .residual
                .as_ref()
                .map(|residual| residual.path.clone().into()),
            output: destination.target.clone().into(),
            draft: destination
                .draft_path()
                .context("the draft of the output has no name")?
                .into(),
            header_bytes,
            batch,
            depth,
        })
    }
}

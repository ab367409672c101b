//! The output file, which is replaced all at once or not at all.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use npyz::WriterBuilder;

use super::npy::Stored;

pub struct Destination(PathBuf);

impl Destination {
    /// Finds out before the work whether its result could be written.
    pub fn new(path: &Path) -> Result<Self> {
        let exists = path.try_exists().with_context(|| complaint(path))?;
        let can_be_file = if exists { path.is_file() } else { !path.to_string_lossy().ends_with(is_separator) };
        ensure!(can_be_file, "--output {} is not a regular file", path.display());
        // `canonicalize` would fail on a link to a file not yet made. A cycle of links has failed above.
        let mut target = path.to_owned();
        while let Ok(next) = target.read_link() {
            target.set_file_name(next);
        }
        AtomicWriteFile::open(&target).and_then(AtomicWriteFile::discard).with_context(|| complaint(&target))?;
        Ok(Self(target))
    }

    pub fn write<T: Stored>(&self, shape: &[usize], values: &[T]) -> Result<()> {
        let write = || -> io::Result<()> {
            // The draft takes the permissions of the file that it replaces. Where the file system allows, it has no
            // name, so no signal leaves it behind.
            let mut draft = BufWriter::with_capacity(1 << 16, AtomicWriteFile::open(&self.0)?);
            let shape: Vec<_> = shape.iter().map(|&size| size as u64).collect();
            let mut writer = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut draft).begin_nd()?;
            writer.extend(values.iter().copied())?;
            writer.finish()?;
            draft.into_inner()?.commit()
        };
        write().with_context(|| complaint(&self.0))
    }
}

fn complaint(path: &Path) -> String {
    format!("cannot write --output {}", path.display())
}

//! The output file, which is replaced all at once or not at all.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;

use super::draft::Draft;
use crate::excerpts::Excerpt;
use crate::room;

/// The system is asked to start writing to the disk after every so many bytes.
const FLUSH_BYTES: usize = 32 << 20;

pub struct Destination {
    pub target: PathBuf,
    draft: Draft,
}

impl Destination {
    /// Finds out before the work whether its result could be written. Other ranks can open only a
    /// draft that `is_shared`.
    pub fn new(path: &Path, is_shared: bool) -> Result<Self> {
        let exists = path.try_exists().with_context(|| complaint(path))?;
        let can_be_file = if exists {
            path.is_file()
        } else {
            !path.to_string_lossy().ends_with(is_separator)
        };
        ensure!(
            can_be_file,
            "--output {} is not a regular file",
            path.display()
        );
        // `canonicalize` would fail on a link to a file not yet made. A cycle of links has failed
        // above.
        let mut target = path.to_owned();
        while let Ok(next) = target.read_link() {
            target.set_file_name(next);
        }
        let open = || {
            let draft = Draft::new(folder_of(&target), is_shared)?;
            if exists {
                // A rename would replace a file that its user may not write.
                if target.metadata()?.permissions().readonly() {
                    return Err(io::Error::new(
                        io::ErrorKind::PermissionDenied,
                        "it is read-only",
                    ));
                }
                draft.imitate(&File::options().write(true).open(&target)?)?;
            }
            Ok(draft)
        };
        Ok(Self {
            draft: open().with_context(|| complaint(&target))?,
            target,
        })
    }

    pub fn folder(&self) -> &Path {
        folder_of(&self.target)
    }

    /// The path of a shared draft. It is relative if the output's is, since hosts may mount a
    /// folder in different places.
    #[cfg(feature = "mpi")]
    pub fn draft_path(&self) -> Option<PathBuf> {
        Some(self.target.with_file_name(self.draft.name()?.file_name()?))
    }

    /// Gives the draft its size.
    pub fn begin(&self, header_bytes: usize, data_bytes: usize) -> Result<Writer> {
        let bytes = header_bytes.saturating_add(data_bytes) as u64;
        if let Some(room) = room::of(&self.draft.file).filter(|room| bytes > room.free) {
            let cause = format!(
                "it is too large: it takes {}, and there is space for {}",
                HumanBytes(bytes),
                HumanBytes(room.free)
            );
            ensure!(
                bytes <= room.capacity,
                "{}: {cause}",
                complaint(&self.target)
            );
            return Err(io::Error::new(io::ErrorKind::StorageFull, cause))
                .with_context(|| complaint(&self.target));
        }
        let file = self
            .draft
            .file
            .set_len(bytes)
            .and_then(|()| self.draft.file.try_clone());
        Ok(Writer::new(
            file.with_context(|| complaint(&self.target))?,
            header_bytes,
            &self.target,
        ))
    }

    /// The header comes last, so that a draft is no NumPy file before it is whole.
    pub fn commit(self, header: &[u8]) -> Result<()> {
        let Destination { target, mut draft } = self;
        let written = draft
            .file
            .rewind()
            .and_then(|()| draft.file.write_all(header));
        written
            .and_then(|()| draft.commit(folder_of(&target), &target))
            .with_context(|| complaint(&target))
    }
}

/// Puts elements in their places in a draft.
pub struct Writer {
    file: File,
    header_bytes: usize,
    unflushed_bytes: usize,
    complaint: String,
}

impl Writer {
    pub fn new(file: File, header_bytes: usize, target: &Path) -> Writer {
        Writer {
            file,
            header_bytes,
            unflushed_bytes: 0,
            complaint: complaint(target),
        }
    }

    pub fn write(&mut self, excerpt: &Excerpt, element_bytes: usize, values: &[u8]) -> Result<()> {
        let written = excerpt.stretches().try_for_each(|at| {
            self.file.seek(SeekFrom::Start(
                (self.header_bytes + at.in_tensor.start * element_bytes) as u64,
            ))?;
            self.file.write_all(
                &values[at.in_excerpt.start * element_bytes..at.in_excerpt.end * element_bytes],
            )
        });
        self.unflushed_bytes += excerpt.len() * element_bytes;
        if self.unflushed_bytes >= FLUSH_BYTES {
            self.start_flush();
        }
        written.with_context(|| self.complaint.clone())
    }

    /// Linux takes this advice as the sign to start writing, and to free what it has written. So
    /// the disk works during the run and not after it, and a large output does not fill the memory.
    fn start_flush(&mut self) {
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
        self.unflushed_bytes = 0;
    }

    /// A network's file system may report a failed write only now.
    pub fn finish(self) -> Result<()> {
        self.file.sync_data().context(self.complaint)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

fn complaint(path: &Path) -> String {
    format!("cannot write --output {}", path.display())
}

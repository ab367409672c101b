//! `--shared-files`: each rank streams its own share of the files, and only the layer travels.
//!
//! The ranks write disjoint bytes of one draft, which has its final size before they open it. Each
//! syncs and closes it before the root renames it. POSIX asks for less, but NFS is consistent only
//! from a close to the next open.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result};
use conv_gemm::Plan;

use super::destination::Writer;
use super::npy::Array;
use super::shared_files::SharedFiles;
use super::stream::{Sources, Stream};
use super::{Budget, Stored, cutting};
use crate::Cluster;
use crate::aligned::Aligned;
use crate::cli::engine::Tensor;

/// The number of samples by which the ranks recognise a file.
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: u64 = 64 << 10;

impl SharedFiles {
    /// Does this rank's share. *Collective.*
    pub fn convolve<X: Stored, Y: Stored>(
        &self,
        cluster: &Cluster,
        plan: &Plan<X, Y>,
    ) -> Result<()> {
        let (sources, writer) = agree(cluster, self.open())?;
        sources
            .arrays()
            .try_for_each(|array| check_same(cluster, array))?;
        let share = crate::share(plan, self.batch, cluster.rank(), cluster.ranks());
        let shows_progress = cluster.is_root();
        let host_ranks = cluster.host_ranks();
        let sources = cluster.install(|| {
            let mut sources = sources.seekable(Path::new("."))?;
            let budget = Budget::new(plan, host_ranks);
            let mut workspace = budget.workspace();
            let stream = Stream {
                slabs: cutting::cut(
                    plan,
                    &share,
                    &[budget.threads],
                    self.depth,
                    budget.slab_bytes,
                )?,
                budget,
                sources: &mut sources,
                writer,
                shows_progress,
            };
            stream.run(&zeros, &mut |operands| {
                Ok(operands.cast().run_on(plan, &mut workspace)?)
            })?;
            Ok(sources)
        });
        for array in agree(cluster, sources)?.arrays() {
            if cluster.any(array.has_overflowed) && cluster.is_root() {
                array.note_overflow();
            }
        }
        Ok(())
    }

    fn open(&self) -> Result<(Sources, Writer)> {
        const NEED: &str = "--shared-files needs the same files on every rank";
        let open = |flag, path| Array::open(flag, Path::new(path)).context(NEED);
        let input = open("--input", &self.input)?;
        let residual = self
            .residual
            .as_ref()
            .map(|path| open("--residual", path))
            .transpose()?;
        let output = Path::new(&self.output);
        let draft = File::options().write(true).open(&self.draft);
        let draft = draft.with_context(|| {
            format!(
                "{NEED}: cannot open the root's draft of --output {}",
                output.display()
            )
        })?;
        Ok((
            Sources { input, residual },
            Writer::new(draft, self.header_bytes, output),
        ))
    }
}

fn zeros(bytes: usize) -> Result<Tensor<u8>> {
    Ok(Box::new(Aligned::filled(bytes, 0)?))
}

/// A failure with a file has the same exit status on whichever rank it happens.
fn agree<T>(cluster: &Cluster, outcome: Result<T>) -> Result<T> {
    let is_of_file = cluster.any(outcome.as_ref().is_err_and(|error| error.is::<io::Error>()));
    cluster.agree(outcome).map_err(|error| {
        if is_of_file {
            io::Error::other(error).into()
        } else {
            error.into()
        }
    })
}

/// Fails unless all ranks see the same contents. If their files have the same time of last change,
/// they are taken for one file, and samples are enough. Otherwise they are compared in full.
fn check_same(cluster: &Cluster, array: &Array) -> Result<()> {
    let mut time = DefaultHasher::new();
    array
        .path
        .metadata()
        .and_then(|metadata| metadata.modified())
        .ok()
        .hash(&mut time);
    let are_copies = cluster.any(cluster.differs_from_root(time.finish()));
    let digest =
        digest(&array.path, are_copies).with_context(|| format!("cannot read {}", array.label));
    let cause = format!(
        "{} is not the file that rank 0 sees; --shared-files needs the same files on every rank",
        array.label
    );
    let differs = cluster.differs_from_root(agree(cluster, digest)?);
    agree(
        cluster,
        if differs {
            Err(io::Error::other(cause).into())
        } else {
            Ok(())
        },
    )
}

fn digest(path: &Path, in_full: bool) -> io::Result<u64> {
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    let mut hasher = DefaultHasher::new();
    hasher.write_u64(len);
    let step = if in_full {
        SAMPLE_BYTES
    } else {
        SAMPLE_BYTES.max(len / SAMPLES)
    };
    let mut sample = Vec::new();
    for start in (0..len).step_by(step as usize) {
        sample.clear();
        file.seek(SeekFrom::Start(start))?;
        file.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        hasher.write(&sample);
    }
    Ok(hasher.finish())
}

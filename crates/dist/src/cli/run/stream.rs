//! Takes slabs from the files, through the work, to the output.
//!
//! ```text
//! a reader's thread  ->  the calling thread computes  ->  a writer's thread
//!        ^------------------ three slots go round ----------------'
//! ```

use std::path::Path;
use std::sync::mpsc::channel;
use std::thread::Builder;

use anyhow::{Context, Result};
use indicatif::HumanBytes;

use super::budget::Budget;
use super::cutting::Slabs;
use super::destination::Writer;
use super::npy::Array;
use crate::cli::engine::{Operands, Tensor};
use crate::cli::memory::{STACK_BYTES, ensure_room};
use crate::cli::progress::Progress;
use crate::excerpts::Cutout;

const SLOTS: usize = 3;

/// The files that are read in slabs.
pub struct Sources {
    pub input: Array,
    pub residual: Option<Array>,
}

impl Sources {
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        std::iter::once(&self.input).chain(&self.residual)
    }

    pub fn seekable(self, folder: &Path) -> Result<Sources> {
        let input = self.input.seekable(folder)?;
        Ok(Sources {
            input,
            residual: self
                .residual
                .map(|residual| residual.seekable(folder))
                .transpose()?,
        })
    }
}

/// The work on some slabs. It sees their elements only as bytes, so that it is compiled once for
/// all types.
pub struct Stream<'a> {
    pub slabs: Slabs,
    pub budget: Budget,
    pub sources: &'a mut Sources,
    pub writer: Writer,
    pub shows_progress: bool,
}

/// The memory of one slab. A residual is read into the output.
struct Slot<'a> {
    input: &'a mut [u8],
    output: &'a mut [u8],
}

impl Stream<'_> {
    /// Takes all slabs through `compute`. `allocate` gives the slots their memory, which must start
    /// on a cache line.
    pub fn run(
        self,
        allocate: &dyn Fn(usize) -> Result<Tensor<u8>>,
        compute: &mut dyn FnMut(Operands<u8, u8>) -> Result<()>,
    ) -> Result<()> {
        let Stream {
            slabs,
            budget,
            sources,
            mut writer,
            shows_progress,
        } = self;
        let Slabs {
            cutouts: slabs,
            input_type,
            output_type,
            weight_bytes,
        } = slabs;
        let input_bytes = |slab: &Cutout| slab.input.len() * input_type.bytes;
        let output_bytes = |slab: &Cutout| slab.output.len() * output_type.bytes;
        let largest_input = slabs.iter().map(input_bytes).max().unwrap_or(0);
        let largest_output = slabs.iter().map(output_bytes).max().unwrap_or(0);
        let slots = SLOTS.min(slabs.len());
        ensure_room(
            format_args!(
                "the slabs and the scratch, beside {} of packed weights,",
                HumanBytes(weight_bytes as u64)
            ),
            &[
                slots * largest_input,
                slots * largest_output,
                budget.other_bytes,
            ],
        )?;
        let mut memory = Vec::new();
        for _ in 0..slots {
            memory.push((allocate(largest_input)?, allocate(largest_output)?));
        }

        // Each stage meets the slabs in their order, so only the slots have to travel.
        let slabs = &slabs;
        let (to_reader, empty) = channel();
        let (to_compute, filled) = channel();
        let (to_writer, computed) = channel::<Slot>();
        for (input, output) in &mut memory {
            to_reader
                .send(Slot { input, output })
                .expect("the receiver is here");
        }
        let accumulates = sources.residual.is_some();
        let progress = shows_progress.then(|| Progress::new(slabs.len(), "slabs"));
        // A stage that fails drops its ends of the channels, and that stops the other two.
        let read = move || {
            for (slab, slot) in slabs.iter().zip(empty) {
                sources.input.read(&slab.input, input_type, slot.input)?;
                if let Some(residual) = &mut sources.residual {
                    residual.read(&slab.output, output_type, slot.output)?;
                }
                if to_compute.send(slot).is_err() {
                    break;
                }
            }
            anyhow::Ok(())
        };
        let write = move || {
            for (slab, slot) in slabs.iter().zip(computed) {
                writer.write(&slab.output, output_type.bytes, slot.output)?;
                let _ = to_reader.send(slot);
            }
            anyhow::Ok(writer)
        };
        let work = move || {
            for (slab, slot) in slabs.iter().zip(filled) {
                let input = &slot.input[..input_bytes(slab)];
                let output = &mut slot.output[..output_bytes(slab)];
                compute(Operands {
                    region: slab.region.as_deref(),
                    input,
                    output,
                    accumulates,
                })?;
                progress.iter().for_each(|progress| progress.advance(1));
                if to_writer.send(slot).is_err() {
                    break;
                }
            }
            anyhow::Ok(())
        };
        let thread = || Builder::new().stack_size(STACK_BYTES);
        std::thread::scope(|scope| {
            let reader = thread()
                .spawn_scoped(scope, read)
                .context("cannot start the thread that reads")?;
            let writer = thread()
                .spawn_scoped(scope, write)
                .context("cannot start the thread that writes")?;
            work()?;
            reader.join().expect("reading does not panic")?;
            writer.join().expect("writing does not panic")?.finish()
        })
    }
}

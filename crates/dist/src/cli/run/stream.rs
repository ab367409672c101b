//! Takes blocks from the files, through the work, to the output.
//!
//! ```text
//! a reader's thread  ->  the calling thread computes  ->  a writer's thread
//!        ^------------------ three slots go round ----------------'
//! ```

use std::path::Path;
use std::sync::mpsc::channel;
use std::thread::Builder;

use anyhow::{Context, Result};
use conv_gemm::Plan;
use indicatif::HumanBytes;

use super::budget::Budget;
use super::destination::Writer;
use super::header::Stored;
use super::npy::Array;
use crate::blocks::{Block, Cutout};
use crate::cli::engine::{Operands, Tensor};
use crate::cli::memory::{STACK_BYTES, ensure_room};
use crate::cli::progress::Progress;

const SLOTS: usize = 3;

/// The files that are read in blocks.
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
        Ok(Sources { input, residual: self.residual.map(|residual| residual.seekable(folder)).transpose()? })
    }
}

pub struct Stream<'a, X, Y> {
    pub plan: &'a Plan<X, Y>,
    pub blocks: Vec<Block>,
    pub budget: Budget,
    pub sources: &'a mut Sources,
    pub writer: Writer,
    pub shows_progress: bool,
}

/// The memory of one block. A residual is read into the output.
struct Slot<'a, X, Y> {
    input: &'a mut [X],
    output: &'a mut [Y],
}

impl<X: Stored, Y: Stored> Stream<'_, X, Y> {
    /// The first two functions allocate the inputs and the outputs of the slots.
    pub fn run(
        self,
        new_input: impl Fn(usize) -> Result<Tensor<X>>,
        new_output: impl Fn(usize) -> Result<Tensor<Y>>,
        mut compute: impl FnMut(Operands<X, Y>) -> Result<()>,
    ) -> Result<()> {
        let Stream { plan, blocks, budget, sources, mut writer, shows_progress } = self;
        let mut input_len = 0;
        let mut output_len = 0;
        for block in &blocks {
            let cutout = Cutout::new(plan, block)?;
            input_len = cutout.input.len().max(input_len);
            output_len = cutout.output.len().max(output_len);
        }
        let slots = SLOTS.min(blocks.len());
        ensure_room(
            format_args!(
                "the slabs and the scratch, beside {} of packed weights,",
                HumanBytes(plan.weight_bytes() as u64)
            ),
            &[slots * input_len * size_of::<X>(), slots * output_len * size_of::<Y>(), budget.other_bytes],
        )?;
        let allocate = |_| Ok((new_input(input_len)?, new_output(output_len)?));
        let mut memory: Vec<_> = (0..slots).map(allocate).collect::<Result<_>>()?;

        let (to_reader, empty) = channel();
        let (to_compute, filled) = channel();
        let (to_writer, computed) = channel::<(Cutout<X, Y>, Slot<X, Y>)>();
        for (input, output) in &mut memory {
            to_reader.send(Slot { input, output }).expect("the receiver is here");
        }
        let accumulates = sources.residual.is_some();
        let progress = shows_progress.then(|| Progress::new(blocks.len(), "slabs"));
        // A stage that fails drops its ends of the channels, and that stops the other two.
        let read = move || {
            for (block, slot) in blocks.into_iter().zip(empty) {
                let cutout = Cutout::new(plan, &block)?;
                sources.input.read(&cutout.input, slot.input)?;
                sources.residual.iter_mut().try_for_each(|residual| residual.read(&cutout.output, slot.output))?;
                if to_compute.send((block, cutout, slot)).is_err() {
                    break;
                }
            }
            anyhow::Ok(())
        };
        let write = move || {
            for (cutout, slot) in computed {
                writer.write(&cutout.output, slot.output)?;
                let _ = to_reader.send(slot);
            }
            anyhow::Ok(writer)
        };
        let work = move || {
            for (block, cutout, slot) in filled {
                let region = (!block.is_whole(plan)).then_some(&block.outputs[..]);
                let input = &slot.input[..cutout.input.len()];
                compute(Operands { region, input, output: &mut slot.output[..cutout.output.len()], accumulates })?;
                progress.iter().for_each(|progress| progress.advance(1));
                if to_writer.send((cutout, slot)).is_err() {
                    break;
                }
            }
            anyhow::Ok(())
        };
        let thread = || Builder::new().stack_size(STACK_BYTES);
        std::thread::scope(|scope| {
            let reader = thread().spawn_scoped(scope, read).context("cannot start the thread that reads")?;
            let writer = thread().spawn_scoped(scope, write).context("cannot start the thread that writes")?;
            work()?;
            reader.join().expect("reading does not panic")?;
            writer.join().expect("writing does not panic")?.finish()
        })
    }
}

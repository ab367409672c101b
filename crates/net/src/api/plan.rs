use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use conv_gemm::{Element, Result, Workspace, bf16, f16};
use conv_pack::{Format, ensure};

use super::kept::{Core, Purpose};
use crate::int8::observations::{Observations, Seen};
use crate::plan::schedule::{Borrower, Ending, Schedule, Tensors};

/// A type of a network's inputs and outputs: `f32`, `f64`, `f16` or `bf16`. Between those of half
/// precision, all is `f32`.
pub trait Number: Element + Into<f64> {}

impl Number for f32 {}
impl Number for f64 {}
impl Number for f16 {}
impl Number for bf16 {}

/// A [`Network`](crate::Network) made ready for one shape of its inputs. It is cheap to clone, and
/// may run on many threads at once.
#[derive(Clone)]
pub struct Plan<T = f32> {
    core: Arc<Core>,
    schedule: Arc<Schedule>,
    element: PhantomData<fn(T) -> T>,
}

/// What a run has to tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The images that ran in floats because they are unlike the calibration: far outside its
    /// range, in a small corner of it, or not finite.
    pub unfamiliar_images: usize,
}

/// The time of one pass over memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepTime {
    /// The pass's line in the printed network.
    pub description: String,
    /// Whether the pass is a convolution or a linear layer.
    pub is_layer: bool,
    /// How long the pass took.
    pub time: Duration,
}

/// The caller's tensors, or one image of each.
struct Slices<'a, 'o, T> {
    inputs: &'a [&'a [T]],
    outputs: &'a mut [&'o mut [T]],
    /// The tensors are divided into `parts` equal parts, and the one with the number `part` is
    /// lent.
    parts: usize,
    part: usize,
}

impl<T: Number> Tensors for Slices<'_, '_, T> {
    fn lend(&mut self, output: Option<usize>, borrower: &mut Borrower<'_>) -> Result<()> {
        let Slices {
            inputs,
            parts,
            part,
            ..
        } = *self;
        let range = |len: usize| len / parts * part..len / parts * (part + 1);
        let output = output.map_or(&mut [][..], |index| &mut *self.outputs[index]);
        let written = range(output.len());
        borrower(
            &|index| cast_slice(&inputs[index][range(inputs[index].len())]),
            cast_slice_mut(&mut output[written]),
        )
    }
}

impl<T: Number> Plan<T> {
    pub(super) fn new(core: Arc<Core>, schedule: Arc<Schedule>) -> Self {
        Plan {
            core,
            schedule,
            element: PhantomData,
        }
    }

    /// The shape of each output, in the order of its layout.
    pub fn output_shapes(&self) -> &[Vec<usize>] {
        &self.schedule.output_shapes
    }

    /// The memory that the tensors between the operators take of a [`Workspace`].
    pub fn memory_bytes(&self) -> usize {
        self.schedule.memory_bytes
    }

    /// A list that is equal for two plans of a network if the same axes of all its tensors have
    /// size 1. Front ends need it where such axes change a result's strides.
    pub fn unit_axes(&self) -> &[u8] {
        &self.schedule.unit_axes
    }

    /// Runs the network into the caller's memory. Once the workspace has grown, that allocates
    /// nothing from inside a rayon pool, except where a layer's own run does, or an image is
    /// unfamiliar.
    ///
    /// # Errors
    /// The number of tensors or a length is wrong, the workspace cannot grow, or the run was
    /// cancelled.
    pub fn run_into(
        &self,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
        workspace: &mut Workspace,
    ) -> Result<Report> {
        if self.run_if_familiar(inputs, outputs, workspace)? {
            return Ok(Report::default());
        }
        // Each image is judged alone, so that its bits do not depend on the batch.
        let batch = self.schedule.input_shapes[0][0];
        let mut report = Report::default();
        for image in 0..batch {
            let tensors = &mut Slices {
                inputs,
                outputs,
                parts: batch,
                part: image,
            };
            let usual = self.other_schedule(Purpose::Usual, 1, workspace)?;
            if usual.run(tensors, workspace)? == Ending::Unfamiliar {
                self.other_schedule(Purpose::InFloats, 1, workspace)?
                    .run(tensors, workspace)?;
                report.unfamiliar_images += 1;
            }
        }
        Ok(report)
    }

    /// [`run_into`](Self::run_into) that never plans or packs. It gives `false`, with the outputs
    /// written in part, if an image is [unfamiliar](Report::unfamiliar_images).
    ///
    /// # Errors
    /// It fails where [`run_into`](Self::run_into) does.
    pub fn run_if_familiar(
        &self,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
        workspace: &mut Workspace,
    ) -> Result<bool> {
        Ok(self
            .schedule
            .run(&mut self.checked(inputs, outputs)?, workspace)?
            == Ending::Done)
    }

    /// Runs the network, and times each pass.
    ///
    /// # Errors
    /// It fails where [`run_into`](Self::run_into) does, or if an image is
    /// [unfamiliar](Report::unfamiliar_images).
    pub fn profile(
        &self,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
        workspace: &mut Workspace,
    ) -> Result<Vec<StepTime>> {
        let mut moments = Vec::with_capacity(self.schedule.entries.len() + 1);
        moments.push(Instant::now());
        let tensors = &mut self.checked(inputs, outputs)?;
        let ending = self
            .schedule
            .run_watched(tensors, workspace, &mut |_, _, _| {
                moments.push(Instant::now())
            })?;
        ensure!(ending == Ending::Done, "an image is unlike the calibration");
        let times = self
            .schedule
            .entries
            .iter()
            .zip(moments.windows(2))
            .map(|(entry, moments)| StepTime {
                description: self.core.describe(&entry.nodes),
                is_layer: entry.layer.is_some(),
                time: moments[1] - moments[0],
            });
        Ok(times.collect())
    }

    /// Runs the network in floats, and adds what its layers meet to `observations`.
    ///
    /// # Errors
    /// It fails where [`run_into`](Self::run_into) does, or if the network is in f64, or a layer
    /// meets a value that is not finite.
    pub fn observe(
        &self,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
        observations: &mut Observations,
        workspace: &mut Workspace,
    ) -> Result<()> {
        ensure!(
            T::FORMAT != Format::F64,
            "a network in f64 cannot be calibrated"
        );
        let tensors = &mut self.checked(inputs, outputs)?;
        let graph = &self.core.graph;
        let schedule = self.other_schedule(
            Purpose::Observed,
            self.schedule.input_shapes[0][0],
            workspace,
        )?;
        let mut outcome = Ok(());
        schedule.run_watched(tensors, workspace, &mut |entry, input, output| {
            if let Some(layer) = entry.layer.filter(|_| outcome.is_ok()) {
                let input = Seen {
                    view: &entry.input_view,
                    storage: input,
                };
                let output = Seen {
                    view: &entry.output_view,
                    storage: output,
                };
                let add =
                    |outline| observations.add(graph.layer_name(layer), outline, input, output);
                outcome = graph.layers[layer]
                    .outline()
                    .and_then(add)
                    .map_err(|error| graph.blame(entry.nodes[0], error));
            }
        })?;
        outcome
    }

    /// The network's schedule for this plan's size, but another purpose or batch.
    fn other_schedule(
        &self,
        purpose: Purpose,
        batch: usize,
        workspace: &Workspace,
    ) -> Result<Arc<Schedule>> {
        let shapes: Vec<Vec<usize>> = self
            .schedule
            .input_shapes
            .iter()
            .map(|shape| [&[batch], &shape[1..]].concat())
            .collect();
        let shapes: Vec<&[usize]> = shapes.iter().map(Vec::as_slice).collect();
        self.core
            .schedule(purpose, &shapes, workspace.cancel_flag())
    }

    fn checked<'a, 'o>(
        &self,
        inputs: &'a [&'a [T]],
        outputs: &'a mut [&'o mut [T]],
    ) -> Result<Slices<'a, 'o, T>> {
        check_lengths(
            "input",
            inputs.iter().map(|input| input.len()),
            &self.schedule.input_shapes,
        )?;
        check_lengths(
            "output",
            outputs.iter().map(|output| output.len()),
            &self.schedule.output_shapes,
        )?;
        Ok(Slices {
            inputs,
            outputs,
            parts: 1,
            part: 0,
        })
    }
}

fn check_lengths(
    what: &str,
    lengths: impl ExactSizeIterator<Item = usize>,
    shapes: &[Vec<usize>],
) -> Result<()> {
    ensure!(
        lengths.len() == shapes.len(),
        "the network has {} {what}s, but was given {}",
        shapes.len(),
        lengths.len()
    );
    for (index, (len, shape)) in lengths.zip(shapes).enumerate() {
        ensure!(
            len == shape.iter().product(),
            "{what} {index} has {len} elements, but its shape is {shape:?}"
        );
    }
    Ok(())
}

impl<T> fmt::Debug for Plan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Schedule {
            input_shapes,
            output_shapes,
            ..
        } = &*self.schedule;
        f.debug_struct("Plan")
            .field("inputs", input_shapes)
            .field("outputs", output_shapes)
            .finish_non_exhaustive()
    }
}

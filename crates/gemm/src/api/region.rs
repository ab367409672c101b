use std::ops::Range;

use conv_pack::{Element, Result, ensure};

use super::plan::Plan;
use super::ready::Cropped;
use super::run::Run;
use crate::exec::workspace::Workspace;

/// A box of an image's output, the box of the input that it needs, and a plan from the one to the
/// other.
///
/// The plan gives the bits that the whole run has there. So an image can be cut up among hosts, or
/// pass through memory in slabs. Each box has all the channels.
///
/// ```
/// use conv_gemm::Conv;
///
/// let signal: Vec<f32> = (0..1000).map(|at| (at as f32).sin()).collect();
/// let plan = Conv::new(&[0.25_f32, 0.5, 0.25], &[1, 1, 3])
///     .padding(1)
///     .plan(&[1000])?;
///
/// let region = plan.region(&[400..600])?;
/// let part = region.plan().run(&signal[region.input()[0].clone()])?;
/// assert_eq!(part, plan.run(&signal)?[400..600]);
/// # Ok::<(), conv_gemm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Region<X = f32, Y = X> {
    input: Vec<Range<usize>>,
    output: Vec<Range<usize>>,
    plan: Plan<X, Y>,
}

impl<X: Element, Y: Element> Region<X, Y> {
    /// The positions of the input that it needs along each spatial axis. An axis whose output is
    /// whole has its whole input.
    ///
    /// A range is never empty, and never longer than its axis. With
    /// [circular](crate::PaddingMode::Circular) padding it may pass the end of the axis, and then
    /// goes on at position 0.
    pub fn input(&self) -> &[Range<usize>] {
        &self.input
    }

    /// The positions of the output along each spatial axis, as they were asked for.
    pub fn output(&self) -> &[Range<usize>] {
        &self.output
    }

    /// The plan whose input is the box of the input, and whose output and residual are the box of
    /// the output. They are tensors of their own, without gaps and in the layer's layout.
    pub fn plan(&self) -> &Plan<X, Y> {
        &self.plan
    }
}

impl<X: Element, Y: Element> Plan<X, Y> {
    /// The region that has these positions of the output along each spatial axis. It shares the
    /// packed weights.
    ///
    /// # Errors
    /// There is not one range for each axis, or one is empty or leaves the output.
    pub fn region(&self, output: &[Range<usize>]) -> Result<Region<X, Y>> {
        let Cropped { ready, inputs } = self.ready.region(output)?;
        Ok(Region {
            input: inputs,
            output: output.to_vec(),
            plan: self.with_ready(ready),
        })
    }

    /// For each spatial axis of the output, the step whose multiples are the cheap places to cut.
    /// Any other cut is right too, but the regions on both sides of it then transform the same
    /// tiles.
    pub fn cut_steps(&self) -> Vec<usize> {
        self.ready.cut_steps()
    }

    /// Computes a [slab](crate::Slab) in place that has some positions along the first spatial
    /// axis, and all of the others. The tensors are those of one whole image. Only the slab's input
    /// is read, and only the slab is written.
    ///
    /// # Errors
    /// It fails as [`region`](Self::region) and [`run_with`](Self::run_with) do, or if the input is
    /// not one image.
    pub fn run_slab(
        &self,
        slab: Range<usize>,
        run: Run<'_, X, Y>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let channels = run
            .input_channels
            .map_or(self.ready.input.channels, |channels| channels.total);
        let len = run.input.len();
        let pixels = self.ready.input.pixels();
        ensure!(
            channels.checked_mul(pixels) == Some(len),
            "the input has {len} elements, but a slab needs one image: {channels} channels of {:?}",
            self.input_size()
        );
        self.with_ready(self.ready.region_in_place(slab)?)
            .run_with(run, workspace)
    }
}

//! Runs the parts of a layer on the caller's pool.

use std::fmt::Debug;
use std::ops::Range;

use conv_pack::{Result, Strides};

use super::division::{Disjoint, Task, spread_one};
use super::gaps::Gaps;
use super::input::Input;
use super::scratch::Scratch;
use super::split::Split;
use super::stages::{LEAST_SHARED_CYCLES, POOLED_BYTES, Sharing, Staged, Stages};
use super::tiling::{Side, Tiling};
use super::workspace::Workspace;
use crate::kernel::finish::Epilogue;
use crate::kernel::finish::{Area, OutputBytes, Residual};
use crate::layer::crop::{InputCrop, hull};
use crate::layer::problem::Problem;

/// An algorithm with its weights packed, ready for one problem.
pub trait Runner: Debug + Send + Sync {
    /// The problem as its tasks see it.
    fn problem(&self) -> &Problem;

    /// The outputs that it computes together.
    fn sides(&self) -> [Side; 3] {
        [Side::PLAIN; 3]
    }

    /// A runner for a [cropped](Problem::cropped) problem, which keeps these weights, tiles and
    /// order of sums.
    fn moved(&self, problem: &Problem) -> Box<dyn Runner>;

    /// The packed weights.
    fn weight_bytes(&self) -> usize;

    /// What each thread needs, whatever the batch.
    fn scratch_bytes(&self) -> usize;

    /// The tasks of a batch.
    fn split(&self, batch: usize, threads: usize) -> Split;

    /// Does some of those tasks, and writes each of their outputs once. It may leave a task that is
    /// cancelled.
    fn run(
        &self,
        input: &Input<'_>,
        scratch: &mut Scratch<'_>,
        tasks: &mut dyn Iterator<Item = Task<'_>>,
    );

    /// Its way to let threads share a block, if it has one.
    fn staged(&self) -> Option<&dyn Staged> {
        None
    }
}

/// The tensors of one run, each from the layer's first channel on.
pub struct Tensors<'a> {
    pub batch: usize,
    pub input: Input<'a>,
    pub output: (OutputBytes<'a>, Strides),
    pub residual: Residual<(&'a [u8], Strides)>,
}

impl<'a> Tensors<'a> {
    /// The whole output of the layer that has this problem.
    fn into_area(self, problem: &Problem, epilogue: &'a Epilogue) -> Area<'a> {
        let [depth, height, width] = problem.placement.map(|along| along.size);
        let channels = problem.groups * problem.phase_filters();
        Area::new(
            problem.cpu,
            epilogue,
            self.output,
            self.residual,
            [self.batch, depth, height, width],
            channels,
        )
    }
}

/// All that a layer runs.
#[derive(Debug)]
pub struct Schedule {
    runners: Vec<Box<dyn Runner>>,
    /// The problem of each runner, before it was lowered or flattened.
    parts: Vec<Problem>,
    problems: Disjoint,
    gaps: Option<Gaps>,
    scratch_bytes: usize,
    /// The planner's estimate for one image, which decides how many threads are worth waking.
    cycles: f64,
}

impl Schedule {
    /// It needs a runner or gaps.
    pub fn new(
        runners: Vec<Box<dyn Runner>>,
        parts: Vec<Problem>,
        gaps: Option<Gaps>,
        cycles: f64,
    ) -> Schedule {
        let problems = Disjoint::new(runners.iter().map(|runner| *runner.problem()).collect());
        let scratch_bytes = runners
            .iter()
            .map(|runner| runner.scratch_bytes())
            .max()
            .unwrap_or(0);
        Schedule {
            runners,
            parts,
            problems,
            gaps,
            scratch_bytes,
            cycles,
        }
    }

    fn tilings(&self) -> impl Iterator<Item = Tiling> {
        self.runners
            .iter()
            .zip(&self.parts)
            .map(|(runner, part)| Tiling::new(&part.axes, part.raised(runner.sides(), Side::PLAIN)))
    }

    /// The outputs from one edge of the tiles to the next.
    pub fn cut_steps(&self) -> [usize; 3] {
        std::array::from_fn(|axis| {
            let step = |(tiling, part): (Tiling, &Problem)| {
                let placement = part.placement[axis];
                tiling.along()[axis]
                    .cut_step()
                    .saturating_mul(placement.step)
                    .min(placement.size)
            };
            self.tilings().zip(&self.parts).map(step).max().unwrap_or(1)
        })
    }

    /// The schedule of a box of the outputs, and the box of the stored input that it reads.
    ///
    /// Each runner keeps the whole tiles that meet the box, and all their inputs. Every tile is
    /// thus what it is in the whole run, and so are its bits. The outputs that lie outside the box
    /// are dropped.
    pub fn cropped(
        &self,
        outputs: &[Range<usize>; 3],
        may_wrap: bool,
    ) -> (Schedule, [Range<usize>; 3]) {
        let whole = self
            .parts
            .first()
            .or(self.gaps.as_ref().map(|gaps| &gaps.whole))
            .expect("the layer has outputs");
        let kept = self.tilings().enumerate().filter_map(|(index, tiling)| {
            let own = |axis: usize| {
                self.parts[index]
                    .own_outputs(axis, &outputs[axis])
                    .map(|own| tiling.along()[axis].whole_tiles(own))
            };
            Some((index, tiling, [own(0)?, own(1)?, own(2)?]))
        });
        let kept: Vec<_> = kept.collect();
        let inputs = std::array::from_fn(|axis| {
            if outputs[axis].len() == whole.placement[axis].size {
                return InputCrop::whole(whole, axis);
            }
            let read = hull(
                kept.iter()
                    .map(|(_, tiling, own)| tiling.along()[axis].read_by(&own[axis])),
            );
            InputCrop::new(whole, axis, read.unwrap_or(0..0), may_wrap)
        });
        let moved = kept.iter().map(|&(index, _, ref own)| {
            let part = self.parts[index].cropped(outputs, own, &inputs);
            (self.runners[index].moved(&part.with_axes_absorbed()), part)
        });
        let (runners, parts) = moved.unzip();
        let gaps = self
            .gaps
            .as_ref()
            .and_then(|gaps| gaps.cropped(outputs, &inputs));
        let share: f64 = (0..3)
            .map(|axis| outputs[axis].len() as f64 / whole.placement[axis].size as f64)
            .product();
        (
            Schedule::new(runners, parts, gaps, share * self.cycles),
            inputs.map(|input| input.stored),
        )
    }

    pub fn cycles(&self) -> f64 {
        self.cycles
    }

    pub fn weight_bytes(&self) -> usize {
        self.runners
            .iter()
            .map(|runner| runner.weight_bytes())
            .sum()
    }

    /// The scratch of all threads of the current pool.
    pub fn workspace_bytes(&self) -> usize {
        let threads = rayon::current_num_threads();
        let may_share = threads > 1 && self.runners.iter().any(|runner| runner.staged().is_some());
        threads.saturating_mul(if may_share {
            self.pooled_bytes()
        } else {
            self.scratch_bytes
        })
    }

    /// The most memory for each thread, if they share blocks.
    fn pooled_bytes(&self) -> usize {
        self.scratch_bytes.max(POOLED_BYTES)
    }

    pub fn run(
        &self,
        epilogue: &Epilogue,
        tensors: Tensors<'_>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let any = self
            .runners
            .first()
            .map(|runner| runner.problem())
            .or(self.gaps.as_ref().map(|gaps| &gaps.whole));
        let Tensors { batch, input, .. } = tensors;
        let whole = tensors.into_area(any.expect("the layer has outputs"), epilogue);
        let run = LayerRun {
            batch,
            input,
            whole,
            threads: workspace.threads_for(batch as f64 * self.cycles),
        };
        let mut splits = std::mem::take(&mut workspace.splits);
        let outcome = self.run_parts(&run, &mut splits, workspace);
        workspace.splits = splits;
        outcome?;
        if let Some(gaps) = &self.gaps {
            let team = &mut workspace.team(run.threads, 0)?;
            spread_one(
                &gaps.whole,
                &run.whole,
                gaps.split(batch),
                team,
                &|_, _, tasks| tasks.for_each(|task| gaps.fill(&task)),
            );
        }
        workspace.cancel_flag().check()
    }

    /// The runners whose blocks are shared go first, one by one. The others then divide the threads
    /// among them.
    fn run_parts(
        &self,
        run: &LayerRun<'_>,
        splits: &mut Vec<Split>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        splits.clear();
        for (index, runner) in self.runners.iter().enumerate() {
            let split = runner.split(run.batch, run.threads.div_ceil(self.runners.len()));
            match self.sharing(&**runner, &split, run, workspace) {
                Some((staged, sharing)) => {
                    self.share(index, staged, &sharing, run, workspace)?;
                    splits.push(split.emptied());
                }
                None => splits.push(split),
            }
        }
        if splits.iter().all(|split| split.len() == 0) {
            return Ok(());
        }
        let mut team = workspace.team(run.threads, self.scratch_bytes)?;
        let weights_read = splits
            .iter()
            .zip(&self.runners)
            .map(|(split, it)| split.blocks() * it.weight_bytes());
        team.note_weights_read(|| weights_read.sum());
        let input = &run.input;
        self.problems
            .spread(&run.whole, splits, &mut team, &|index, memory, tasks| {
                self.runners[index].run(input, &mut Scratch::new(memory), tasks)
            });
        Ok(())
    }

    /// How the threads share a runner's blocks, if that is quicker than these tasks.
    fn sharing<'a>(
        &self,
        runner: &'a dyn Runner,
        tasks: &Split,
        run: &LayerRun<'_>,
        workspace: &Workspace,
    ) -> Option<(&'a dyn Staged, Sharing)> {
        let runners = self.runners.len();
        let cycles = run.batch as f64 * self.cycles / runners as f64;
        let may_gain = cycles > LEAST_SHARED_CYCLES || workspace.always_shares;
        let staged = runner.staged().filter(|_| run.threads > 1 && may_gain)?;
        let sharing = staged.sharing(
            run.batch,
            workspace.sharers(run.threads, self.pooled_bytes()),
        )?;
        // With tasks of their own, all runners go at once, each on its part of the threads.
        let threads = run.threads.div_ceil(runners);
        let mut overheads = staged.overheads();
        if runner.split(run.batch, 1).blocks() >= threads {
            // A full block is large enough to hide the reading of its weights.
            overheads.weight_rows = 0.0;
        }
        let is_quicker = sharing.work(overheads, cycles)
            < tasks.longest_work(threads, overheads) / runners as f64;
        (is_quicker || workspace.always_shares).then_some((staged, sharing))
    }

    fn share(
        &self,
        index: usize,
        staged: &dyn Staged,
        sharing: &Sharing,
        run: &LayerRun<'_>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (mut team, memory) =
            workspace.team_with_block(run.threads, sharing.own_bytes, sharing.block_bytes)?;
        for block in self
            .problems
            .tasks(index, &run.whole, &sharing.blocks, team.cancel)
        {
            let mut stages = Stages {
                team: &mut team,
                block,
                threads: sharing.threads,
            };
            staged.run_shared(&run.input, sharing, memory, &mut stages);
        }
        Ok(())
    }
}

/// What all parts of one run have in common.
struct LayerRun<'a> {
    batch: usize,
    input: Input<'a>,
    whole: Area<'a>,
    threads: usize,
}

/// Runs a layer of one part, without the allocations of a [`Schedule`].
pub fn run_one(
    runner: &dyn Runner,
    cycles: f64,
    epilogue: &Epilogue,
    tensors: Tensors<'_>,
    workspace: &mut Workspace,
) -> Result<()> {
    let threads = workspace.threads_for(cycles);
    let input = tensors.input;
    let split = runner.split(tensors.batch, threads);
    let whole = tensors.into_area(runner.problem(), epilogue);
    let mut team = workspace.team(threads, runner.scratch_bytes())?;
    team.note_weights_read(|| split.blocks() * runner.weight_bytes());
    spread_one(
        runner.problem(),
        &whole,
        split,
        &mut team,
        &|_, memory, tasks| runner.run(&input, &mut Scratch::new(memory), tasks),
    );
    team.cancel.check()
}

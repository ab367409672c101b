//! What the packers of several algorithms have in common.

use std::sync::{Mutex, OnceLock};

use bytemuck::Pod;
use conv_pack::{PanelShape, Panels, Result, zeros};

use super::balance::Balance;
use crate::kernel::product::{Kernels, PackedWeights};
use crate::kernel::scaled::{MAX_CHANNELS, Packets, Rounding};
use crate::kernel::word::Word;
use crate::layer::cancel::Cancel;
use crate::layer::check::Part;

/// Fewer packed weights than this are not worth starting a thread.
pub const WEIGHTS_PER_THREAD: usize = 1 << 17;
/// Packing needs little stack, and a cap on memory counts all of it.
const STACK_BYTES: usize = 256 << 10;

/// Whether integer weights fit i8 without their zero point.
pub fn fit_bytes(weights: &[f64]) -> bool {
    weights
        .iter()
        .fold(true, |all, weight| all & (-128.0..=127.0).contains(weight))
}

/// The panels at one place in all the matrices of a group, which are to be filled. They start as
/// zeros.
pub struct PanelJob<'a, T> {
    pub group: usize,
    /// The filter in a panel's first column, and the columns that a panel stores.
    pub first: usize,
    pub width: usize,
    pub panels: Vec<&'a mut [T]>,
}

/// Packs so many `matrices` for each group, with a column for each filter and `depth` rows.
pub fn pack_panels<T: Pod + Send>(
    Part { problem, filters }: &Part<'_>,
    shape: PanelShape,
    matrices: usize,
    depth: usize,
    fill: impl Fn(PanelJob<'_, T>) + Sync,
) -> Result<Panels<T>> {
    let mut all = Panels::<T>::zeros(problem.groups * matrices, depth, problem.filters, shape)?;
    let matrix_len = all.offset(1, 0);
    let job_count = problem.groups * problem.filters.div_ceil(shape.width());
    let most_threads = job_count.min(all.as_slice().len() / WEIGHTS_PER_THREAD);
    let jobs = all
        .as_mut_slice()
        .chunks_mut(matrices * matrix_len)
        .enumerate()
        .flat_map(|(group, own)| {
            let mut own: Vec<_> = own
                .chunks_mut(matrix_len)
                .map(|all| all.chunks_mut(depth * shape.width()))
                .collect();
            (0..problem.filters)
                .step_by(shape.width())
                .map(move |first| {
                    let panels: Vec<_> = own.iter_mut().filter_map(Iterator::next).collect();
                    PanelJob {
                        group,
                        first,
                        width: panels[0].len() / depth,
                        panels,
                    }
                })
        });
    share_out(jobs, most_threads, filters.cancel, fill);
    Ok(all)
}

/// Matrices of scaled words.
pub struct ScaledMatrices<'a> {
    pub balance: &'a Balance,
    pub packets: Packets,
    pub rounding: Rounding,
    /// The matrices of a group.
    pub count: usize,
    /// Which of a pixel's packets lies at each place of the depth.
    pub order: Vec<usize>,
}

impl ScaledMatrices<'_> {
    /// `fill` writes the weights as floats, a row for each channel of the packets in their order.
    pub fn pack(
        &self,
        part: &Part<'_>,
        fill: impl Fn(PanelJob<'_, f32>) + Sync,
    ) -> Result<PackedWeights> {
        let problem = &part.problem;
        let channels = |&packet: &usize| self.packets.channels_of(packet..packet + 1);
        let float_rows: usize = self.order.iter().map(|packet| channels(packet).len()).sum();
        let failure = OnceLock::new();
        let shape = Kernels::of(problem.cpu, Word::Scaled).shape(problem.filters);
        let depth = self.order.len() * self.packets.words();
        let panels = pack_panels(
            part,
            shape,
            self.count,
            depth,
            |PanelJob {
                 group,
                 first,
                 width,
                 panels,
             }| {
                let mut floats = match zeros::<f32>(self.count * float_rows * width) {
                    Ok(floats) => floats,
                    Err(error) => return drop(failure.set(error)),
                };
                fill(PanelJob {
                    group,
                    first,
                    width,
                    panels: floats.chunks_mut(float_rows * width).collect(),
                });
                let mut rows = &floats[..];
                let mut values = [0.0; MAX_CHANNELS];
                for panel in panels {
                    for (packet, words) in self
                        .order
                        .iter()
                        .zip(panel.chunks_mut(self.packets.words() * width))
                    {
                        let channels = channels(packet);
                        let values = &mut values[..channels.len()];
                        for column in 0..width.min(problem.filters - first) {
                            self.balance.divide(
                                group * problem.channels + channels.start,
                                &rows[column..],
                                width,
                                values,
                            );
                            let scale = self.rounding.round(values);
                            Rounding::write(
                                values,
                                scale,
                                self.packets.pairs(),
                                &mut words[column..],
                                width,
                            );
                        }
                        rows = &rows[channels.len() * width..];
                    }
                }
            },
        )?;
        failure.into_inner().map_or(
            Ok(PackedWeights::scaled(problem.cpu, self.packets, panels)),
            Err,
        )
    }
}

/// Does the jobs on threads that it starts itself. A rayon pool would run the caller's other tasks
/// meanwhile, and one of them may wait for a lock that the caller holds around planning.
pub fn share_out<T>(
    jobs: impl Iterator<Item = T> + Send,
    most_threads: usize,
    cancel: &Cancel,
    work: impl Fn(T) + Sync,
) {
    let jobs = Mutex::new(jobs);
    on_threads(most_threads, &|| {
        std::iter::from_fn(|| jobs.lock().ok()?.next())
            .take_while(|_| !cancel.is_cancelled())
            .for_each(&work)
    })
}

fn on_threads(most: usize, drain: &(dyn Fn() + Sync)) {
    if most <= 1 {
        return drain();
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let allowed =
        rayon::current_thread_index().map_or(cores, |_| cores.min(rayon::current_num_threads()));
    let thread = || std::thread::Builder::new().stack_size(STACK_BYTES);
    std::thread::scope(|scope| {
        // A thread that cannot be started leaves its jobs to the others.
        (1..allowed.min(most)).for_each(|_| drop(thread().spawn_scoped(scope, drain)));
        drain()
    })
}

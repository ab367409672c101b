//! A command under MPI. Rank 0 runs it as a single process would, and the other ranks carry out its
//! orders.

use std::any::TypeId;
use std::cell::Cell;
use std::ffi::OsString;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result};
use conv_gemm::{Conv, Element, Plan, bf16, f16};
use mpi::traits::Communicator;
use serde::{Deserialize, Serialize};

use super::engine::{Engine, Factor, Job, Operands, Packing, Timing};
use super::launcher::Launcher;
use super::run::{SharedFiles, Stored};
use super::{Command, conclude, memory, same_arguments};
use crate::{Cluster, Error, ShardedMatrix, ShardedPlan, SharedBuffer, cores};

#[derive(Serialize, Deserialize)]
enum Order {
    /// Take part in making a job, with the element types at this index of `JOB_KINDS`.
    Prepare { types: usize, packing: Packing },
    /// Take part in making a buffer, and keep it.
    Allocate,
    /// Take part in a run of the job with this index.
    Run {
        job: usize,
        region: Option<Vec<Range<usize>>>,
    },
    /// Do a share of these files.
    RunOnFiles { job: usize, files: SharedFiles },
    /// Drop the jobs and the buffers.
    Reset,
    /// Exit with this status.
    Stop(u8),
}

/// Another rank's part in the runs of a job.
trait Part {
    fn follow(&self, region: Option<&[Range<usize>]>) -> Result<(), Error>;

    fn follow_on_files(&self, _: &Cluster, _: &SharedFiles) -> Result<()> {
        anyhow::bail!("only a convolution runs on files")
    }
}

impl<X: Stored, Y: Stored> Part for ShardedPlan<'_, X, Y> {
    fn follow(&self, region: Option<&[Range<usize>]>) -> Result<(), Error> {
        convolve(
            self,
            Operands {
                region,
                input: &[],
                output: &mut [],
                accumulates: false,
            },
        )
    }

    fn follow_on_files(&self, cluster: &Cluster, files: &SharedFiles) -> Result<()> {
        files.convolve(cluster, self.local())
    }
}

impl<X: Element, Y: Element> Part for ShardedMatrix<'_, X, Y> {
    fn follow(&self, _: Option<&[Range<usize>]>) -> Result<(), Error> {
        self.multiply_add(&[], &mut [])
    }
}

fn convolve<X: Element, Y: Element>(
    plan: &ShardedPlan<X, Y>,
    operands: Operands<X, Y>,
) -> Result<(), Error> {
    let Operands {
        region,
        input,
        output,
        accumulates,
    } = operands;
    let region = region.map(|outputs| plan.region(outputs)).transpose()?;
    let plan = region.as_ref().unwrap_or(plan);
    if accumulates {
        plan.accumulate(input, output)
    } else {
        plan.run_into(input, output)
    }
}

type Prepare = fn(&Cluster, Packing) -> Result<Box<dyn Part + '_>, Error>;

/// How another rank takes part in making a job with certain element types.
struct JobKind {
    types: fn() -> TypeId,
    prepare: Prepare,
}

/// Every kind of job: layers by their input and output types, and products by the type of B.
const JOB_KINDS: [JobKind; 15] = [
    layer::<f32, f32>(),
    layer::<f64, f64>(),
    layer::<f16, f16>(),
    layer::<bf16, bf16>(),
    layer::<u8, i32>(),
    layer::<u8, f32>(),
    layer::<u8, u8>(),
    layer::<i8, i32>(),
    layer::<i8, f32>(),
    layer::<i8, i8>(),
    product::<f32>(),
    product::<f64>(),
    product::<f16>(),
    product::<bf16>(),
    product::<i8>(),
];

const fn layer<X: Stored, Y: Stored>() -> JobKind {
    JobKind {
        types: TypeId::of::<(X, Y)>,
        prepare: |cluster, _| Ok(Box::new(cluster.plan::<X, Y>(None, &[])?)),
    }
}

const fn product<W: Factor>() -> JobKind {
    JobKind {
        types: TypeId::of::<W>,
        prepare: |cluster, packing| Ok(Box::new(pack::<W>(cluster, None, [0; 2], packing)?)),
    }
}

fn pack<'c, W: Factor>(
    cluster: &'c Cluster,
    b: Option<&[W]>,
    shape: [usize; 2],
    packing: Packing,
) -> Result<ShardedMatrix<'c, W::Input, W::Output>, Error> {
    cluster.matrix(b, shape, |b, isa| W::pack(b, packing, isa))
}

/// Runs this rank's side of the command, and gives its exit status.
pub fn start<C: Command>(
    command: Result<C, clap::Error>,
    arguments: &[OsString],
    launcher: &Launcher,
) -> u8 {
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
        .expect("MPI is initialised only here");
    let world = universe.world();
    let size = world.size() as usize;
    if size < launcher.ranks || (launcher.counted && size > launcher.ranks) {
        return launcher.refuse(&format!(
            "MPI sees {size}; use the launcher of the MPI that this was built with"
        ));
    }
    // Unwinding would finalise MPI, which waits for the other ranks. A rank that dies makes the
    // launcher end them.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::abort();
    }));

    let mut builder = Cluster::builder();
    if let Ok(command) = &command {
        builder = builder.isa(command.shared().isa);
        if let Some(threads) = command.shared().threads {
            // The threads of a cluster have the stacks of Rust's default, which are twice as large.
            let fitting = if C::SPARES_THREADS {
                memory::threads_that_fit().div_ceil(2)
            } else {
                usize::MAX
            };
            builder = builder.threads(fitting.min(threads.into()));
        }
    }
    let cluster = match builder.build(&world) {
        Ok(cluster) => cluster,
        Err(error) if world.rank() == 0 => return conclude(Err(error.into())),
        Err(_) => return 2,
    };
    memory::obey_control_groups();
    let idle_cpus = cluster.greatest(cores::idle_cpus(&cores::users(&world)) as u64);
    let agreed = same_arguments::check(&cluster, C::command(), arguments);
    if !cluster.is_root() {
        return serve(&cluster).unwrap_or(2);
    }

    let ranks = Rc::new(Ranks {
        cluster,
        jobs: Cell::new(0),
    });
    let status = conclude(command.map_err(Into::into).and_then(|command| {
        agreed?;
        command.shared().hint_at_binding(idle_cpus as usize);
        command.execute(&Engine::Sharded(ranks.clone()))
    }));
    ranks.order(Order::Stop(status)).map_or(2, |()| status)
}

fn next_order(cluster: &Cluster, order: Option<Order>) -> Result<Order, Error> {
    cluster.publish(order)
}

/// Errors of the jobs are left to the root, which gets them too and decides what follows.
fn serve(cluster: &Cluster) -> Result<u8, Error> {
    let mut parts = Vec::new();
    let mut buffers = Vec::new();
    loop {
        match next_order(cluster, None)? {
            Order::Prepare { types, packing } => {
                parts.extend((JOB_KINDS[types].prepare)(cluster, packing))
            }
            Order::Allocate => buffers.extend(cluster.buffer::<u8>(0)),
            Order::Run { job, region } => drop(between_barriers(cluster, || {
                parts[job].follow(region.as_deref())
            })),
            Order::RunOnFiles { job, files } => drop(parts[job].follow_on_files(cluster, &files)),
            Order::Reset => {
                parts.clear();
                buffers.clear();
                cluster.free_scratch();
            }
            Order::Stop(status) => return Ok(status),
        }
    }
}

fn between_barriers(
    cluster: &Cluster,
    run: impl FnOnce() -> Result<(), Error>,
) -> Result<Timing, Error> {
    cluster.barrier();
    let start = Instant::now();
    run()?;
    cluster.barrier();
    let total = start.elapsed();
    let waiting = total.saturating_sub(cluster.compute_time());
    Ok(Timing {
        total: total.as_secs_f64(),
        waiting: waiting.as_secs_f64(),
        simulated: None,
    })
}

/// The root's hold on the ranks.
pub struct Ranks {
    pub cluster: Cluster,
    jobs: Cell<usize>,
}

impl Ranks {
    fn order(&self, order: Order) -> Result<(), Error> {
        next_order(&self.cluster, Some(order)).map(drop)
    }

    /// Makes a job with the others, and gives its index among theirs.
    fn prepare<Types: 'static, T>(
        &self,
        packing: Packing,
        make: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(T, usize)> {
        let types = JOB_KINDS
            .iter()
            .position(|kind| (kind.types)() == TypeId::of::<Types>());
        let types = types
            .with_context(|| format!("no rank knows jobs of {}", std::any::type_name::<Types>()))?;
        self.order(Order::Prepare { types, packing })?;
        Ok((make()?, self.jobs.replace(self.jobs.get() + 1)))
    }

    fn run(
        &self,
        job: usize,
        region: Option<&[Range<usize>]>,
        run: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Timing> {
        self.order(Order::Run {
            job,
            region: region.map(<[_]>::to_vec),
        })?;
        Ok(between_barriers(&self.cluster, run)?)
    }

    pub fn buffer<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        self.order(Order::Allocate)?;
        Ok(self.cluster.buffer(len)?)
    }

    pub fn reset(&self) -> Result<()> {
        self.jobs.set(0);
        self.cluster.free_scratch();
        Ok(self.order(Order::Reset)?)
    }

    pub fn plan<X: Stored, Y: Stored>(
        &self,
        conv: &Conv<X, Y>,
        size: &[usize],
    ) -> Result<(Plan<X, Y>, Job<'_, X, Y>)> {
        let (plan, job) =
            self.prepare::<(X, Y), _>(Packing::default(), || self.cluster.plan(Some(conv), size))?;
        let local = plan.local().clone();
        let run = move |operands: Operands<X, Y>| {
            self.run(job, operands.region, || convolve(&plan, operands))
        };
        let (plan, planned) = Job::of_plan(local.clone(), run);
        let on_files = move |files: &SharedFiles| {
            self.order(Order::RunOnFiles {
                job,
                files: files.clone(),
            })?;
            files.convolve(&self.cluster, &local)
        };
        Ok((
            plan,
            Job {
                run_on_shared_files: Some(Box::new(on_files)),
                ..planned
            },
        ))
    }

    pub fn pack<W: Factor>(
        &self,
        b: &[W],
        shape: [usize; 2],
        packing: Packing,
    ) -> Result<Job<'_, W::Input, W::Output>> {
        let (matrix, job) =
            self.prepare::<W, _>(packing, || pack(&self.cluster, Some(b), shape, packing))?;
        Ok(Job::of_product(&matrix.local().clone(), move |a, c| {
            self.run(job, None, || matrix.multiply_add(a, c))
        }))
    }
}

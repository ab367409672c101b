//! Where a command's work runs: in this process, or sharded over the ranks.

use std::cell::RefCell;
use std::ops::{DerefMut, Range};
use std::time::Instant;

use anyhow::Result;
use conv_gemm::{
    Conv, Element, Isa, Matrix, MatrixMut, PackedMatrix, Plan, Precision, Run, Simulated,
    Workspace, bf16, f16,
};

#[cfg(feature = "mpi")]
use super::ranks::Ranks;
#[cfg(feature = "mpi")]
use super::run::SharedFiles;
use super::run::{Budget, Stored};
use crate::aligned::Aligned;

/// What one run took, in seconds.
#[derive(Clone, Copy)]
pub struct Timing {
    pub total: f64,
    /// The part of the total in which the busiest rank did not compute.
    pub waiting: f64,
    /// What a simulation found out. `total` is then the simulated time.
    pub simulated: Option<Simulated>,
}

/// The operands of one run.
pub struct Operands<'a, X, Y> {
    /// The box of a convolution's outputs, if they are not whole images. The tensors are those of
    /// its region.
    pub region: Option<&'a [Range<usize>]>,
    pub input: &'a [X],
    pub output: &'a mut [Y],
    /// Whether the output holds a convolution's residual. A product always adds to it.
    pub accumulates: bool,
}

impl<'a> Operands<'a, u8, u8> {
    /// Takes the bytes of the tensors as the elements that they hold.
    pub fn cast<X: Element, Y: Element>(self) -> Operands<'a, X, Y> {
        let Operands {
            region,
            input,
            output,
            accumulates,
        } = self;
        Operands {
            region,
            input: bytemuck::cast_slice(input),
            output: bytemuck::cast_slice_mut(output),
            accumulates,
        }
    }
}

impl<X: Element, Y: Element> Operands<'_, X, Y> {
    /// Convolves the operands in this process.
    pub fn run_on(self, plan: &Plan<X, Y>, workspace: &mut Workspace) -> conv_gemm::Result<()> {
        let region = self
            .region
            .map(|outputs| plan.region(outputs))
            .transpose()?;
        let run = Run::new(self.input, self.output);
        let run = if self.accumulates {
            run.accumulate()
        } else {
            run
        };
        region
            .as_ref()
            .map_or(plan, |region| region.plan())
            .run_with(run, workspace)
    }
}

type Call<'e, X, Y> = Box<dyn Fn(Operands<X, Y>) -> Result<Timing> + 'e>;
#[cfg(feature = "mpi")]
type SharedCall<'e> = Box<dyn Fn(&SharedFiles) -> Result<()> + 'e>;

/// Memory on which the ranks of the root's host compute in place.
pub type Tensor<T> = Box<dyn DerefMut<Target = [T]>>;

/// A planned convolution or product.
pub struct Job<'e, X, Y> {
    pub algorithm: String,
    pub isa: Isa,
    pub weight_bytes: usize,
    pub run: Call<'e, X, Y>,
    /// For a convolution on several ranks: has each of them work through its own part of the files.
    #[cfg(feature = "mpi")]
    pub run_on_shared_files: Option<SharedCall<'e>>,
}

/// How a matrix B is packed.
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub struct Packing {
    /// For integers: the zero points of A and of B.
    pub zero_points: [i32; 2],
    /// For floats of up to 32 bits.
    pub precision: Precision,
}

/// An element type of B, and how such a matrix is packed.
pub trait Factor: Element {
    type Input: Element;
    type Output: Element;

    fn pack(
        b: Matrix<Self>,
        packing: Packing,
        isa: Isa,
    ) -> conv_gemm::Result<PackedMatrix<Self::Input, Self::Output>>;
}

macro_rules! float_factors {
    ($($float:ty),*) => {$(
        impl Factor for $float {
            type Input = Self;
            type Output = Self;

            fn pack(b: Matrix<Self>, packing: Packing, isa: Isa) -> conv_gemm::Result<PackedMatrix<Self>> {
                PackedMatrix::with_precision_and_isa(b, packing.precision, isa)
            }
        }
    )*};
}
float_factors!(f32, f16, bf16);

impl Factor for f64 {
    type Input = Self;
    type Output = Self;

    fn pack(b: Matrix<Self>, _: Packing, isa: Isa) -> conv_gemm::Result<PackedMatrix<Self>> {
        PackedMatrix::from_f64(b, isa)
    }
}

impl Factor for i8 {
    type Input = u8;
    type Output = i32;

    fn pack(
        b: Matrix<Self>,
        packing: Packing,
        isa: Isa,
    ) -> conv_gemm::Result<PackedMatrix<u8, i32>> {
        let [of_a, of_b] = packing.zero_points;
        PackedMatrix::with_zero_points_and_isa(b, of_a, &[of_b], isa)
    }
}

pub enum Engine {
    Alone(Box<RefCell<Workspace>>),
    #[cfg(feature = "mpi")]
    Sharded(std::rc::Rc<Ranks>),
}

impl Engine {
    pub fn ranks(&self) -> usize {
        self.threads().len()
    }

    /// The threads of each rank.
    pub fn threads(&self) -> Vec<usize> {
        match self {
            Self::Alone(_) => vec![rayon::current_num_threads()],
            #[cfg(feature = "mpi")]
            Self::Sharded(ranks) => ranks.cluster.threads().to_vec(),
        }
    }

    /// The scratch that the jobs since the last `reset` have needed on this rank.
    pub fn workspace_bytes(&self) -> usize {
        match self {
            Self::Alone(workspace) => workspace.borrow().bytes(),
            #[cfg(feature = "mpi")]
            Self::Sharded(ranks) => ranks.cluster.workspace_bytes(),
        }
    }

    /// Fits the runs of a plan into the memory that this process has left, and tells how.
    pub fn budget<X: Element, Y: Element>(&self, plan: &Plan<X, Y>) -> Budget {
        match self {
            Self::Alone(workspace) => {
                let budget = Budget::new(plan, 1);
                workspace.replace(budget.workspace());
                budget
            }
            #[cfg(feature = "mpi")]
            Self::Sharded(ranks) => {
                let host_ranks = ranks.cluster.host_ranks();
                let (budget, workspace) = ranks.cluster.install(|| {
                    let budget = Budget::new(plan, host_ranks);
                    (budget, budget.workspace())
                });
                ranks.cluster.set_workspace(workspace);
                budget
            }
        }
    }

    /// Has the jobs until the next `reset` simulate so many cores.
    pub fn simulate(&self, cores: usize) -> Result<()> {
        match self {
            Self::Alone(workspace) => drop(workspace.replace(Workspace::simulating(cores))),
            #[cfg(feature = "mpi")]
            Self::Sharded(_) => {
                anyhow::bail!("--simulate is for a single process; start it without a launcher")
            }
        }
        Ok(())
    }

    /// Frees what earlier jobs held. They must not run again.
    pub fn reset(&self) -> Result<()> {
        match self {
            Self::Alone(workspace) => drop(workspace.take()),
            #[cfg(feature = "mpi")]
            Self::Sharded(ranks) => ranks.reset()?,
        }
        Ok(())
    }

    /// A tensor of zeros, which must be dropped before the next `reset`.
    pub fn tensor<T: Element>(&self, len: usize) -> Result<Tensor<T>> {
        match self {
            Self::Alone(_) => Ok(Box::new(Aligned::filled(len, T::zeroed())?)),
            #[cfg(feature = "mpi")]
            Self::Sharded(ranks) => Ok(Box::new(ranks.buffer(len)?)),
        }
    }

    /// The plan is for asking shapes; the job runs it.
    pub fn plan<X: Stored, Y: Stored>(
        &self,
        conv: &Conv<X, Y>,
        size: &[usize],
    ) -> Result<(Plan<X, Y>, Job<'_, X, Y>)> {
        match self {
            Self::Alone(workspace) => {
                let plan = conv.plan(size)?;
                Ok(Job::of_plan(plan.clone(), move |operands| {
                    timed(workspace, |workspace| operands.run_on(&plan, workspace))
                }))
            }
            #[cfg(feature = "mpi")]
            Self::Sharded(ranks) => ranks.plan(conv, size),
        }
    }

    /// Packs the row-major matrix `b` for products.
    pub fn pack<W: Factor>(
        &self,
        b: &[W],
        [depth, columns]: [usize; 2],
        packing: Packing,
        isa: Isa,
    ) -> Result<Job<'_, W::Input, W::Output>> {
        match self {
            Self::Alone(workspace) => {
                let packed = W::pack(Matrix::new(b, depth, columns)?, packing, isa)?;
                Ok(Job::of_product(&packed.clone(), move |a, c| {
                    let rows = c.len() / columns;
                    let a = Matrix::new(a, rows, depth)?;
                    let c = MatrixMut::new(c, rows, columns)?;
                    timed(workspace, |workspace| packed.multiply_add(a, c, workspace))
                }))
            }
            // The ranks have settled on an instruction set no higher than `isa`.
            #[cfg(feature = "mpi")]
            Self::Sharded(ranks) => ranks.pack(b, [depth, columns], packing),
        }
    }
}

fn timed(
    workspace: &RefCell<Workspace>,
    call: impl FnOnce(&mut Workspace) -> conv_gemm::Result<()>,
) -> Result<Timing> {
    let workspace = &mut workspace.borrow_mut();
    let start = Instant::now();
    call(workspace)?;
    let seconds = start.elapsed().as_secs_f64();
    let simulated = workspace.take_simulated();
    Ok(Timing {
        total: seconds - simulated.map_or(0.0, |run| run.saved_seconds),
        waiting: 0.0,
        simulated,
    })
}

impl<'e, X: Element, Y: Element> Job<'e, X, Y> {
    pub fn of_plan(
        plan: Plan<X, Y>,
        run: impl Fn(Operands<X, Y>) -> Result<Timing> + 'e,
    ) -> (Plan<X, Y>, Self) {
        let algorithm = plan.name().to_owned();
        let run = Box::new(run);
        let job = Self {
            algorithm,
            isa: plan.isa(),
            weight_bytes: plan.weight_bytes(),
            run,
            #[cfg(feature = "mpi")]
            run_on_shared_files: None,
        };
        (plan, job)
    }

    pub fn of_product(
        b: &PackedMatrix<X, Y>,
        run: impl Fn(&[X], &mut [Y]) -> Result<Timing> + 'e,
    ) -> Self {
        let run: Call<X, Y> = Box::new(move |operands| run(operands.input, operands.output));
        Self {
            algorithm: if b.precision() == Precision::Fast {
                "gemm fast"
            } else {
                "gemm"
            }
            .to_owned(),
            isa: b.isa(),
            weight_bytes: b.weight_bytes(),
            run,
            #[cfg(feature = "mpi")]
            run_on_shared_files: None,
        }
    }
}

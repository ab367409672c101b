//! Where a command's work runs.

use std::cell::RefCell;
use std::time::Instant;

use anyhow::Result;
use conv_gemm::{Conv, Element, Isa, Matrix, MatrixMut, PackedMatrix, Plan, Run, Workspace};

/// What one run took, in seconds.
#[derive(Clone, Copy)]
pub struct Timing {
    pub total: f64,
    /// The part of it that the busiest rank did not compute.
    pub waiting: f64,
}

type Call<'e, X, Y> = Box<dyn Fn(&[X], Option<&[Y]>, &mut [Y]) -> Result<Timing> + 'e>;

/// A planned convolution or product.
pub struct Job<'e, X, Y> {
    pub algorithm: String,
    pub isa: Isa,
    pub weight_bytes: usize,
    /// Takes the input, a convolution's residual and the output, to which a product adds.
    pub run: Call<'e, X, Y>,
}

/// An element type of B, and how such a matrix is packed.
pub trait Factor: Element {
    type Input: Element;
    type Output: Element;
    fn pack(b: Matrix<Self>, zero_points: [i32; 2], isa: Isa) -> Packed<Self>;
}

type Packed<W> = Result<PackedMatrix<<W as Factor>::Input, <W as Factor>::Output>, conv_gemm::Error>;

macro_rules! float_factors {
    ($($float:ty),*) => {$(
        impl Factor for $float {
            type Input = Self;
            type Output = Self;
            fn pack(b: Matrix<Self>, _: [i32; 2], isa: Isa) -> Packed<Self> {
                PackedMatrix::with_isa(b, isa)
            }
        }
    )*};
}
float_factors!(f32, conv_gemm::f16, conv_gemm::bf16);

impl Factor for i8 {
    type Input = u8;
    type Output = i32;
    fn pack(b: Matrix<Self>, [of_a, of_b]: [i32; 2], isa: Isa) -> Packed<Self> {
        PackedMatrix::with_zero_points(b, of_a, &[of_b], isa)
    }
}

#[derive(Default)]
pub struct Engine {
    workspace: RefCell<Workspace>,
}

impl Engine {
    pub fn ranks(&self) -> usize {
        1
    }

    /// The threads of each rank.
    pub fn threads(&self) -> Vec<usize> {
        vec![rayon::current_num_threads()]
    }

    /// The scratch that the jobs since the last `reset` have needed on this rank.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.borrow().bytes()
    }

    /// Frees what earlier jobs held. They must not run again.
    pub fn reset(&self) {
        self.workspace.take();
    }

    /// The plan is for asking shapes; the job runs it.
    pub fn plan<X: Element, Y: Element>(
        &self,
        conv: &Conv<X, Y>,
        size: &[usize],
    ) -> Result<(Plan<X, Y>, Job<'_, X, Y>)> {
        let plan = conv.plan(size)?;
        Ok(Job::of_plan(
            plan.clone(),
            Box::new(move |input, residual, output| {
                let mut run = Run::new(input, output);
                if let Some(residual) = residual {
                    run = run.residual(residual);
                }
                self.timed(|workspace| plan.run_with(run, workspace))
            }),
        ))
    }

    /// `b` is row-major, and the zero points are those of A and B.
    pub fn pack<W: Factor>(
        &self,
        b: &[W],
        [depth, columns]: [usize; 2],
        zero_points: [i32; 2],
        isa: Isa,
    ) -> Result<Job<'_, W::Input, W::Output>> {
        let packed = W::pack(Matrix::new(b, depth, columns)?, zero_points, isa)?;
        Ok(Job::of_product(
            packed.isa(),
            packed.weight_bytes(),
            Box::new(move |a, _, c| {
                let rows = c.len() / columns;
                let (a, c) = (Matrix::new(a, rows, depth)?, MatrixMut::new(c, rows, columns)?);
                self.timed(|workspace| packed.multiply_add(a, c, workspace))
            }),
        ))
    }

    fn timed(&self, call: impl FnOnce(&mut Workspace) -> Result<(), conv_gemm::Error>) -> Result<Timing> {
        let workspace = &mut self.workspace.borrow_mut();
        let start = Instant::now();
        call(workspace)?;
        Ok(Timing { total: start.elapsed().as_secs_f64(), waiting: 0.0 })
    }
}

impl<'e, X: Element, Y: Element> Job<'e, X, Y> {
    pub fn of_plan(plan: Plan<X, Y>, run: Call<'e, X, Y>) -> (Plan<X, Y>, Self) {
        let job = Self { algorithm: plan.name().to_owned(), isa: plan.isa(), weight_bytes: plan.weight_bytes(), run };
        (plan, job)
    }

    pub fn of_product(isa: Isa, weight_bytes: usize, run: Call<'e, X, Y>) -> Self {
        Self { algorithm: "gemm".to_owned(), isa, weight_bytes, run }
    }
}

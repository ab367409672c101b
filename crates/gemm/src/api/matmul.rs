//! The matrix product, which is a point-wise convolution: rows of A are pixels, and columns of B
//! are filters.

use std::marker::PhantomData;
use std::sync::Arc;

use conv_pack::{Axis, Bytes, Element, Isa, Layout, Matrix, MatrixMut, Result, Strides, ensure};

use crate::algo::gemm::Gemm;
use crate::exec::input::Input;
use crate::exec::schedule::{Runner, Tensors, run_one};
use crate::exec::workspace::Workspace;
use crate::kernel::finish::{Epilogue, OutputBytes, Residual};
use crate::layer::cancel::NEVER;
use crate::layer::description::Layer;
use crate::layer::element::{Byte, Float, Weight};
use crate::layer::filters::Planning;
use crate::layer::packings::Packings;
use crate::layer::precision::Precision;
use crate::layer::problem::{Placement, Problem};
use crate::layer::quantization::Quantization;
use crate::layer::stage::Formats;
use crate::layer::weights::Weights;

/// The rows of A that the kind of word is chosen for. It cannot follow the real ones, which must
/// change no bit.
const EXPECTED_ROWS: usize = 256;

/// The right operand B of `C = A * B`, packed once for any number of products. A has type `X`, and
/// C type `Y`.
///
/// Sums are f32, f64 or exact i32. A row of C has the same bits whatever the other rows and the
/// threads.
///
/// ```
/// use conv_gemm::{Matrix, MatrixMut, PackedMatrix, Workspace};
///
/// let a = [1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0];
/// let b = [1.0_f32, 0.0, 1.0, 0.0, 1.0, 0.0];
/// let b = PackedMatrix::new(Matrix::new(&b, 2, 3)?.transposed())?;
/// let mut c = [0.0; 4];
/// b.multiply(
///     Matrix::new(&a, 2, 3)?,
///     MatrixMut::new(&mut c, 2, 2)?,
///     &mut Workspace::new(),
/// )?;
/// assert_eq!(c, [4.0, 2.0, 10.0, 5.0]);
/// # Ok::<(), conv_gemm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PackedMatrix<X = f32, Y = X> {
    shared: Arc<Shared>,
    types: PhantomData<fn(X) -> Y>,
}

#[derive(Debug)]
struct Shared {
    gemm: Gemm,
    epilogue: Epilogue,
    input: Bytes,
}

impl<X: Element, Y: Element> PackedMatrix<X, Y> {
    /// Packs B for the CPU's best instruction set. Floats multiply their own type, and bytes
    /// multiply `u8` into `i32`.
    ///
    /// # Errors
    /// B is empty, integer sums could pass 32 bits, or memory cannot be allocated.
    pub fn new<W: Weight<Input = X, Output = Y>>(b: Matrix<'_, W>) -> Result<Self> {
        Self::with_isa(b, Isa::best())
    }

    /// Packs B for one instruction set.
    ///
    /// # Errors
    /// It fails where [`new`](Self::new) does, or if the CPU lacks it.
    pub fn with_isa<W: Weight<Input = X, Output = Y>>(b: Matrix<'_, W>, isa: Isa) -> Result<Self> {
        Self::pack(b, 0, &[0], isa, Precision::Full)
    }

    fn pack<W: Element>(
        b: Matrix<'_, W>,
        a_zero_point: i32,
        b_zero_points: &[i32],
        isa: Isa,
        precision: Precision,
    ) -> Result<Self> {
        let depth = b.rows();
        let columns = b.columns();
        let [down, across] = b.strides();
        ensure!(
            depth > 0 && columns > 0,
            "B is {depth} x {columns}: it needs a row and a column"
        );
        // B is copied in the order that it lies in. Row-major, that is the order of a transposed
        // layer's weights.
        let is_row_major = across == 1;
        let [outer, inner] = if is_row_major {
            [depth, columns]
        } else {
            [columns, depth]
        };
        let step = if is_row_major { down } else { across };
        let lines = (0..outer).map(|line| &b.as_slice()[line * step..][..inner]);
        let mut layer = Layer::new(Weights::copy(outer * inner, lines), &[outer, inner, 1]);
        layer.transposed = is_row_major;
        layer.isa = Some(isa);
        layer.weight_zero_points = b_zero_points.to_vec();
        layer.precision = precision;
        let shared = Shared::new(&layer, Formats::of::<X, Y>(), a_zero_point)?;
        Ok(PackedMatrix {
            shared: Arc::new(shared),
            types: PhantomData,
        })
    }

    /// `C = A * B`.
    ///
    /// # Errors
    /// The sizes do not match, or the workspace cannot grow. C is then untouched.
    pub fn multiply(
        &self,
        a: Matrix<'_, X>,
        c: MatrixMut<'_, Y>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        self.product(a, c, false, workspace)
    }

    /// `C += A * B`. Adding to an `i32` wraps.
    ///
    /// # Errors
    /// It fails where [`multiply`](Self::multiply) does.
    pub fn multiply_add(
        &self,
        a: Matrix<'_, X>,
        c: MatrixMut<'_, Y>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        self.product(a, c, true, workspace)
    }

    fn product(
        &self,
        a: Matrix<'_, X>,
        c: MatrixMut<'_, Y>,
        add: bool,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let rows = a.rows();
        let depth = self.rows();
        let columns = self.columns();
        ensure!(
            a.columns() == depth && c.rows() == rows && c.columns() == columns,
            "A of {rows} x {} times B of {depth} x {columns} does not give C of {} x {}",
            a.columns(),
            c.rows(),
            c.columns()
        );
        if rows == 0 {
            return Ok(());
        }
        let [pixel, channel] = a.strides();
        let input = Input {
            data: bytemuck::cast_slice(a.as_slice()),
            strides: Strides {
                image: 0,
                pixel,
                channel,
            },
            bytes: self.shared.input,
        };
        let strides = Strides {
            image: 0,
            pixel: c.row_stride(),
            channel: 1,
        };
        let residual = if add {
            Residual::Output
        } else {
            Residual::None
        };
        self.shared.run(
            rows,
            Tensors {
                batch: 1,
                input,
                output: (
                    OutputBytes::Written(bytemuck::cast_slice_mut(c.into_slice())),
                    strides,
                ),
                residual,
            },
            workspace,
        )
    }

    /// The rows of B, and so the columns of A.
    pub fn rows(&self) -> usize {
        self.shared.gemm.problem().channels
    }

    /// The columns of B and C.
    pub fn columns(&self) -> usize {
        self.shared.gemm.problem().filters
    }

    /// The instruction set that B is packed for.
    pub fn isa(&self) -> Isa {
        self.shared.gemm.problem().cpu.isa()
    }

    /// The precision that B is packed in. It is full where the fast one was allowed, but would not
    /// gain.
    pub fn precision(&self) -> Precision {
        if self.shared.gemm.is_scaled() {
            Precision::Fast
        } else {
            Precision::Full
        }
    }

    /// The size of the packed matrix.
    pub fn weight_bytes(&self) -> usize {
        self.shared.gemm.weight_bytes()
    }
}

impl<X: Float> PackedMatrix<X> {
    /// Packs B for products in a precision. With [`Precision::Fast`], it is packed in 16-bit fixed
    /// point if that is quicker for an A of a few hundred rows. A row of A is then the window of
    /// its row of C.
    ///
    /// # Errors
    /// It fails where [`new`](Self::new) does.
    pub fn with_precision(b: Matrix<'_, X>, precision: Precision) -> Result<Self> {
        Self::with_precision_and_isa(b, precision, Isa::best())
    }

    /// [`with_precision`](Self::with_precision) for one instruction set.
    ///
    /// # Errors
    /// It fails where [`with_isa`](Self::with_isa) does.
    pub fn with_precision_and_isa(
        b: Matrix<'_, X>,
        precision: Precision,
        isa: Isa,
    ) -> Result<Self> {
        Self::pack(b, 0, &[0], isa, precision)
    }
}

impl PackedMatrix<f64> {
    /// [`with_isa`](Self::with_isa) for a product in `f64`.
    ///
    /// # Errors
    /// It fails where `with_isa` does.
    pub fn from_f64(b: Matrix<'_, f64>, isa: Isa) -> Result<Self> {
        Self::pack(b, 0, &[0], isa, Precision::Full)
    }
}

impl PackedMatrix<u8, i32> {
    /// Packs B for `C = (A - a_zero_point) * (B - b_zero_points)`, with one zero point for all of B
    /// or one for each column.
    ///
    /// # Errors
    /// It fails where [`new`](Self::new) does, or if a zero point is outside its type, or their
    /// number is wrong.
    pub fn with_zero_points<W: Byte>(
        b: Matrix<'_, W>,
        a_zero_point: i32,
        b_zero_points: &[i32],
    ) -> Result<Self> {
        Self::with_zero_points_and_isa(b, a_zero_point, b_zero_points, Isa::best())
    }

    /// [`with_zero_points`](Self::with_zero_points) for one instruction set.
    ///
    /// # Errors
    /// It fails where [`with_zero_points`](Self::with_zero_points) does, or if the CPU lacks it.
    pub fn with_zero_points_and_isa<W: Byte>(
        b: Matrix<'_, W>,
        a_zero_point: i32,
        b_zero_points: &[i32],
        isa: Isa,
    ) -> Result<Self> {
        Self::pack(b, a_zero_point, b_zero_points, isa, Precision::Full)
    }
}

impl Shared {
    fn new(layer: &Layer, formats: Formats, a_zero_point: i32) -> Result<Shared> {
        let packings = Packings::default();
        let checked = layer.check(
            Planning {
                packings: &packings,
                cancel: &NEVER,
            },
            formats.input,
            &[1],
        )?;
        let part = &checked.lowerings[0][0];
        let input = Quantization::new(1.0, a_zero_point);
        let epilogue =
            layer
                .stage
                .epilogue(formats, part.problem.filters, input, &checked.magnitudes()?)?;
        let wants_scaled =
            Gemm::gains_from_scaling(&with_rows(&part.problem, EXPECTED_ROWS, Layout::Nhwc));
        Ok(Shared {
            gemm: Gemm::new(part, wants_scaled)?,
            epilogue,
            input: input.bytes(formats.input),
        })
    }

    fn run(&self, rows: usize, tensors: Tensors<'_>, workspace: &mut Workspace) -> Result<()> {
        let layout = if tensors.input.strides.channel == 1 {
            Layout::Nhwc
        } else {
            Layout::Nchw
        };
        let gemm = self
            .gemm
            .resized(&with_rows(self.gemm.problem(), rows, layout));
        run_one(&gemm, gemm.cycles(), &self.epilogue, tensors, workspace)
    }
}

/// The problem of B for an A with so many rows, which lies in this layout.
fn with_rows(problem: &Problem, rows: usize, layout: Layout) -> Problem {
    let axes = [1, 1, rows].map(Axis::identity);
    Problem {
        axes,
        placement: Placement::dense(&axes),
        layout,
        ..*problem
    }
}

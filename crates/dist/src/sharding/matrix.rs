//! A matrix product whose rows are sharded.

use conv_gemm::{Element, Isa, Matrix, MatrixMut, PackedMatrix, Workspace};

use super::call::{Addend, ItemSize, Tensors, Work, without_unwinding};
use super::{Cluster, Error, Local, ROOT};
use crate::aligned::Aligned;

/// The matrix B of `C += A * B`, packed on every rank of a [`Cluster`].
///
/// A and C are row-major without gaps. Products are *collective*, but only the root's slices are
/// used: the other ranks pass empty ones. After an error the contents of C are unspecified.
#[derive(Debug)]
pub struct ShardedMatrix<'c, X: Element = f32, Y: Element = X> {
    cluster: &'c Cluster,
    packed: PackedMatrix<X, Y>,
}

impl Cluster {
    /// Sends the root's row-major B, of the root's `[rows, columns]`, to every rank, once. The
    /// other ranks pass `None`. Each rank then packs it with `pack` for the common instruction set:
    /// pass [`PackedMatrix::with_isa`], or a closure that adds zero points. *Collective.*
    pub fn matrix<W: Element, X: Element, Y: Element>(
        &self,
        b: Option<&[W]>,
        shape: [usize; 2],
        pack: impl FnOnce(Matrix<W>, Isa) -> conv_gemm::Result<PackedMatrix<X, Y>> + Send,
    ) -> Result<ShardedMatrix<'_, X, Y>, Error> {
        self.agree_on_types::<(W, X, Y)>()?;
        let b = self.of_root(b, "the matrix B")?;
        let [rows, columns] = self.channel.broadcast_numbers(ROOT, shape);
        let len = rows.saturating_mul(columns);
        let copy = || -> Local<_> {
            if let Some(b) = b.filter(|b| b.len() != len || len == 0) {
                return Err(format!(
                    "B has {} elements; expected {rows} x {columns}, and at least one",
                    b.len()
                )
                .into());
            }
            let mut copy = Aligned::filled(len, W::zeroed())?;
            if let Some(b) = b {
                copy.copy_from_slice(b);
            }
            Ok(copy)
        };
        let mut b = self.agree(copy())?;
        self.channel
            .broadcast(ROOT, bytemuck::cast_slice_mut(&mut b));
        let isa = self.isa();
        let packed =
            self.install(|| without_unwinding(|| Ok(pack(Matrix::new(&b, rows, columns)?, isa)?)));
        Ok(ShardedMatrix {
            cluster: self,
            packed: self.agree(packed)?,
        })
    }
}

impl<X: Element, Y: Element> ShardedMatrix<'_, X, Y> {
    /// This rank's packed B, for rows that already lie on this rank; use it inside
    /// [`Cluster::install`].
    pub fn local(&self) -> &PackedMatrix<X, Y> {
        &self.packed
    }

    /// `C = A * B`.
    pub fn multiply(&self, a: &[X], c: &mut [Y]) -> Result<(), Error> {
        self.run(Tensors {
            input: a,
            addend: Addend::Nothing,
            output: c,
        })
    }

    /// `C += A * B`.
    pub fn multiply_add(&self, a: &[X], c: &mut [Y]) -> Result<(), Error> {
        self.run(Tensors {
            input: a,
            addend: Addend::Output,
            output: c,
        })
    }

    fn run(&self, tensors: Tensors<X, Y>) -> Result<(), Error> {
        self.cluster
            .pipeline(&self.packed, self.cluster.announce(&self.packed, tensors)?)
    }
}

impl<X: Element, Y: Element> Work<X, Y> for PackedMatrix<X, Y> {
    const ITEM: &str = "row";

    fn item_lens(&self) -> ItemSize {
        ItemSize {
            input: self.rows(),
            output: self.columns(),
        }
    }

    fn weight_bytes(&self) -> usize {
        PackedMatrix::weight_bytes(self)
    }

    fn compute(&self, _: usize, tensors: Tensors<X, Y>, workspace: &mut Workspace) -> Local<()> {
        let Tensors {
            input: a,
            addend,
            output: c,
        } = tensors;
        let rows = a.len() / self.rows();
        let a = Matrix::new(a, rows, self.rows())?;
        let c = MatrixMut::new(c, rows, self.columns())?;
        Ok(if matches!(addend, Addend::Nothing) {
            self.multiply(a, c, workspace)
        } else {
            self.multiply_add(a, c, workspace)
        }?)
    }
}

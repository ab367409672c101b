//! A layer's own copy of the weights, in the user's order.

use std::fmt;
use std::sync::Arc;

use conv_pack::{Element, Format};
use half::{bf16, f16};

/// Half-precision weights are widened, which is exact.
#[derive(Clone)]
pub enum Weights {
    Doubles(Arc<Vec<f64>>),
    Floats(Arc<Vec<f32>>),
    Signed(Arc<Vec<i8>>),
    Unsigned(Arc<Vec<u8>>),
}

impl Weights {
    /// Joins lines of `len` weights in all. `None` if there is no memory for the copy.
    pub fn copy<'a, W: Element>(
        len: usize,
        lines: impl Iterator<Item = &'a [W]>,
    ) -> Option<Weights> {
        fn join<'a, W: Element, T>(
            len: usize,
            lines: impl Iterator<Item = &'a [W]>,
            convert: impl Fn(W) -> T,
        ) -> Option<Arc<Vec<T>>> {
            let mut copy = Vec::new();
            copy.try_reserve_exact(len).ok()?;
            lines.for_each(|line| copy.extend(line.iter().copied().map(&convert)));
            Some(Arc::new(copy))
        }
        match W::FORMAT {
            Format::I8 => join(len, lines, bytemuck::cast).map(Weights::Signed),
            Format::U8 => join(len, lines, bytemuck::cast).map(Weights::Unsigned),
            Format::F64 => join(len, lines, bytemuck::cast).map(Weights::Doubles),
            // `half`'s other conversions use F16C wherever the CPU has it, even if the system has
            // switched AVX off.
            Format::F16 => join(len, lines, |weight| {
                f16::to_f32_const(bytemuck::cast(weight))
            })
            .map(Weights::Floats),
            Format::Bf16 => join(len, lines, |weight| {
                bf16::to_f32_const(bytemuck::cast(weight))
            })
            .map(Weights::Floats),
            Format::F32 | Format::I32 => join(len, lines, bytemuck::cast).map(Weights::Floats),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Weights::Doubles(values) => values.len(),
            Weights::Floats(values) => values.len(),
            Weights::Signed(values) => values.len(),
            Weights::Unsigned(values) => values.len(),
        }
    }

    pub fn format(&self) -> Format {
        match self {
            Weights::Doubles(_) => Format::F64,
            Weights::Floats(_) => Format::F32,
            Weights::Signed(_) => Format::I8,
            Weights::Unsigned(_) => Format::U8,
        }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {:?}", self.len(), self.format())
    }
}

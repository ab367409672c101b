//! A layer's own copy of the weights, in the user's order.

use std::fmt;
use std::sync::Arc;

use conv_pack::Format;

use super::element::Weight;

/// Half-precision weights are widened, which is exact.
#[derive(Clone)]
pub enum Weights {
    Floats(Arc<Vec<f32>>),
    Signed(Arc<Vec<i8>>),
    Unsigned(Arc<Vec<u8>>),
}

impl Weights {
    /// Joins lines of `len` weights in all. `None` if there is no memory for the copy.
    pub fn copy<'a, W: Weight>(len: usize, lines: impl Iterator<Item = &'a [W]>) -> Option<Weights> {
        fn join<'a, W: Weight, T>(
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
            _ => join(len, lines, W::value).map(Weights::Floats),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Weights::Floats(values) => values.len(),
            Weights::Signed(values) => values.len(),
            Weights::Unsigned(values) => values.len(),
        }
    }

    pub fn format(&self) -> Format {
        match self {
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

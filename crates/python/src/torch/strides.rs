//! Shapes with strides. An *order* lists a tensor's axes from the outermost in memory.

use std::cmp::Reverse;

/// The sizes of a tensor's axes, and their strides in elements.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strided {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Strided {
    /// A tensor without gaps, whose axes lie in this order.
    pub fn dense(shape: Vec<usize>, order: &[usize]) -> Strided {
        let mut strides = vec![0; shape.len()];
        let mut step: usize = 1;
        for &axis in order.iter().rev() {
            strides[axis] = step;
            step = step.saturating_mul(shape[axis].max(1));
        }
        Strided { shape, strides }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.shape.len()).collect();
        order.sort_by_key(|&axis| (Reverse(self.strides[axis]), self.shape[axis] == 1));
        order
    }

    /// Whether the tensor has no gaps, and its axes lie in this order. An axis of size 1 may lie
    /// anywhere.
    pub fn is_dense_in(&self, order: &[usize]) -> bool {
        let dense = Strided::dense(self.shape.clone(), order);
        order
            .iter()
            .all(|&axis| self.shape[axis] == 1 || self.strides[axis] == dense.strides[axis])
    }

    pub fn is_contiguous(&self) -> bool {
        self.is_dense_in(&Vec::from_iter(0..self.shape.len()))
    }

    /// Whether the tensor is contiguous, or an image that is channels last.
    pub fn has_a_memory_format(&self) -> bool {
        self.is_contiguous() || (self.shape.len() == 4 && self.is_dense_in(&[0, 2, 3, 1]))
    }

    /// Whether PyTorch lays out the results of an operator on either tensor in the same way.
    pub fn is_laid_out_like(&self, other: &Strided) -> bool {
        self.order() == other.order() && have_same_unit_axes(&self.shape, &other.shape)
    }

    /// All of the sizes and strides by which PyTorch lays out a result, or makes a view in place of
    /// a copy. It is only good for comparing.
    pub fn arrangement(&self) -> Vec<u8> {
        let order = self.order();
        let dense = Strided::dense(self.shape.clone(), &order);
        let describe = |axis: usize| {
            let is_expanded = self.strides[axis] == 0;
            let has_gaps = self.strides[axis] != dense.strides[axis];
            let size = self.shape[axis].min(2);
            [axis as u8, size as u8, is_expanded.into(), has_gaps.into()]
        };
        order.into_iter().flat_map(describe).collect()
    }
}

/// Whether two shapes have the sizes 0 and 1 along the same axes.
pub fn have_same_unit_axes(first: &[usize], second: &[usize]) -> bool {
    let kind = |size: &usize| (*size).min(2);
    first.iter().map(kind).eq(second.iter().map(kind))
}

//! Packs the weights for the product, and picks the kind of operand that they allow.

use std::sync::Arc;

use bytemuck::Pod;
use conv_pack::buffer::zeros;
use conv_pack::{Isa, PanelShape, Panels, Result};

use super::zero_points::ZeroPoints;
use crate::conv::Problem;
use crate::conv::filters::Filters;
use crate::kernel::{Kernels, Operands, bytes_saturate};
use crate::product::Product;

/// `matrixmultiply` packs for itself, and takes a panel as a plain row-major matrix.
const PORTABLE_PANELS: PanelShape = PanelShape { lanes: 4, vectors: 64 };

/// A matrix for each group. Its depth runs over the taps, and within each over the channels, rounded up to words.
#[derive(Debug)]
pub struct Packed {
    pub operands: Operands,
    pub product: Product,
    /// The words of depth in one tap.
    pub tap_words: usize,
    /// Whether leaving out a tap in the padding is the same as multiplying it by zero.
    pub finite: bool,
    /// For byte operands. The others have lost their zero points by the time they are multiplied.
    pub zero_points: Option<ZeroPoints>,
}

impl Packed {
    pub fn of(problem: &Problem, filters: &Filters<'_>) -> Result<Arc<Packed>> {
        filters.packed([0; 2], || {
            if problem.is_integer() { Self::integers(problem, filters) } else { Self::floats(problem, filters) }
        })
    }

    fn floats(problem: &Problem, filters: &Filters<'_>) -> Result<Packed> {
        Self::new(problem, Operands::Floats, |group, filter, channel, tap| filters.get(group, filter, channel, tap))
    }

    fn integers(problem: &Problem, filters: &Filters<'_>) -> Result<Packed> {
        // What each filter's bytes keep of their zero point: nothing if the differences fit i8.
        let mut kept: Vec<i32> = zeros(problem.groups * problem.filters)?;
        for ((group, filter), kept) in filters.each().zip(&mut kept) {
            let fits = filters.signed_zero_point(group, filter) == 0
                || filters.of(group, filter).all(|weight| (-128.0..=127.0).contains(&weight));
            *kept = if fits { 0 } else { filters.signed_zero_point(group, filter) };
        }
        let byte = |group: usize, filter: usize, channel: usize, tap: usize| {
            (filters.get(group, filter, channel, tap) as i32 + kept[group * problem.filters + filter]) as i8
        };
        // 255 times the pair must fit 16 bits, and so must 255 times either alone, which always holds.
        let pair_is_safe = |group, filter, channel, tap| {
            let sum = i32::from(byte(group, filter, channel, tap)) + i32::from(byte(group, filter, channel + 1, tap));
            sum.abs() <= 128
        };
        let pairs_are_safe = |(group, filter)| {
            (0..problem.channels / 2)
                .all(|pair| (0..problem.taps()).all(|tap| pair_is_safe(group, filter, 2 * pair, tap)))
        };
        if bytes_saturate(problem.isa) && !filters.each().all(pairs_are_safe) {
            return Self::new(problem, Operands::Shorts, |group, filter, channel, tap| {
                filters.get(group, filter, channel, tap) as i16
            });
        }
        let packed = Self::new(problem, Operands::Bytes, byte)?;
        Ok(Packed { zero_points: Some(ZeroPoints::new(problem, filters, &kept)?), ..packed })
    }

    fn new<T: Pod>(
        problem: &Problem,
        operands: Operands,
        weight: impl Fn(usize, usize, usize, usize) -> T,
    ) -> Result<Packed> {
        let per_word = 4 / size_of::<T>();
        let tap_width = problem.channels.next_multiple_of(per_word);
        let shape = match (problem.isa, operands) {
            (Isa::Portable, Operands::Floats) => PORTABLE_PANELS,
            (isa, _) => Kernels::of(isa, operands).shape(problem.filters),
        };
        let panels =
            Panels::from_rows(problem.groups, problem.taps() * tap_width, problem.filters, shape, |group, row| {
                let (tap, channel, weight) = (row / tap_width, row % tap_width, &weight);
                move |filter| if channel < problem.channels { weight(group, filter, channel, tap) } else { T::zeroed() }
            })?;
        let product = Product::new(problem.isa, operands, panels.into_words());
        let finite =
            problem.is_integer() || product.panels.as_slice().iter().fold(true, |all, weight| all & weight.is_finite());
        Ok(Packed { operands, product, tap_words: tap_width / per_word, finite, zero_points: None })
    }
}

//! Packs the weights for the product, and picks the kind of word that they allow.
//!
//! ```text
//! the depth of a group's matrix     [tap 0: channels] [tap 1: channels] ...     each tap rounded up to words
//! ```

use std::sync::Arc;

use bytemuck::Pod;
use conv_pack::cpu::ByteProducts;
use conv_pack::{Format, Panels, Result, zeros};

use super::zero_points::ZeroPoints;
use crate::kernel::product::{Kernels, MATRIXMULTIPLY_PANELS, PackedWeights};
use crate::kernel::word::Word;
use crate::layer::check::Part;
use crate::layer::problem::Problem;

/// A matrix for each group.
#[derive(Debug)]
pub struct GemmWeights {
    pub word: Word,
    pub matrices: PackedWeights,
    /// The words of depth in one tap.
    pub tap_words: usize,
    /// Whether leaving out a tap in the padding is the same as multiplying it by zero.
    pub finite: bool,
    /// For bytes. Other words have lost their zero points by the time they are multiplied.
    pub zero_points: Option<ZeroPoints>,
}

pub fn uses_matrixmultiply(problem: &Problem) -> bool {
    problem.cpu.prefers_matrixmultiply && !problem.is_integer()
}

impl GemmWeights {
    pub fn of(part @ Part { problem, filters }: &Part<'_>) -> Result<Arc<GemmWeights>> {
        let weight = |group, filter, channel, tap| filters.get(group, filter, channel, tap);
        filters.packed(&[], || match problem.input {
            Format::U8 | Format::I8 => Self::integers(part),
            Format::F64 => Self::new(part, Word::Float, weight),
            _ => Self::new(part, Word::Float, |g, f, c, tap| weight(g, f, c, tap) as f32),
        })
    }

    fn integers(part @ Part { problem, filters }: &Part<'_>) -> Result<GemmWeights> {
        // What each filter's bytes keep of their zero point: nothing if the differences fit i8.
        let mut kept: Vec<i32> = zeros(problem.groups * problem.filters)?;
        for ((group, filter), kept) in filters.each().zip(&mut kept) {
            let fits = filters.originals.signed_zero_point(group, filter) == 0
                || filters.of(group, filter).all(|weight| (-128.0..=127.0).contains(&weight));
            *kept = if fits { 0 } else { filters.originals.signed_zero_point(group, filter) };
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
        let products = problem.cpu.byte_products;
        if !(products.suit_all_weights()
            || products == ByteProducts::SaturatingPairs && filters.each().all(pairs_are_safe))
        {
            return Self::new(part, Word::Shorts, |group, filter, channel, tap| {
                filters.get(group, filter, channel, tap) as i16
            });
        }
        Ok(GemmWeights { zero_points: Some(ZeroPoints::new(part, &kept)?), ..Self::new(part, Word::Bytes, byte)? })
    }

    fn new<T: Pod>(
        Part { problem, filters }: &Part<'_>,
        word: Word,
        weight: impl Fn(usize, usize, usize, usize) -> T,
    ) -> Result<GemmWeights> {
        let tap_width = problem.channels.next_multiple_of(word.operands());
        let shape = match uses_matrixmultiply(problem) {
            true => MATRIXMULTIPLY_PANELS,
            false => Kernels::of(problem.cpu, word).shape(problem.filters),
        };
        let panels =
            Panels::from_rows(problem.groups, problem.taps() * tap_width, problem.filters, shape, |group, row| {
                let (tap, channel, weight) = (row / tap_width, row % tap_width, &weight);
                move |filter| if channel < problem.channels { weight(group, filter, channel, tap) } else { T::zeroed() }
            })?;
        let finite = filters.are_finite()?;
        let matrices = PackedWeights::new(problem.cpu, word, panels);
        Ok(GemmWeights { word, matrices, tap_words: tap_width / word.operands(), finite, zero_points: None })
    }
}

//! Packs the weights for the product, and picks the kind of word that they allow.
//!
//! ```text
//! the depth of a group's matrix     [tap 0: channels] [tap 1: channels] ...     each tap rounded up to words
//! ```

use std::sync::Arc;

use bytemuck::Pod;
use conv_pack::cpu::ByteProducts;
use conv_pack::{Format, PanelShape, Result, zeros};

use super::zero_points::ZeroPoints;
use crate::algo::balance::Balance;
use crate::algo::packing::{PanelJob, ScaledMatrices, fit_bytes, pack_panels};
use crate::kernel::product::{Kernels, MATRIXMULTIPLY_PANELS, PackedWeights};
use crate::kernel::scaled::Rounding;
use crate::kernel::word::Word;
use crate::layer::check::Part;
use crate::layer::originals::WeightBlock;
use crate::layer::problem::Problem;

/// The taps of so many channels stay in the cache, in the originals and in a panel.
const COPIED_CHANNELS: usize = 32;
/// Two weights whose sum is at most this still fit 16 bits when both are multiplied by 255.
const MAX_PAIR_SUM: f64 = 128.0;

/// A matrix for each group.
#[derive(Debug)]
pub struct GemmWeights {
    pub word: Word,
    pub matrices: PackedWeights,
    /// The words of depth in one tap.
    pub tap_words: usize,
    /// Whether leaving out a tap in the padding is the same as multiplying it by zero.
    pub finite: bool,
    /// The zero points, if the words are bytes. Other words have lost their zero points by the time
    /// they are multiplied.
    pub zero_points: Option<ZeroPoints>,
    /// The channels' factors, if the words are scaled.
    pub balance: Option<Arc<Balance>>,
}

pub fn uses_matrixmultiply(problem: &Problem) -> bool {
    problem.cpu.prefers_matrixmultiply && !problem.is_integer()
}

impl GemmWeights {
    pub fn of(part @ Part { problem, filters }: &Part<'_>) -> Result<Arc<GemmWeights>> {
        filters.packed(&[], || match problem.input {
            Format::U8 | Format::I8 => Self::integers(part),
            Format::F64 => Self::new(part, Word::Float, |_, weight| weight),
            _ => Self::new(part, Word::Float, |_, weight| weight as f32),
        })
    }

    /// The weights as scaled words.
    pub fn scaled(
        part @ Part { problem, filters }: &Part<'_>,
        balance: Arc<Balance>,
    ) -> Result<Arc<GemmWeights>> {
        filters.packed(&[Word::Scaled as usize], || {
            let packets = Balance::plain_packets(problem.channels);
            let order = (0..problem.taps())
                .flat_map(|_| 0..packets.count())
                .collect();
            let matrices = ScaledMatrices {
                balance: &balance,
                packets,
                rounding: Rounding::FILTER,
                count: 1,
                order,
            };
            Ok(GemmWeights {
                word: Word::Scaled,
                matrices: matrices
                    .pack(part, |job| fill(part, job, 1, |_, weight| weight as f32))?,
                tap_words: packets.pixel_words(),
                finite: true,
                zero_points: None,
                balance: Some(balance),
            })
        })
    }

    /// Whether a long sum has to be cut into partial sums. Each packet of scaled words is a partial
    /// sum already.
    pub fn adds_partial_sums(&self, problem: &Problem) -> bool {
        problem.has_long_sums() && self.word != Word::Scaled
    }

    /// Floats in the panels of our own kernels, also where the product leaves them to
    /// `matrixmultiply`.
    pub fn for_kernels(part @ Part { problem, filters }: &Part<'_>) -> Result<Arc<GemmWeights>> {
        if !uses_matrixmultiply(problem) {
            return Self::of(part);
        }
        let shape = Kernels::of(problem.cpu, Word::Float).shape(problem.filters);
        filters.packed(&[Word::Float as usize], || match problem.input {
            Format::F64 => Self::in_panels(part, Word::Float, shape, |_, weight| weight),
            _ => Self::in_panels(part, Word::Float, shape, |_, weight| weight as f32),
        })
    }

    fn integers(part @ Part { problem, filters }: &Part<'_>) -> Result<GemmWeights> {
        let products = problem.cpu.byte_products;
        let taps = problem.taps();
        let mut takes_bytes =
            products.suit_all_weights() || products == ByteProducts::SaturatingPairs;
        // What each filter's bytes keep of their zero point: nothing if the differences fit i8.
        let mut kept: Vec<i32> = zeros(problem.groups * problem.filters)?;
        filters.visit(|number, weights| {
            let zero = filters
                .originals
                .signed_zero_point(number / problem.filters, number % problem.filters);
            kept[number] = if zero == 0 || fit_bytes(weights) {
                0
            } else {
                zero
            };
            // A single weight never saturates, so only the sum of a pair has to be checked.
            let is_safe = |(first, second): (&f64, &f64)| {
                (first + second + f64::from(2 * kept[number])).abs() <= MAX_PAIR_SUM
            };
            let are_safe = |pair: &[f64]| pair.iter().zip(&pair[taps..]).all(is_safe);
            takes_bytes = takes_bytes
                && (products.suit_all_weights() || weights.chunks_exact(2 * taps).all(are_safe));
        })?;
        if !takes_bytes {
            return Self::new(part, Word::Shorts, |_, weight| weight as i16);
        }
        let weights = Self::new(part, Word::Bytes, |number, weight| {
            (weight as i32 + kept[number]) as i8
        })?;
        Ok(GemmWeights {
            zero_points: Some(ZeroPoints::new(part, &kept)?),
            ..weights
        })
    }

    fn new<T: Pod + Send>(
        part: &Part<'_>,
        word: Word,
        convert: impl Fn(usize, f64) -> T + Sync,
    ) -> Result<GemmWeights> {
        let shape = match uses_matrixmultiply(&part.problem) {
            true => MATRIXMULTIPLY_PANELS,
            false => Kernels::of(part.problem.cpu, word).shape(part.problem.filters),
        };
        Self::in_panels(part, word, shape, convert)
    }

    fn in_panels<T: Pod + Send>(
        part @ Part { problem, filters }: &Part<'_>,
        word: Word,
        shape: PanelShape,
        convert: impl Fn(usize, f64) -> T + Sync,
    ) -> Result<GemmWeights> {
        let per_word = word.operands();
        let tap_width = problem.channels.next_multiple_of(per_word);
        let panels = pack_panels(part, shape, 1, problem.taps() * tap_width, |job| {
            fill(part, job, per_word, &convert)
        })?;
        let finite = filters.are_finite()?;
        let matrices = PackedWeights::new(problem.cpu, word, panels);
        Ok(GemmWeights {
            word,
            matrices,
            tap_words: tap_width / per_word,
            finite,
            zero_points: None,
            balance: None,
        })
    }
}

/// Fills a panel with so many weights in a word. `convert` gets the number of a filter among all,
/// and one of its weights.
fn fill<T>(
    Part { problem, filters }: &Part<'_>,
    PanelJob {
        group,
        first,
        width,
        mut panels,
    }: PanelJob<'_, T>,
    per_word: usize,
    convert: impl Fn(usize, f64) -> T,
) {
    let tap_width = problem.channels.next_multiple_of(per_word);
    for channel in (0..problem.channels).step_by(COPIED_CHANNELS) {
        let channels = channel..problem.channels.min(channel + COPIED_CHANNELS);
        let own = first..problem.filters.min(first + width);
        let block = WeightBlock {
            group,
            filters: own,
            channels,
            width,
            per_word,
        };
        for tap in 0..problem.taps() {
            let rows = &mut panels[0][(tap * tap_width + channel) * width..];
            filters.copy_tap(&block, tap, rows, |filter, weight| {
                convert(group * problem.filters + filter, weight)
            });
        }
    }
}

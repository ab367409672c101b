//! What infinite inputs make of a product of [packets](crate::kernel::scaled).
//!
//! A packet with infinities holds their signs and an infinite scale, so the kernel gives the
//! infinity that outweighs the others. Floats would give NaN wherever two of their products differ
//! in sign, or one has a weight of 0. Such sums are made to start from NaN.

use conv_pack::cpu::{Routine, Simd};

use super::pass::{Pass, Start};
use super::rows::{Segment, Strip};
use super::weights::PanelView;
use crate::kernel::scaled::MAX_CHANNELS;

/// Seeds the sums of one strip, after which the pass has to start from them.
pub struct InfinitySeed<'a> {
    pub pass: &'a Pass<'a>,
    pub strip: Strip<'a>,
    pub segments: &'a [Segment],
    /// The block of sums, whose rows lie `pitch` words apart.
    pub sums: &'a mut [f32],
    pub pitch: usize,
}

impl Routine for InfinitySeed<'_> {
    type Real = f32;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let InfinitySeed {
            pass,
            strip,
            segments,
            sums,
            pitch,
        } = self;
        let input: &[u32] = bytemuck::cast_slice(pass.input);
        let packet_words = pass.panels.packet_words;
        for (index, row) in strip.rows().iter().enumerate() {
            let sums =
                &mut sums[row.slot * pitch..][..pass.panels.columns.next_multiple_of(S::LANES)];
            if matches!(pass.start, Start::Zero) {
                sums.fill(0.0);
            }
            // No segment of packets is padding for all rows, and only a strip of one tile has some
            // for single rows.
            for segment in segments
                .iter()
                .filter(|segment| segment.padded_rows.unbounded_shr(index as u32) & 1 == 0)
            {
                let start = pass
                    .origin
                    .wrapping_add(row.input)
                    .wrapping_add(segment.input)
                    / size_of::<u32>();
                let packets = input[start..][..segment.words as usize].chunks_exact(packet_words);
                for (packet, depth) in packets.zip((segment.depth..).step_by(packet_words)) {
                    if let [signs @ .., scale] = packet
                        && f32::from_bits(*scale) == f32::INFINITY
                    {
                        mark_conflicts(simd, &pass.panels, depth, signs, sums);
                    }
                }
            }
        }
    }
}

/// Sets to NaN the sums whose weights, from `depth` on, give a packet's signs both a product that
/// is not positive and one that is not negative.
#[inline(always)]
fn mark_conflicts<S: Simd>(
    simd: S,
    panels: &PanelView<'_>,
    depth: usize,
    signs: &[u32],
    sums: &mut [f32],
) {
    let mut listed = [0_u8; MAX_CHANNELS / 2];
    let mut count = 0;
    for (pair, &word) in signs.iter().enumerate() {
        listed[count] = pair as u8;
        count += usize::from(word != 0);
    }
    let words: &[u32] = bytemuck::cast_slice(panels.words);
    let width = panels.vectors * S::LANES;
    for (panel, sums) in words
        .chunks(width * panels.depth)
        .zip(sums.chunks_mut(width))
    {
        let stored = sums.len();
        for (vector, sums) in sums.chunks_exact_mut(S::LANES).enumerate() {
            let mut not_positive = simd.zero();
            let mut not_negative = simd.zero();
            for &pair in &listed[..count] {
                let pair = usize::from(pair);
                let signs = simd.splat_i32(signs[pair] as i32);
                let weights =
                    simd.load(&panel[(depth + pair) * stored + vector * S::LANES..][..S::LANES]);
                let products = simd.mul_i16(signs, weights);
                // `minus_one` is -1 for an infinity, and 0 for a channel without one.
                let minus_one = simd.sub_i16(simd.zero(), simd.mul_i16(signs, signs));
                not_positive = simd.or(not_positive, simd.add_i16(minus_one, products));
                not_negative = simd.or(not_negative, simd.sub_i16(minus_one, products));
            }
            // A lane of all ones is a NaN.
            let conflicts = simd.and(has_sign(simd, not_positive), has_sign(simd, not_negative));
            simd.store(sums, simd.or(simd.load(sums), conflicts));
        }
    }
}

/// All ones in each word that has a negative i16.
#[inline(always)]
fn has_sign<S: Simd>(simd: S, words: S::Vector) -> S::Vector {
    simd.shift_right_signed(
        simd.or(words, simd.shift_left(words, simd.splat_i32(16))),
        simd.splat_i32(31),
    )
}

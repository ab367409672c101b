//! What infinite inputs add to a product of [packets](crate::kernel::scaled).
//!
//! A packet with infinities holds their signs and an infinite scale, so the kernel gives the infinity that outweighs the
//! others. Floats would give NaN wherever two of them differ, or one meets a weight of 0. So the sums start from the
//! products of the infinities alone, added up as floats.

use super::pass::{Pass, Start};
use super::rows::{Segment, Strip};

impl Pass<'_> {
    /// Adds those products to the sums of a strip, and starts the pass from them.
    #[cold]
    pub fn seed_infinities(&mut self, strip: Strip<'_>, segments: &[Segment], sums: &mut [f32], pitch: usize) {
        let input: &[u32] = bytemuck::cast_slice(self.input);
        let packet_words = self.panels.packet_words;
        let padded = self.panels.columns.next_multiple_of(self.panels.kernels.lanes());
        for (index, row) in strip.rows().iter().enumerate() {
            let sums = &mut sums[row.slot * pitch..][..padded];
            if matches!(self.start, Start::Zero) {
                sums.fill(0.0);
            }
            let is_read = |segment: &&Segment| {
                segment.padded_rows != Segment::ALL_ROWS && segment.padded_rows.unbounded_shr(index as u32) & 1 == 0
            };
            for segment in segments.iter().filter(is_read) {
                let start = self.origin.wrapping_add(row.input).wrapping_add(segment.input) / size_of::<u32>();
                let packets = input[start..][..segment.words as usize].chunks_exact(packet_words);
                for (packet, depth) in packets.zip((segment.depth..).step_by(packet_words)) {
                    if let [signs @ .., scale] = packet
                        && f32::from_bits(*scale) == f32::INFINITY
                    {
                        self.add_infinities(signs, depth, sums);
                    }
                }
            }
        }
        self.start = Start::Sums;
    }

    /// Adds the products of one packet, which meets the panels at `depth`, to a row of sums.
    fn add_infinities(&self, signs: &[u32], depth: usize, sums: &mut [f32]) {
        let words: &[[i16; 2]] = bytemuck::cast_slice(self.panels.words);
        let width = self.panels.vectors * self.panels.kernels.lanes();
        let signs: &[[i16; 2]] = bytemuck::cast_slice(signs);
        for (pair, signs) in signs.iter().enumerate() {
            for half in (0..2).filter(|&half| signs[half] != 0) {
                let infinity = f32::from(signs[half]) * f32::INFINITY;
                let mut are_settled = true;
                for (panel, sums) in words.chunks(width * self.panels.depth).zip(sums.chunks_mut(width)) {
                    let weights = &panel[(depth + pair) * sums.len()..];
                    for (sum, weight) in sums.iter_mut().zip(weights) {
                        *sum += infinity * f32::from(weight[half]);
                        are_settled &= sum.is_nan();
                    }
                }
                if are_settled {
                    return;
                }
            }
        }
    }
}

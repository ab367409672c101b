//! Orders the rows of a block so that taps in the padding can be skipped.
//!
//! The pixels of a block fall into *regions* that have the same taps inside the image. A region with enough pixels is a
//! strip of its own, which is multiplied over those taps alone. The others, such as corners, share tiles in which each
//! row reads zeros for the taps that it lacks.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::operand::View;
use crate::blocks::Block;
use crate::conv::Problem;
use crate::kernel::{Row, Segment};
use crate::parallel::part;
use crate::workspace::Scratch;

/// The start and end of the taps along each axis.
pub type TapBox = [[usize; 2]; 3];

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Region {
    pub taps: TapBox,
    pub rows: usize,
}

/// The extent of a block, and where it starts along each axis in which it meets the padding. Blocks that agree in this
/// have the same strips.
type Shape = ([usize; 4], [Option<usize>; 3]);

/// The rows of one block, region by region. Their addresses and pixels count from those of the block's first row.
pub struct Strips<'a> {
    rows: &'a mut [Row],
    /// The large regions, and then one for each row of the small ones.
    regions: &'a mut [Region],
    large: usize,
    small: usize,
    filled: usize,
    tile_rows: usize,
    shape: Option<Shape>,
}

impl<'a> Strips<'a> {
    pub fn scratch_bytes(pixels: usize) -> usize {
        Scratch::bytes::<Row>(pixels) + Scratch::bytes::<Region>(pixels)
    }

    pub fn new(scratch: &mut Scratch<'a>, pixels: usize, tile_rows: usize) -> Strips<'a> {
        Strips {
            rows: scratch.take(pixels),
            regions: scratch.take(pixels),
            large: 0,
            small: 0,
            filled: 0,
            tile_rows,
            shape: None,
        }
    }

    pub fn arrange(&mut self, problem: &Problem, block: &Block, view: &View) {
        let start = |axis: usize| {
            let (outputs, axis) = (&block.0[axis + 1], &problem.axes[axis]);
            let reach = axis.position(outputs.end - 1, axis.kernel - 1);
            (axis.origin(outputs.start) < 0 || reach >= axis.input as isize).then_some(outputs.start)
        };
        let shape = Some((block.extent(), [0, 1, 2].map(start)));
        if std::mem::replace(&mut self.shape, shape) == shape {
            return;
        }
        let ([images, depths, heights, widths], [_, depth, height, width]) = (&block.0, block.extent());
        let (mut filled, mut regions) = (0, 0);
        for large in [true, false] {
            self.large = regions;
            for (zs, z_taps) in problem.axes[0].runs(depths.clone()) {
                for (ys, y_taps) in problem.axes[1].runs(heights.clone()) {
                    for (xs, x_taps) in problem.axes[2].runs(widths.clone()) {
                        let part = Block([images.clone(), zs.clone(), ys.clone(), xs.clone()]);
                        let rows = part.pixels();
                        if (2 * rows > self.tile_rows) != large {
                            continue;
                        }
                        let taps = [&z_taps, &y_taps, &x_taps].map(|taps| [taps.start, taps.end]);
                        let (count, rows) = if large { (1, rows) } else { (rows, 1) };
                        self.regions[regions..][..count].fill(Region { taps, rows });
                        regions += count;
                        for [image, z, y] in part.lines() {
                            let within =
                                [image - images.start, z - depths.start, y - heights.start, xs.start - widths.start];
                            let mut next = Row {
                                input: view.row(within),
                                pixel: problem.grid.distance(within),
                                slot: ((within[0] * depth + within[1]) * height + within[2]) * width + within[3],
                            };
                            for row in &mut self.rows[filled..][..xs.len()] {
                                *row = next;
                                next.input = next.input.wrapping_add(view.output_steps[3]);
                                (next.pixel, next.slot) = (next.pixel + problem.grid.steps[2], next.slot + 1);
                            }
                            filled += xs.len();
                        }
                    }
                }
            }
        }
        (self.small, self.filled) = (regions - self.large, filled);
    }

    pub fn rows(&self) -> usize {
        self.filled
    }

    /// Each strip's regions and rows. It has one region, or one for each row of a single tile.
    pub fn iter(&self) -> impl Iterator<Item = (&[Region], &[Row])> {
        let (large, small) = self.regions[..self.large + self.small].split_at(self.large);
        let tiles = small.len().div_ceil(self.tile_rows);
        let strips = large.chunks(1).chain((0..tiles).map(move |tile| &small[part(small.len(), tiles, tile)]));
        strips.scan(&*self.rows, |rest, regions| {
            Some((regions, rest.split_off(..regions.iter().map(|region| region.rows).sum::<usize>())?))
        })
    }
}

/// Cuts a range of the depth into the segments that strips have to multiply.
pub struct Segmenter<'a> {
    pub kernel: [usize; 3],
    pub tap_words: usize,
    /// Whether a tap that is padding for every row is left out.
    pub skips: bool,
    /// As many as there are words in a range.
    pub segments: &'a mut [Segment],
}

impl Segmenter<'_> {
    pub fn cut(&mut self, regions: &[Region], view: &View, words: &Range<usize>) -> &[Segment] {
        let [_, height, width] = self.kernel;
        let outside = |axis: usize, tap: usize| {
            let lacks = |region: &Region| !(region.taps[axis][0]..region.taps[axis][1]).contains(&tap);
            match regions {
                [all] => u32::from(lacks(all)) * u32::from(u8::MAX),
                _ => regions.iter().rev().fold(0, |rows, region| rows << 1 | u32::from(lacks(region))),
            }
        };
        let every_row = if regions.len() == 1 { u8::MAX.into() } else { (1 << regions.len()) - 1 };
        let (taps, mut count) = (words.start / self.tap_words..words.end.div_ceil(self.tap_words), 0_usize);
        for line in taps.start / width..taps.end.div_ceil(width) {
            let (z, y) = (line / height, line % height);
            let padded_line = outside(0, z) | outside(1, y);
            for tap in taps.start.max(line * width)..taps.end.min((line + 1) * width) {
                let x = tap - line * width;
                let padded_rows = padded_line | outside(2, x);
                if padded_rows == every_row && self.skips {
                    continue;
                }
                let start = tap * self.tap_words;
                let (depth, end) = (start.max(words.start), words.end.min(start + self.tap_words));
                let input = view.tap([z, y, x]).wrapping_add(4 * (depth - start));
                let next = Segment { input, depth, words: (end - depth) as u32, padded_rows };
                match self.segments[..count].last_mut() {
                    Some(last) if continues(last, &next) => last.words += next.words,
                    _ => (self.segments[count], count) = (next, count + 1),
                }
            }
        }
        &self.segments[..count]
    }
}

fn continues(last: &Segment, next: &Segment) -> bool {
    let words = last.words as usize;
    (last.input.wrapping_add(4 * words), last.depth + words, last.padded_rows)
        == (next.input, next.depth, next.padded_rows)
}

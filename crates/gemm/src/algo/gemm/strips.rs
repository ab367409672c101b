//! Orders the rows of a block so that taps in the padding can be skipped.
//!
//! The pixels of a block fall into *zones* that have the same taps inside the image. A zone with
//! enough pixels is a strip of its own, which is multiplied over those taps alone. The others, such
//! as corners, share tiles in which each row reads zeros for the taps that it lacks.
//!
//! ```text
//! . a a a a .       a 3x3 filter with a pad of 1:
//! b c c c c d       five strips, and one tile for the four corners
//! b c c c c d
//! . e e e e .
//! ```

use std::ops::Range;

use conv_pack::Axis;

use super::operand::Addresses;
use crate::exec::output_box::OutputBox;
use crate::exec::scratch::Scratch;
use crate::kernel::bounds::{offset, part};
use crate::kernel::product::{RowTable, Segment, Strip};

/// The start and end of the taps along each axis.
pub type Zone = [[usize; 2]; 3];

/// Blocks that agree in this have the same strips.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    extent: [usize; 4],
    /// Where the block starts along each axis in which it meets the padding.
    starts: [Option<usize>; 3],
    pixel_steps: [usize; 4],
}

/// The rows of one block, zone by zone. Their addresses and pixels count from those of the block's
/// first row.
pub struct Strips<'a> {
    table: RowTable<'a>,
    /// The zone of each row. Of a large zone, only the first row has its entry filled in.
    zones: &'a mut [Zone],
    /// The rows of the large zones, which come first.
    large_rows: usize,
    tile_rows: usize,
    shape: Option<Shape>,
}

/// Neighbouring outputs along one axis that have the same taps inside the input.
struct Run {
    outputs: Range<usize>,
    /// The start and the end of those taps.
    taps: [usize; 2],
}

/// Splits `outputs` into runs.
fn runs(axis: &Axis, mut outputs: Range<usize>) -> impl Iterator<Item = Run> {
    std::iter::from_fn(move || {
        let start = outputs.next()?;
        let taps = axis.taps(start);
        outputs.start = match taps.len() == axis.kernel {
            true => axis.outputs_reached(axis.kernel - 1).end.min(outputs.end),
            false => outputs
                .clone()
                .find(|&output| axis.taps(output) != taps)
                .unwrap_or(outputs.end),
        };
        Some(Run {
            outputs: start..outputs.start,
            taps: [taps.start, taps.end],
        })
    })
}

impl<'a> Strips<'a> {
    pub fn new(scratch: &mut Scratch<'a>, pixels: usize, tile_rows: usize) -> Strips<'a> {
        let table = RowTable::new(scratch.take(pixels), scratch.take(pixels), tile_rows);
        Strips {
            table,
            zones: scratch.take(pixels),
            large_rows: 0,
            tile_rows,
            shape: None,
        }
    }

    /// Lists the rows of a block whose outputs lie `pixel_steps` apart, unless the last one had the
    /// same.
    pub fn arrange(
        &mut self,
        axes: &[Axis; 3],
        block: &OutputBox,
        addresses: &Addresses,
        pixel_steps: [usize; 4],
    ) {
        let start = |index: usize| {
            let outputs = &block.along[index];
            let axis = &axes[index];
            let reach = axis.position(outputs.end - 1, axis.kernel - 1);
            (axis.position(outputs.start, 0) < 0 || reach >= axis.input as isize)
                .then_some(outputs.start)
        };
        let shape = Shape {
            extent: block.extent(),
            starts: [0, 1, 2].map(start),
            pixel_steps,
        };
        if self.shape.replace(shape) == Some(shape) {
            return;
        }
        self.table.clear(shape.extent, pixel_steps);
        self.push_zones(axes, block, addresses, true);
        self.large_rows = self.table.row_count();
        self.push_zones(axes, block, addresses, false);
        let small_rows = self.table.row_count() - self.large_rows;
        let tiles = small_rows.div_ceil(self.tile_rows);
        (0..tiles).for_each(|tile| self.table.cut(part(small_rows, tiles, tile).len()));
    }

    fn push_zones(
        &mut self,
        axes: &[Axis; 3],
        block: &OutputBox,
        addresses: &Addresses,
        large: bool,
    ) {
        let [depths, heights, widths] = &block.along;
        for Run {
            outputs: zs,
            taps: z_taps,
        } in runs(&axes[0], depths.clone())
        {
            for Run {
                outputs: ys,
                taps: y_taps,
            } in runs(&axes[1], heights.clone())
            {
                for Run {
                    outputs: xs,
                    taps: x_taps,
                } in runs(&axes[2], widths.clone())
                {
                    let rows = block.images.len() * zs.len() * ys.len() * xs.len();
                    if (2 * rows > self.tile_rows) != large {
                        continue;
                    }
                    self.zones[self.table.row_count()..][..if large { 1 } else { rows }]
                        .fill([z_taps, y_taps, x_taps]);
                    for image in 0..block.images.len() {
                        for z in zs.clone() {
                            for y in ys.clone() {
                                let place = [
                                    image,
                                    z - depths.start,
                                    y - heights.start,
                                    xs.start - widths.start,
                                ];
                                self.table.push_line(
                                    place,
                                    xs.len(),
                                    offset(place, addresses.row_steps),
                                    addresses.row_steps[3],
                                );
                            }
                        }
                    }
                    if large {
                        self.table.cut(rows);
                    }
                }
            }
        }
    }

    pub fn row_count(&self) -> usize {
        self.table.row_count()
    }

    /// Each strip with its zone, or with one for each row of its single tile.
    pub fn iter(&self) -> impl Iterator<Item = (Strip<'_>, &[Zone])> {
        self.table.strips().map(|strip| {
            let rows = strip.range();
            (
                strip,
                if rows.start < self.large_rows {
                    &self.zones[rows.start..][..1]
                } else {
                    &self.zones[rows]
                },
            )
        })
    }
}

/// Cuts a range of the depth into the segments that strips have to multiply.
pub struct Segmenter<'a> {
    pub kernel: [usize; 3],
    pub tap_words: usize,
    pub word_bytes: usize,
    /// Whether a tap that is padding for every row is left out.
    pub skips: bool,
    /// Room for as many segments as there are words in a range.
    pub segments: &'a mut [Segment],
}

impl Segmenter<'_> {
    pub fn cut(
        &mut self,
        zones: &[Zone],
        addresses: &Addresses,
        words: &Range<usize>,
    ) -> &[Segment] {
        let [_, height, width] = self.kernel;
        let outside = |axis: usize, tap: usize| {
            let lacks = |zone: &Zone| !(zone[axis][0]..zone[axis][1]).contains(&tap);
            match zones {
                [all] => u32::from(lacks(all)) * Segment::ALL_ROWS,
                _ => zones
                    .iter()
                    .rev()
                    .fold(0, |rows, zone| rows << 1 | u32::from(lacks(zone))),
            }
        };
        let every_row = if zones.len() == 1 {
            Segment::ALL_ROWS
        } else {
            (1 << zones.len()) - 1
        };
        let all_words = self.kernel.iter().product::<usize>() * self.tap_words;
        let taps = match words.len() == all_words {
            true => 0..self.kernel.iter().product(),
            false => words.start / self.tap_words..words.end.div_ceil(self.tap_words),
        };
        // Taps that lie side by side, and that no row lacks, are one segment.
        let [first_shared, end_shared] =
            match addresses.tap_steps[2] == self.word_bytes * self.tap_words {
                true => zones.iter().fold([0, width], |[first, end], zone| {
                    [first.max(zone[2][0]), end.min(zone[2][1])]
                }),
                false => [0; 2],
            };
        // The taps at either end of a line that every row lacks are skipped in one step.
        let [first_used, end_used] = zones.iter().fold([width, 0], |[first, end], zone| {
            [first.min(zone[2][0]), end.max(zone[2][1])]
        });
        let mut tap = taps.start;
        let mut count = 0_usize;
        let [mut z, mut y, mut x] = if tap == 0 {
            [0; 3]
        } else {
            [tap / width / height, tap / width % height, tap % width]
        };
        let mut padded_line = outside(0, z) | outside(1, y);
        while tap < taps.end {
            // The taps that are taken in one step, and a bit for each row that lacks them.
            let (together, padded_rows) = match (first_shared..end_shared).contains(&x) {
                _ if self.skips && (padded_line == every_row || x >= end_used) => {
                    (width - x, every_row)
                }
                _ if self.skips && x < first_used => (first_used - x, every_row),
                true => (end_shared - x, padded_line),
                false => (1, padded_line | outside(2, x)),
            };
            if padded_rows != every_row || !self.skips {
                let start = tap * self.tap_words;
                let depth = start.max(words.start);
                let end = words.end.min(start + together * self.tap_words);
                let input = offset([z, y, x], addresses.tap_steps)
                    .wrapping_add(self.word_bytes * (depth - start));
                Segment {
                    input,
                    depth,
                    words: (end - depth) as u32,
                    padded_rows,
                }
                .append_to(self.segments, &mut count, self.word_bytes);
            }
            tap += together;
            x += together;
            if x == width {
                [z, y, x] = if y + 1 == height {
                    [z + 1, 0, 0]
                } else {
                    [z, y + 1, 0]
                };
                padded_line = outside(0, z) | outside(1, y);
            }
        }
        &self.segments[..count]
    }
}

//! The checked entry to the depthwise kernel: it slides tiles along the lines of a block.

use std::ops::Range;

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Native, Visitor};
use conv_pack::{Axis, Format};

use super::image::{Image, PIXELS, Slide, Table};
use super::lanes::{BROADCAST, Groups, Lanes, PERMUTED, PLAIN, ZIPPED_LINES};
use super::stack::STACK_BYTES;
use super::tile::{SlideCall, SlidingTile};
use crate::kernel::bounds::{assert_holds, dense_steps, offset, whole_words};
use crate::kernel::finish::{Area, Sums};
use crate::kernel::word::{Bytes, Doubles, Floats, Shorts, Word};

/// The most lines that a column of tiles goes down before the next one starts.
pub const BAND: usize = 32;

type Kernel = unsafe fn(&SlideCall<'_>);

/// The kernel for one layer.
#[derive(Debug)]
pub struct Slider {
    cpu: Cpu,
    lanes: Lanes,
    kernel: Kernel,
    /// The taps along each axis of the image that the kernel is given, in which lines may be
    /// stacked.
    filter: [usize; 3],
    /// The slides of the filter's first line.
    slides: Vec<Slide>,
    /// The step from one tap of a slide to the next.
    tap_step: usize,
    /// The inputs that a tile reads for one line of the filter.
    line_inputs: usize,
    /// The most slides in one partial sum.
    slides_per_sum: usize,
}

/// Where a block's results go.
pub struct Target<'a> {
    /// One image, and the channels of whole vectors.
    pub area: &'a Area<'a>,
    /// A row for each pixel, for an area that the kernel cannot finish itself.
    pub sums: &'a mut [u8],
    pub pitch: usize,
}

/// The slides and the inputs that a [`Table`] needs room for.
pub struct TableSize {
    pub slides: usize,
    pub inputs: usize,
}

struct Lookup<'a>(&'a Lanes);

impl Visitor for Lookup<'_> {
    type Output = Kernel;

    fn visit<S: Native>(self, _: S) -> Kernel {
        let lanes = self.0;
        match (lanes.word, lanes.fetch()) {
            (Word::Float, PLAIN) if lanes.word_bytes == 8 => {
                SlidingTile::<Doubles, 8, PLAIN>::kernel::<S::Base>
            }
            (Word::Float, _) if lanes.word_bytes == 8 => {
                SlidingTile::<Doubles, 8, PERMUTED>::kernel::<S::Base>
            }
            (Word::Float, _) if const { !S::CPU.is_compact } && lanes.half.is_some() => {
                match lanes.half {
                    Some(Format::Bf16) => {
                        SlidingTile::<Floats, 2, PLAIN, false, true>::kernel::<S::Base>
                    }
                    _ => SlidingTile::<Floats, 2, PLAIN>::kernel::<S::Base>,
                }
            }
            (Word::Float, BROADCAST) => SlidingTile::<Floats, 4, BROADCAST>::kernel::<S::Base>,
            (Word::Float, PLAIN) => SlidingTile::<Floats, 4, PLAIN>::kernel::<S::Base>,
            (Word::Float, _) => SlidingTile::<Floats, 4, PERMUTED>::kernel::<S::Base>,
            (Word::Bytes, fetch) if const { S::CPU.byte_products.suit_all_weights() } => {
                match fetch {
                    BROADCAST => SlidingTile::<Bytes, 4, BROADCAST>::kernel::<S::Unfused>,
                    PLAIN if lanes.zipped => {
                        SlidingTile::<Bytes, 1, PLAIN, true>::kernel::<S::Unfused>
                    }
                    PLAIN => SlidingTile::<Bytes, 4, PLAIN>::kernel::<S::Unfused>,
                    _ if const { S::CPU.registers > 16 } && lanes.zipped => {
                        SlidingTile::<Bytes, 1, PERMUTED, true>::kernel::<S::Unfused>
                    }
                    _ => SlidingTile::<Bytes, 4, PERMUTED>::kernel::<S::Unfused>,
                }
            }
            (_, PLAIN) if lanes.stacked == 2 => {
                SlidingTile::<Shorts, 4, PLAIN>::kernel::<S::Unfused>
            }
            (_, PLAIN) => SlidingTile::<Shorts, 1, PLAIN>::kernel::<S::Unfused>,
            _ if lanes.word_channels == 2 => {
                SlidingTile::<Shorts, 2, PERMUTED>::kernel::<S::Unfused>
            }
            _ => SlidingTile::<Shorts, 1, PERMUTED>::kernel::<S::Unfused>,
        }
    }
}

impl Slider {
    /// Gives `None` if a group is wider than a vector. Floats are added up in partial sums of at
    /// most `most_terms` terms.
    pub fn new(cpu: Cpu, groups: Groups, most_terms: Option<usize>) -> Option<Slider> {
        let lanes = Lanes::of(cpu, groups)?;
        let [depth, height, width] = groups.axes.map(|axis| axis.kernel);
        let filter = [
            depth,
            if lanes.copies_stacks() {
                height.div_ceil(lanes.stacked)
            } else {
                height
            },
            width,
        ];
        let slides = Slide::of_line(&groups.axes[2]);
        let tap_step = Slide::tap_step(&groups.axes[2]);
        let line_inputs = slides.iter().map(Slide::inputs).sum();
        let slides_per_sum = most_terms.map_or(usize::MAX, |terms| {
            (terms / (Slide::MAX_TAPS * lanes.words)).max(1)
        });
        Some(Slider {
            cpu,
            kernel: cpu.visit(Lookup(&lanes)),
            lanes,
            filter,
            slides,
            tap_step,
            line_inputs,
            slides_per_sum,
        })
    }

    pub fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    pub fn table_size(&self) -> TableSize {
        let lines = self.filter[0] * self.filter[1];
        TableSize {
            slides: lines * self.slides.len(),
            inputs: lines * self.line_inputs + Slide::MAX_INPUTS,
        }
    }

    /// Convolves an image for some vectors, whose weights are `[vector][row][lane]` from the first
    /// of them on.
    pub fn convolve(
        &self,
        image: &Image<'_>,
        weights: &[u8],
        vectors: Range<usize>,
        table: &mut Table<'_>,
        to: Target<'_>,
    ) {
        let lanes = &self.lanes;
        let [deep, down, across] = [0, 1, 2].map(|axis| image.stored(axis));
        let area = to.area;
        assert!(
            image.axes.map(|axis| axis.kernel) == self.filter && !(lanes.zipped && table.skips)
        );
        assert!(vectors.start < vectors.end && vectors.end <= lanes.vectors);
        assert_holds(
            whole_words(weights, self.cpu.word_bytes),
            [vectors.len(), lanes.rows],
            [lanes.rows.saturating_mul(lanes.lanes), lanes.lanes],
            lanes.lanes,
        );
        let words = match lanes.copies_stacks() {
            true => vectors.start * lanes.lanes..vectors.end * lanes.lanes,
            false => lanes.loaded(&vectors),
        };
        let word_bytes = if lanes.copies_stacks() {
            STACK_BYTES
        } else {
            lanes.word_bytes
        };
        image.assert_holds(words.len().saturating_mul(word_bytes));
        assert!(area.extent() == [1, deep.output, down.output, across.output]);
        let before_last = (vectors.len() - 1) * lanes.columns;
        assert!(before_last < area.channels() && area.channels() <= before_last + lanes.columns);
        // Any other epilogue is faster on the whole block than tile by tile.
        let is_integer = lanes.word != Word::Float;
        let sink = area
            .takes_tiles()
            .then(|| area.sink(is_integer))
            .filter(|sink| match lanes.half {
                Some(format) => sink.takes_halves(format == Format::Bf16),
                None => sink.finishes_in_registers(is_integer),
            });
        assert!(sink.is_none_or(|sink| sink.cpu == self.cpu));
        let steps = if sink.is_some() {
            area.steps()
        } else {
            dense_steps(area.extent(), to.pitch)
        };
        if sink.is_none() {
            assert_holds(
                whole_words(to.sums, self.cpu.word_bytes),
                area.extent(),
                steps,
                before_last + lanes.lanes,
            );
        }

        let inside =
            |axis: &Axis| axis.outputs_reached(0).start..axis.outputs_reached(axis.kernel - 1).end;
        let inner_lines = inside(&down);
        let inner_columns = inside(&across);
        // Lines that meet no padding above or below share a table.
        let band_from = |y: usize| {
            y..if inner_lines.contains(&y) {
                inner_lines.end.min(y + BAND)
            } else {
                y + 1
            }
        };
        let bands = std::iter::successors(Some(band_from(0)), |band| {
            (band.end < down.output).then(|| band_from(band.end))
        });
        let sums = CursorMut::from(&mut *to.sums);
        for (z, band) in (0..deep.output).flat_map(|z| bands.clone().map(move |band| (z, band))) {
            let ends = [
                down.position(band.start, 0),
                down.position(band.end - 1, down.kernel - 1),
            ];
            assert!(band.len() == 1 || ends.iter().all(|&end| (end as usize) < down.input));
            let mut x = 0;
            while x < across.output {
                let listed = table.fill(image, &self.slides, [z, band.start, x]);
                // The tiles of a line that meet no padding at all share a table too.
                let starts_in_padding = listed.has_padded_lines || x < inner_columns.start;
                let tiles = if starts_in_padding {
                    1
                } else {
                    (inner_columns.end.saturating_sub(x) / PIXELS).max(1)
                };
                let slides = if lanes.zipped {
                    listed.slides / ZIPPED_LINES
                } else {
                    listed.slides
                };
                assert!(tiles == 1 || self.stays_inside(&across, x, tiles));
                let call = SlideCall {
                    lanes,
                    weights: Cursor::from(weights),
                    first_word: words.start,
                    vectors: vectors.clone(),
                    slides: &table.slides[..slides],
                    slides_per_sum: self.slides_per_sum,
                    tap_step: self.tap_step,
                    inputs: CursorMut::from(&mut *table.inputs),
                    input_count: listed.inputs,
                    line_inputs: self.line_inputs,
                    image: image.data,
                    padding: image.padding,
                    lines: band.len(),
                    tiles,
                    line_bytes: down.stride.wrapping_mul(image.steps[1]),
                    tile_bytes: across
                        .stride
                        .wrapping_mul(PIXELS)
                        .wrapping_mul(image.steps[2]),
                    outputs: PIXELS.min(across.output - x),
                    may_overlap: sink.is_some_and(|sink| !sink.accumulates()),
                    sink,
                    channels: area.channels(),
                    sums,
                    first: offset([0, z, band.start, x], steps),
                    line_step: steps[2],
                    output_step: steps[3],
                };
                // SAFETY: the kernel is the one for these lanes on a detected CPU, the table points
                // at pixels of the image or at its padding, and all else was checked above.
                unsafe { (self.kernel)(&call) };
                x += tiles * PIXELS;
            }
        }
        if sink.is_none() {
            area.finish(Sums::new(to.sums, steps));
        }
    }

    /// Whether every slide of `tiles` tiles from output `x` on reads the image and no padding.
    #[inline]
    fn stays_inside(&self, across: &Axis, x: usize, tiles: usize) -> bool {
        self.slides.iter().all(|slide| {
            let reach = ((tiles - 1) * PIXELS + slide.inputs() - 1).saturating_mul(across.stride);
            (across.position(x, slide.first) as usize).saturating_add(reach) < across.input
        })
    }
}

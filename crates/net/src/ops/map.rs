//! Arithmetic on whole tensors: a series of *stages* that each pixel goes through, in one pass over
//! memory.
//!
//! A *tile* of pixels is loaded, goes through the stages while it lies in the first cache, and is
//! stored. Numbers that belong to channels are repeated into a *pattern* of several pixels, so that
//! every stage is a flat loop, however few channels there are.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use conv_gemm::{Activation, Result, Stretch, Workspace, bf16, f16};
use conv_pack::Format;

use super::numbers::{Real, Stored, block, clamped, for_each_block, vectorized};
use super::view::{CYCLES_PER_ELEMENT, Operator, Storages, View};
use crate::graph::node::{Affine, Clamp, Curve, per_channel};

/// A pattern has at least this many elements, and a tile about so many.
const PATTERN_LEN: usize = 256;
const TILE_LEN: usize = 2048;
/// The sums of a layer norm are taken in this many lanes, on every CPU.
const LANES: usize = 16;

/// One operation of a [`Map`]. A `usize` in it is the number of one of the map's operands.
#[derive(Clone, Debug)]
pub enum Stage {
    Affine(Affine),
    Curve(Curve),
    Clamp(Clamp),
    Add(usize),
    Multiply(usize),
    /// Normalizes the channels of each pixel, with this epsilon.
    LayerNorm(f64),
    /// `(x - mean) * factor`, and then the affine map. The operand has a mean and a factor for each
    /// image and channel.
    Normalize {
        operand: usize,
        affine: Affine,
    },
}

/// A [`Stage`] with its numbers as patterns.
enum Planned<R> {
    Affine {
        scale: Vec<R>,
        shift: Vec<R>,
    },
    Activation {
        activation: Activation,
        value: f64,
    },
    Slopes(Vec<R>),
    Clamp {
        low: R,
        high: R,
    },
    Add(usize),
    Multiply(usize),
    LayerNorm(R),
    Normalize {
        operand: usize,
        scale: Vec<R>,
        shift: Vec<R>,
    },
}

pub struct Map<R> {
    stages: Vec<Planned<R>>,
    /// The first operand is what enters the stages. Each may have one pixel or one channel in place
    /// of the output's.
    operands: Vec<View>,
    output: View,
    /// Whether the first operand lies where the output does.
    is_in_place: bool,
    pattern_len: usize,
    tile_pixels: usize,
}

/// Some pixels of one image.
struct Tile {
    image: usize,
    /// The pixels, counted from the start of the batch.
    pixels: Range<usize>,
    /// Whether the task's tile before it lay in another image, or there was none.
    is_new_image: bool,
}

impl<R: Real> Map<R> {
    pub fn new(stages: &[Stage], operands: Vec<View>, output: View, is_in_place: bool) -> Map<R> {
        let pattern_pixels = PATTERN_LEN
            .div_ceil(output.channels)
            .min(output.batch * output.pixels)
            .max(1);
        let pattern_len = pattern_pixels * output.channels;
        let pattern = |numbers: &[f64]| per_channel(numbers, pattern_len).map(R::nearest).collect();
        let plan = |stage: &Stage| match *stage {
            Stage::Affine(Affine {
                ref scale,
                ref shift,
            }) => Planned::Affine {
                scale: pattern(scale),
                shift: pattern(shift),
            },
            Stage::Curve(Curve::Named(activation, value)) => {
                Planned::Activation { activation, value }
            }
            Stage::Curve(Curve::Slopes(ref slopes)) => Planned::Slopes(pattern(slopes)),
            Stage::Clamp(Clamp { low, high }) => Planned::Clamp {
                low: R::nearest(low),
                high: R::nearest(high),
            },
            Stage::Add(operand) => Planned::Add(operand),
            Stage::Multiply(operand) => Planned::Multiply(operand),
            Stage::LayerNorm(epsilon) => Planned::LayerNorm(R::nearest(epsilon)),
            Stage::Normalize {
                operand,
                affine:
                    Affine {
                        ref scale,
                        ref shift,
                    },
            } => Planned::Normalize {
                operand,
                scale: pattern(scale),
                shift: pattern(shift),
            },
        };
        let tile_pixels = (TILE_LEN / pattern_len).max(1) * pattern_pixels;
        Map {
            stages: stages.iter().map(plan).collect(),
            operands,
            output,
            is_in_place,
            pattern_len,
            tile_pixels,
        }
    }

    fn tile_len(&self) -> usize {
        self.tile_pixels * self.output.channels
    }

    fn run_task(&self, operands: &[&[u8]], stretch: Stretch<'_>) {
        let output = &self.output;
        let (own_tile, rooms) =
            cast_slice_mut::<u8, R>(stretch.scratch).split_at_mut(self.tile_len());
        let computes_in_output = output.is_dense() && output.format.bytes() == size_of::<R>();
        // Tiles may span images only if no operand has numbers for each image.
        let spans_images = self
            .operands
            .iter()
            .all(|view| view.pixels == output.pixels && view.channels <= output.channels);
        let mut rest = stretch.output;
        let mut start = stretch.units.start;
        while start < stretch.units.end {
            let image = start / output.pixels;
            let limit = if spans_images {
                usize::MAX
            } else {
                (image + 1) * output.pixels
            };
            let end = (start + self.tile_pixels).min(stretch.units.end).min(limit);
            let is_new_image = start == stretch.units.start || start == image * output.pixels;
            let tile = Tile {
                image,
                pixels: start..end,
                is_new_image,
            };
            let bytes = tile.pixels.len() * output.pitch * output.format.bytes();
            let target = rest
                .split_off_mut(..bytes)
                .expect("the tile lies in the stretch");
            let len = tile.pixels.len() * output.channels;
            let first = self.dense_operand(0, operands[0], &tile, len);
            if computes_in_output {
                let values = cast_slice_mut(target);
                if first.is_none() && !self.is_in_place {
                    self.load_operand(0, operands[0], &tile, values);
                }
                self.run_stages(
                    operands,
                    &tile,
                    Values {
                        unread: first,
                        values,
                    },
                    rooms,
                );
            } else if let Some(first) = first.filter(|_| self.stages.is_empty()) {
                store(output, first, target);
            } else {
                let values = &mut own_tile[..len];
                if self.is_in_place {
                    load(output, target, 0, values);
                } else if first.is_none() {
                    self.load_operand(0, operands[0], &tile, values);
                }
                self.run_stages(
                    operands,
                    &tile,
                    Values {
                        unread: first,
                        values,
                    },
                    rooms,
                );
                store(output, values, target);
            }
            start = end;
        }
    }

    /// Fills `values` with what an operand has for the tile's first pixels.
    fn load_operand(&self, operand: usize, storage: &[u8], tile: &Tile, values: &mut [R]) {
        let view = &self.operands[operand];
        let channels = self.output.channels;
        let is_single_pixel = view.pixels < self.output.pixels;
        let first = if is_single_pixel {
            tile.image
        } else {
            tile.pixels.start
        };
        let count = if is_single_pixel {
            1
        } else {
            values.len() / channels
        };
        load(view, storage, first, &mut values[..count * view.channels]);
        if view.channels < channels {
            // From the end, so that no value is overwritten before it is spread.
            for pixel in (0..count).rev() {
                let value = values[pixel];
                values[pixel * channels..][..channels].fill(value);
            }
        }
        for start in (count * channels..values.len()).step_by(channels) {
            values.copy_within(..channels, start);
        }
    }

    /// The `len` elements that an operand has for a tile, if they can be read where they lie.
    fn dense_operand<'a>(
        &self,
        operand: usize,
        storage: &'a [u8],
        tile: &Tile,
        len: usize,
    ) -> Option<&'a [R]> {
        let view = &self.operands[operand];
        let is_whole = view.channels == self.output.channels && view.pixels == self.output.pixels;
        let is_readable = is_whole
            && view.is_dense()
            && view.format.bytes() == size_of::<R>()
            && !storage.is_empty();
        is_readable.then(|| &cast_slice(storage)[tile.pixels.start * view.channels..][..len])
    }

    /// What an operand has for the `len` elements of a tile, or a pattern of it. `room` keeps a
    /// pattern for the next tile.
    fn operand<'a>(
        &self,
        operand: usize,
        storage: &'a [u8],
        tile: &Tile,
        len: usize,
        room: &'a mut [R],
    ) -> &'a [R] {
        let view = &self.operands[operand];
        if view.pixels < self.output.pixels {
            let pattern = &mut room[..self.pattern_len];
            if tile.is_new_image {
                self.load_operand(operand, storage, tile, pattern);
            }
            return pattern;
        }
        if let Some(dense) = self.dense_operand(operand, storage, tile, len) {
            return dense;
        }
        self.load_operand(operand, storage, tile, &mut room[..len]);
        &room[..len]
    }

    /// The scratch of each operand after the first: a tile, or two patterns.
    fn room_len(&self) -> usize {
        self.tile_len().max(2 * self.pattern_len)
    }

    fn run_stages(
        &self,
        operands: &[&[u8]],
        tile: &Tile,
        mut values: Values<'_, R>,
        rooms: &mut [R],
    ) {
        let len = values.values.len();
        let room_of = |operand: usize| (operand - 1) * self.room_len()..operand * self.room_len();
        let channels = self.output.channels;
        for stage in &self.stages {
            match *stage {
                Planned::Affine {
                    ref scale,
                    ref shift,
                } => values.update([scale, shift], |x, [scale, shift]| x * scale + shift),
                Planned::Activation { activation, value } => {
                    R::activate(values.read(), activation, value)
                }
                Planned::Slopes(ref slopes) => {
                    values.update(
                        [slopes],
                        |x, [slope]| if x < R::zero() { x * slope } else { x },
                    )
                }
                Planned::Clamp { low, high } => {
                    values.update([], move |x, []| clamped(x, low, high))
                }
                Planned::Add(index) => {
                    let other = self.operand(
                        index,
                        operands[index],
                        tile,
                        len,
                        &mut rooms[room_of(index)],
                    );
                    values.update([other], |x, [other]| x + other)
                }
                Planned::Multiply(index) => {
                    let other = self.operand(
                        index,
                        operands[index],
                        tile,
                        len,
                        &mut rooms[room_of(index)],
                    );
                    values.update([other], |x, [other]| x * other)
                }
                Planned::LayerNorm(epsilon) => normalize_pixels(values.read(), channels, epsilon),
                Planned::Normalize {
                    operand,
                    ref scale,
                    ref shift,
                } => {
                    let (means, factors) = rooms[room_of(operand)].split_at_mut(self.pattern_len);
                    if tile.is_new_image {
                        let pairs = &cast_slice::<u8, [R; 2]>(operands[operand])
                            [tile.image * channels..][..channels];
                        for (index, &[mean, factor]) in
                            pairs.iter().cycle().take(self.pattern_len).enumerate()
                        {
                            means[index] = mean;
                            factors[index] = factor * scale[index];
                        }
                    }
                    values.update([means, factors, shift], |x, [mean, factor, shift]| {
                        (x - mean) * factor + shift
                    })
                }
            }
        }
        values.read();
    }
}

impl<R: Real> Operator for Map<R> {
    fn run(&self, storages: Storages<'_>, workspace: &mut Workspace) -> Result<()> {
        let passes = 2 + self.stages.len();
        let scratch_len = self.tile_len() + (self.operands.len() - 1) * self.room_len();
        let work = self
            .output
            .by_pixels((passes * self.output.len()) as f64 * CYCLES_PER_ELEMENT);
        let operands = storages.operands;
        workspace.spread(
            storages.output,
            work.scratch_bytes(scratch_len * size_of::<R>()),
            &|stretch| self.run_task(&operands, stretch),
        )
    }
}

/// A tile on its way through the stages.
struct Values<'a, R> {
    /// The first operand, until a stage has read it. That spares a copy.
    unread: Option<&'a [R]>,
    values: &'a mut [R],
}

impl<R: Real> Values<'_, R> {
    fn read(&mut self) -> &mut [R] {
        if let Some(unread) = self.unread.take() {
            self.values.copy_from_slice(unread);
        }
        self.values
    }

    /// Replaces each value by a function of it and of its numbers in some patterns. The first
    /// pattern tells their length.
    fn update<const N: usize>(&mut self, patterns: [&[R]; N], function: impl Fn(R, [R; N]) -> R) {
        let period = patterns
            .first()
            .map_or(self.values.len(), |pattern| pattern.len());
        let unread = self.unread.take();
        let values = &mut *self.values;
        vectorized(
            #[inline(always)]
            move || {
                for (index, values) in values.chunks_mut(period).enumerate() {
                    let unread = unread.map(|unread| &unread[index * period..]);
                    for_each_block!(values.len(), [32], false, |first, WIDTH| {
                        let mut results: [R; WIDTH] = *block(unread.unwrap_or(values), first);
                        let blocks: [&[R; WIDTH]; N] =
                            std::array::from_fn(|pattern| block(patterns[pattern], first));
                        for (lane, result) in results.iter_mut().enumerate() {
                            *result = function(
                                *result,
                                std::array::from_fn(|pattern| blocks[pattern][lane]),
                            );
                        }
                        values[first..][..WIDTH].copy_from_slice(&results);
                    });
                }
            },
        )
    }
}

/// Brings each pixel to a mean of 0 and a variance of 1.
fn normalize_pixels<R: Real>(values: &mut [R], channels: usize, epsilon: R) {
    let share = R::nearest(1.0 / channels as f64);
    vectorized(
        #[inline(always)]
        move || {
            for pixel in values.chunks_mut(channels) {
                // Differences from a first value keep their digits where the mean is far above the
                // spread.
                let origin = pixel[0];
                let mean = sum_of(pixel, |value| value - origin) * share;
                let variance = sum_of(pixel, |value| (value - origin - mean).powi(2)) * share;
                let factor = (variance + epsilon).sqrt().recip();
                pixel
                    .iter_mut()
                    .for_each(|value| *value = (*value - origin - mean) * factor);
            }
        },
    )
}

#[inline(always)]
fn sum_of<R: Real>(values: &[R], term: impl Fn(R) -> R) -> R {
    let (blocks, rest) = values.as_chunks::<LANES>();
    let mut sums = [R::zero(); LANES];
    for block in blocks {
        for (sum, &value) in sums.iter_mut().zip(block) {
            *sum += term(value);
        }
    }
    // Hidden from the compiler, which would otherwise cut the loop above into the narrow vectors of
    // the sum below.
    let sums = std::hint::black_box(sums);
    let quarters: [R; 4] = std::array::from_fn(|lane| {
        (sums[lane] + sums[lane + 8]) + (sums[lane + 4] + sums[lane + 12])
    });
    let total = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
    rest.iter().fold(total, |total, &value| total + term(value))
}

/// Fills `values` with whole pixels of a tensor, from pixel `first` of its storage on.
fn load<R: Real>(view: &View, storage: &[u8], first: usize, values: &mut [R]) {
    fn widen<T: Stored<R>, R: Real>(view: &View, storage: &[u8], first: usize, values: &mut [R]) {
        let elements = &view.elements::<T>(storage)[first * view.pitch..];
        let line = if view.is_dense() {
            values.len()
        } else {
            view.channels
        };
        convert(
            elements
                .chunks(view.pitch.max(line))
                .zip(values.chunks_mut(line)),
            T::widen,
        )
    }
    match view.format {
        Format::F64 => widen::<f64, f64>(view, storage, first, cast_slice_mut(values)),
        Format::F16 => widen::<f16, f32>(view, storage, first, cast_slice_mut(values)),
        Format::Bf16 => widen::<bf16, f32>(view, storage, first, cast_slice_mut(values)),
        Format::U8 => widen::<u8, f32>(view, storage, first, cast_slice_mut(values)),
        _ => widen::<f32, f32>(view, storage, first, cast_slice_mut(values)),
    }
}

/// Writes `values` to the first pixels of a tensor.
fn store<R: Real>(view: &View, values: &[R], storage: &mut [u8]) {
    fn narrow<T: Stored<R>, R: Real>(view: &View, values: &[R], storage: &mut [u8]) {
        let elements = &mut cast_slice_mut::<u8, T>(storage)[view.first..];
        let line = if view.is_dense() {
            values.len()
        } else {
            view.channels
        };
        convert(
            values
                .chunks(line)
                .zip(elements.chunks_mut(view.pitch.max(line))),
            T::narrow,
        )
    }
    match view.format {
        Format::F64 => narrow::<f64, f64>(view, cast_slice(values), storage),
        Format::F16 => narrow::<f16, f32>(view, cast_slice(values), storage),
        Format::Bf16 => narrow::<bf16, f32>(view, cast_slice(values), storage),
        Format::U8 => narrow::<u8, f32>(view, cast_slice(values), storage),
        _ => narrow::<f32, f32>(view, cast_slice(values), storage),
    }
}

/// Converts as many elements as both lines of each pair have.
fn convert<'a, A: Copy + 'a, B: 'a>(
    lines: impl Iterator<Item = (&'a [A], &'a mut [B])>,
    function: impl Fn(A) -> B,
) {
    vectorized(
        #[inline(always)]
        move || {
            for (from, to) in lines {
                for_each_block!(from.len().min(to.len()), [32], true, |first, WIDTH| {
                    let block: [A; WIDTH] = *block(from, first);
                    to[first..][..WIDTH]
                        .iter_mut()
                        .zip(block)
                        .for_each(|(to, from)| *to = function(from));
                });
            }
        },
    )
}

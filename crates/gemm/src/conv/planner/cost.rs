//! The cost model: the cycles of one core for a batch, by each algorithm.
//!
//! It counts multiplications with the waste in tiles and vectors, transforms, copies, and the weights, which are taken
//! to arrive cold as they do in a network. It never sees a clock, a cache size or the threads, so the same layer gives
//! the same bits everywhere. The constants are a least-squares fit to timings of random layers on AVX2. Other
//! instruction sets differ in their lanes, their kernels' shapes, and a few factors fitted on AVX-512.

use conv_pack::axis::Axis;
use conv_pack::{Format, Isa, Layout};

use super::Choice;
use crate::conv::Problem;
use crate::conv::direct::Direct;
use crate::conv::groups::{Groups, Lanes, PIXELS};
use crate::conv::transform::{Fft, Tiling, Winograd};
use crate::kernel::{Kernels, Operands};

/// One multiplication of vectors in the product.
const MULTIPLY: f64 = 0.6;
/// The bytes of weights that arrive in a cycle, from memory and from the last cache.
const MEMORY_BYTES: f64 = 3.0;
const CACHE_BYTES: f64 = 6.0;
/// With 16 lanes: how much faster weights arrive, and what a vector of Winograd's transforms costs.
const WIDE_READING: f64 = 1.75;
const WIDE_TRANSFORM: f64 = 0.8;
/// Weights up to this size stay in the last cache from one block to the next.
const CACHED_BYTES: f64 = 12e6;
/// Starting the product for one position of a block of tiles.
const CALL: f64 = 160.0;

/// The sizes of one image's problem.
#[derive(Clone, Copy)]
pub struct Model<'a> {
    problem: &'a Problem,
    batch: f64,
    lanes: f64,
    groups: f64,
    channels: f64,
    filters: f64,
    /// The pixels that are read, and those that are written.
    inputs: f64,
    outputs: f64,
    /// The product for one row and one word of depth.
    row: f64,
}

impl Model<'_> {
    pub fn new(problem: &Problem, batch: usize) -> Model<'_> {
        let (kernels, outputs) = (Kernels::of(problem.isa, Operands::Floats), problem.output_pixels() as f64);
        Model {
            problem,
            batch: batch as f64,
            lanes: kernels.lanes as f64,
            groups: problem.groups as f64,
            channels: problem.channels as f64,
            filters: problem.filters as f64,
            inputs: (problem.input_pixels() as f64).min(outputs * problem.taps() as f64),
            outputs,
            row: MULTIPLY * kernels.cost(problem.filters, kernels.shape(problem.filters).vectors),
        }
    }

    pub fn cycles(&self, choice: Choice) -> f64 {
        let weights = choice.weight_bytes(self.problem);
        match choice {
            Choice::Gemm | Choice::DirectChannels => self.product(weights),
            Choice::Planar => self.planar(weights),
            Choice::DirectPixels => self.batch * self.pixels_in_lanes(),
            Choice::DirectGroups => self.batch * self.groups_in_lanes(),
            Choice::Winograd(size) => self.winograd(&Tiling::new(self.problem, [size; 2]), weights),
            Choice::Fft(size) => self.fft(&Tiling::new(self.problem, size), weights),
        }
    }

    fn if_wide(&self, factor: f64) -> f64 {
        if self.lanes > 8.0 { factor } else { 1.0 }
    }

    /// One image's products for the whole batch, while the weights are read for each block. The two overlap, but not
    /// perfectly.
    fn with_weights(&self, products: f64, bytes: f64, blocks: f64) -> f64 {
        let again = if bytes <= CACHED_BYTES { CACHE_BYTES } else { MEMORY_BYTES };
        let reading = (bytes / MEMORY_BYTES + (blocks - 1.0).max(0.0) * bytes / again) / self.if_wide(WIDE_READING);
        let products = self.batch * products;
        (products * products + reading * reading).sqrt()
    }

    /// The taps of an average output that lie inside the image, along one axis.
    fn taps_inside(&self, axis: usize) -> f64 {
        let axis = &self.problem.axes[axis];
        (0..axis.kernel).map(|tap| axis.outputs_reached(tap).len() as f64).sum::<f64>() / axis.output as f64
    }

    /// The same over all axes. Skipping costs `lost` of what it saves, unless a dilation makes the regions wide.
    fn taps(&self, lost: f64) -> f64 {
        let [_, height, width] = [0, 1, 2].map(|axis| self.taps_inside(axis));
        let [_, down, across] = &self.problem.axes;
        let (skipped, dilation) = ((down.kernel * across.kernel) as f64 - height * width, across.dilation as f64);
        self.taps_inside(0) * (height * width + skipped * lost / dilation)
    }

    fn vectors(&self, channels: f64) -> f64 {
        (channels / self.lanes).ceil()
    }

    /// Getting each input into channels-last f32 `times` over, and each output out of it.
    fn copies(&self, times: f64) -> f64 {
        let [channels, filters] = [self.channels, self.filters].map(|count| self.vectors(count));
        let [input, output] = match self.problem {
            Problem { layout: Layout::Nchw, axes, .. } => {
                // The sheets of a dilated transform are gathered element by element.
                let gather = if times > 1.0 && axes[2].dilation > 1 { 2.7 * self.channels } else { 0.0 };
                let output = if self.groups * self.filters > 1.0 { filters * self.lanes } else { 0.0 };
                [(0.3 * channels * self.lanes).min(1.3 * self.channels) + gather, output]
            }
            Problem { input: Format::F32, .. } => [0.0; 2],
            _ => [1.5 * channels, 2.0 * filters],
        };
        self.groups * (times * self.inputs * input + self.outputs * output)
    }

    /// The multiplications for all channels of one tap, if integers fit bytes or need 16 bits.
    fn steps(&self, bytes: bool) -> f64 {
        match self.problem.isa {
            _ if !self.problem.is_integer() => self.channels,
            Isa::Avx512Vnni if bytes => (self.channels / 4.0).ceil(),
            // Its additions share their two ports with the multiplications.
            Isa::Avx512 => 2.0 * (self.channels / 2.0).ceil(),
            _ => (self.channels / 2.0).ceil(),
        }
    }

    fn product(&self, weights: f64) -> f64 {
        let (problem, taps) = (self.problem, self.taps(0.7));
        let joined = problem.axes[2].dilation == 1 && (problem.groups == 1 || problem.layout == Layout::Nchw);
        let segments = if joined { taps / self.taps_inside(2).max(1.0) } else { taps };
        let ragged = if self.filters % self.lanes == 0.0 { 0.0 } else { 10.0 };
        let im2col =
            if problem.isa == Isa::Portable && !problem.is_integer() { taps * (self.channels + 4.0) } else { 0.0 };
        let pixel = self.row * (taps * self.steps(true) + segments + 3.0) + ragged + im2col + 14.0;
        let copies = self.copies(if problem.channels == 1 && problem.input == Format::F32 { 0.0 } else { 1.0 });
        self.with_weights(self.groups * (self.outputs * pixel + 1300.0), weights, 1.0) + self.batch * copies
    }

    fn planar(&self, weights: f64) -> f64 {
        let (kernels, pixels) = (Kernels::of(self.problem.isa, Operands::Floats), self.problem.output_pixels());
        let row = MULTIPLY * kernels.cost(pixels, kernels.shape(pixels).vectors);
        // Few filters wait for their own sums, a deep panel leaves the first cache, and nothing hides the copies.
        let products = row * self.filters.max(3.0) * (self.channels + 4.0) * (1.0 + self.channels / 4000.0);
        let copy = 3.0 * self.vectors(self.outputs) * self.channels;
        self.batch * self.groups * (products + copy + 1300.0) + self.with_weights(0.0, weights, 1.0)
    }

    fn pixels_in_lanes(&self) -> f64 {
        let (problem, [filters, lines]) = (self.problem, Direct::tile(self.problem));
        let ([planes, height, width], [deep, down, across]) = (problem.output_size(), &problem.axes);
        let lines = planes as f64 * height.next_multiple_of(lines) as f64;
        // A tile of one vector waits for its own sums, and a tile of several lines is not full at their edges.
        let sums = lines * self.vectors(width as f64).max(1.6) * problem.filters.next_multiple_of(filters) as f64;
        let edges = if filters < 4 { 0.1 + 3.3 / down.kernel as f64 } else { 0.0 };
        let per_sum = problem.taps() as f64 * (MULTIPLY + edges + 1.3 / across.kernel as f64) + 3.0;

        let reach = |axis: &Axis, outputs: usize| {
            outputs as f64 * axis.stride.min(axis.kernel) as f64
                + (axis.kernel - 1) as f64 * outputs.min(axis.dilation) as f64
        };
        let planar = |channels: usize| problem.layout == Layout::Nchw || problem.groups * channels == 1;
        let per_input = if planar(problem.channels) && across.stride <= 2 { 2.0 / self.lanes } else { 1.5 };
        let per_output = if planar(problem.filters) && problem.grid.steps[2] == 1 { 2.0 / self.lanes } else { 3.0 };
        let copied = planes as f64 * deep.kernel as f64 * reach(down, height.min(32)) * (height as f64 / 32.0).max(1.0);
        let copy = copied * (110.0 * across.stride.min(across.kernel) as f64 + per_input * reach(across, width));
        let finish = self.filters * (80.0 * lines + per_output * self.outputs);
        self.groups * (self.channels * (sums * per_sum + copy * (self.filters / 16.0).ceil()) + finish)
    }

    fn groups_in_lanes(&self) -> f64 {
        let (problem, [planes, height, width]) = (self.problem, self.problem.output_size());
        let Some(lanes) = Lanes::of(problem, true) else { return f64::INFINITY };
        let (slides, _) = Groups::slides(&problem.axes[2]);
        let loads = slides.iter().map(|slide| slide.inputs() + slide.taps).sum::<usize>() as f64;
        let (words, emulated) = (lanes.words as f64, problem.is_integer() && problem.isa != Isa::Avx512Vnni);
        // Where registers allow, the words of a group share their loads.
        let (multiply, loaded) = if emulated { (1.7 * MULTIPLY, words) } else { (MULTIPLY, 0.6 + 0.4 * words) };
        let line = multiply * words * (PIXELS * problem.axes[2].kernel) as f64 + 0.3 * loaded * loads;
        let (lines, stacking) = match lanes.stacked {
            1 => (self.taps_inside(0) * self.taps_inside(1), 0.0),
            _ if lanes.zipped => (1.5, 0.0),
            stacked => (problem.axes[1].kernel.div_ceil(stacked) as f64, 3.0),
        };
        let tile = lines * line + (5.0 + stacking) * PIXELS as f64;
        let joined =
            Model { groups: 1.0, channels: self.groups * self.channels, filters: self.groups * self.filters, ..*self };
        planes as f64 * height as f64 * width.div_ceil(PIXELS) as f64 * lanes.vectors as f64 * tile + joined.copies(1.0)
    }

    /// The product for a row among few, which cannot hide the loading of the weights.
    fn row_among(&self, rows: f64) -> f64 {
        self.row * (3.3 / rows).max(1.0)
    }

    fn winograd(&self, tiling: &Tiling, weights: f64) -> f64 {
        let tiles = tiling.used_per_plane() as f64 * self.problem.axes[0].output as f64;
        let (size, depth) = (tiling.size[0] as f64, self.taps_inside(0));
        let (positions, blocks) = (size * size, (self.batch * tiles / Winograd::block(tiling)[0] as f64).max(1.0));
        let products = tiles * positions * depth * self.row_among(self.batch * tiles) * (self.steps(false) + 3.0);
        let vectors =
            depth * (self.vectors(Winograd::pixel_words(self.problem) as f64) + 0.5) + 1.1 * self.vectors(self.filters);
        let transforms = self.batch * tiles * positions * (0.5 + 1.1 * size) * vectors * self.if_wide(WIDE_TRANSFORM);
        self.with_weights(self.groups * products, weights, blocks)
            + self.groups * (transforms + blocks * positions * depth * CALL)
            + self.batch * self.copies(size / (size - 2.0))
    }

    fn fft(&self, tiling: &Tiling, weights: f64) -> f64 {
        let tiles = tiling.used_per_plane() as f64 * self.problem.axes[0].output as f64;
        let (frequencies, [height, width]) = (Fft::frequencies(tiling.size) as f64, tiling.size);
        let block = (Fft::block(tiling) as f64).min(self.batch * tiles);
        let blocks = self.batch * tiles / block;
        let products = tiles * frequencies * 2.0 * self.row_among(2.0 * block) * (2.0 * self.channels + 4.0);

        // The larger a block's spectra, the further from the core they lie.
        let spectra = 8.0 * block * frequencies * self.vectors(self.channels.max(self.filters.min(256.0))) * self.lanes;
        let per_frequency =
            (18.0 + 1.1 * f64::from((height * width).ilog2())) * (1.0 + 2.2 * spectra / (spectra + 2e6));
        // These transforms move as many bytes as they add, so wider vectors gain less than their lanes.
        let vectors = (self.vectors(self.channels) + 0.8 * self.vectors(self.filters)) * self.if_wide(1.4);
        let lines = (height + width) as f64 * ((self.channels / 32.0).ceil() + (self.filters / 32.0).ceil());
        let transforms = self.batch * tiles * (frequencies * per_frequency * vectors + 65.0 * lines);
        let cycles = self.with_weights(self.groups * products, weights, blocks)
            + self.groups * (transforms + blocks * frequencies * CALL)
            + self.batch * self.copies((tiles * (height * width) as f64 / self.inputs).max(1.0));
        // Few tiles share out badly, however many threads there are.
        cycles * (1.0 + 0.3 / (self.groups * self.batch * tiles))
    }
}

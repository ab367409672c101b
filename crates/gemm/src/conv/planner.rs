//! Chooses an algorithm and its tile by a model of its cycles on one core.
//!
//! The model sees the shape of one image, the expected batch and the instruction set. It never sees a clock, a cache
//! size or the threads, so the same layer gives the same bits everywhere. Weights are taken to arrive cold, as they do
//! in a network, once for each expected batch.

use std::fmt;

use conv_pack::simd::lanes;
use conv_pack::{Error, Format, Isa, Layout, Result};

use super::direct::Direct;
use super::filters::Filters;
use super::gemm::{GroupShape, tune};
use super::transform::{Fft, Tiling, Winograd};
use super::{Algorithm, Gemm, Layer, Method, Problem};
use crate::kernel::{Kernels, Operands};

/// What a transform may add to the error, over `max|x| * sum|w|`.
const TRANSFORM_ERROR: f64 = 5e-6;
const MAX_TRANSFORMED_BYTES: f64 = (256 << 20) as f64;
/// Weights up to this size stay in the last cache from one block to the next.
const CACHED_BYTES: f64 = 12e6;
/// What one core reads in a cycle, from memory and from the last cache.
const MEMORY_BYTES: f64 = 5.0;
const CACHE_BYTES: f64 = 16.0;

/// One way to compute a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Gemm,
    /// The product's tile is the best direct kernel for many filters too: it broadcasts the input from where it lies.
    DirectChannels,
    DirectPixels,
    DirectGroups,
    /// With the size of a tile's input.
    Winograd(usize),
    Fft([usize; 2]),
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Choice::Gemm => write!(f, "gemm"),
            Choice::DirectChannels => write!(f, "direct channels"),
            Choice::DirectPixels => write!(f, "direct pixels"),
            Choice::DirectGroups => write!(f, "direct groups"),
            Choice::Winograd(size) => write!(f, "winograd F({0}x{0})", size - 2),
            Choice::Fft([height, width]) => write!(f, "fft {height}x{width}"),
        }
    }
}

pub fn choose(layer: &Layer, parts: &[(Problem, Filters<'_>)]) -> Result<Choice> {
    let plain = [Choice::Gemm, Choice::DirectChannels, Choice::DirectPixels, Choice::DirectGroups];
    let winograd = Winograd::SIZES.map(|(size, _)| Choice::Winograd(size));
    let fft = Fft::SIZES.into_iter().flat_map(|height| Fft::SIZES.map(|width| Choice::Fft([height, width])));
    let candidates = plain.into_iter().chain(winograd).chain(fft);

    let (mut best, mut objection) = (None, String::new());
    for (index, choice) in
        candidates.enumerate().filter(|(_, choice)| [Algorithm::Auto, choice.algorithm()].contains(&layer.algorithm))
    {
        if tune("CH", index) != index {
            continue;
        }
        if let Some(reason) = choice.objection(layer, parts) {
            // Tiles grow, and only a filter that is too large for one gives a reason that the next may not share.
            if objection.is_empty() || objection.starts_with("its filters") {
                objection = reason;
            }
            continue;
        }
        let cycles: f64 = parts.iter().map(|(problem, _)| choice.cycles(problem, layer.expected_batch as f64)).sum();
        if tune("DB", 0) == 1 {
            eprintln!("{choice} {cycles}")
        }
        // Last, because it reads the weights.
        if best.is_none_or(|(_, least)| cycles < least) {
            match choice.objection_to_weights(parts)? {
                Some(reason) => objection = reason.into(),
                None => best = Some((choice, cycles)),
            }
        }
    }
    let refusal = || {
        Error::Unsupported(format!(
            "{} cannot do the layer with weights {:?}: {objection}",
            layer.algorithm, layer.shape
        ))
    };
    best.map(|(choice, _)| choice).ok_or_else(refusal)
}

impl Choice {
    pub fn algorithm(self) -> Algorithm {
        match self {
            Choice::Gemm => Algorithm::Gemm,
            Choice::DirectChannels | Choice::DirectPixels | Choice::DirectGroups => Algorithm::Direct,
            Choice::Winograd(_) => Algorithm::Winograd,
            Choice::Fft(_) => Algorithm::Fft,
        }
    }

    pub fn prepare(self, problem: &Problem, filters: &Filters<'_>) -> Result<Box<dyn Method>> {
        Ok(match self {
            Choice::Gemm | Choice::DirectChannels => Box::new(Gemm::new(problem, filters)?),
            Choice::DirectPixels => Box::new(Direct::new(problem, filters)?),
            Choice::DirectGroups => Box::new(Gemm::lanewise(problem, filters)?),
            Choice::Winograd(size) => Box::new(Winograd::new(problem, filters, size)?),
            Choice::Fft(size) => Box::new(Fft::new(problem, filters, size)?),
        })
    }

    fn is_transform(self) -> bool {
        matches!(self, Choice::Winograd(_) | Choice::Fft(_))
    }

    /// Why the layer's shape or options rule this out.
    fn objection(self, layer: &Layer, parts: &[(Problem, Filters<'_>)]) -> Option<String> {
        if self.is_transform() && layer.strict {
            return Some("strict allows only plain sums".into());
        }
        let bytes: f64 = parts.iter().map(|(problem, _)| self.weight_bytes(problem)).sum();
        parts.iter().find_map(|(problem, _)| {
            let ([depth, height, width], strides) =
                (problem.axes.map(|axis| axis.kernel), [1, 2].map(|axis| problem.axes[axis].stride));
            let of_phase = if layer.transposed { " in one phase of the stride" } else { "" };
            Some(match self {
                Choice::DirectGroups if problem.groups == 1 || !Gemm::lanewise_fits(problem) => {
                    "its groups are not narrow".into()
                }
                _ if !self.is_transform() => return None,
                _ if problem.is_integer() => "it rounds, and integers must be exact".into(),
                _ if strides != [1, 1] => format!("it needs stride 1 in height and width, not {strides:?}"),
                Choice::Winograd(_) if [height, width] != [3, 3] => {
                    format!("it needs a 3x3 filter, not {height}x{width}{of_phase}")
                }
                Choice::Fft(_) if depth > 1 => format!("it needs a 2-D filter, not one of depth {depth}"),
                Choice::Fft(size) if height > size[0] || width > size[1] => {
                    format!("its filters are at most {}x{}, not {height}x{width}{of_phase}", size[0], size[1])
                }
                _ if bytes >= MAX_TRANSFORMED_BYTES => {
                    format!(
                        "the transformed weights would take {:.0} MiB, and do not fit the limit of 256 MiB",
                        bytes / 1048576.0
                    )
                }
                Choice::Fft(size) if Fft::block(&Tiling::new(problem, size)) == 0 => {
                    format!("one tile of {} channels does not fit the limit of 24 MiB of scratch", problem.channels)
                }
                _ => return None,
            })
        })
    }

    fn objection_to_weights(self, parts: &[(Problem, Filters<'_>)]) -> Result<Option<&'static str>> {
        for (problem, filters) in parts {
            if self == Choice::DirectPixels && problem.is_integer() {
                // Its sums are f32, which counts in ones up to 2^24.
                if filters.magnitudes()?.0.iter().any(|[up, down]| 255 * (up + down) > 1 << 24) {
                    return Ok(Some("its sums would not be exact"));
                }
            } else if self.is_transform() {
                let Some(concentration) = filters.concentration()? else { return Ok(Some("a weight is not finite")) };
                let error = Winograd::SIZES.iter().find(|(size, _)| self == Choice::Winograd(*size));
                if error.is_some_and(|(_, error)| error * concentration > TRANSFORM_ERROR) {
                    return Ok(Some("its error would be too large"));
                }
            }
        }
        Ok(None)
    }

    fn weight_bytes(self, problem: &Problem) -> f64 {
        let pairs =
            (problem.groups * problem.channels) as f64 * problem.filters.next_multiple_of(lanes(problem.isa)) as f64;
        match self {
            Choice::Winograd(size) => 4.0 * (size * size * problem.axes[0].kernel) as f64 * pairs,
            Choice::Fft(size) => Fft::weight_bytes(problem, size),
            _ => problem.input.bytes().max(2) as f64 * problem.taps() as f64 * pairs,
        }
    }

    /// The cycles for a batch.
    fn cycles(self, problem: &Problem, batch: f64) -> f64 {
        let (model, weights) = (Model::of(problem), self.weight_bytes(problem));
        // Reading the weights for each block overlaps with the products, but not perfectly.
        let with_weights = |products: f64, blocks: f64| {
            let again = if weights <= CACHED_BYTES { CACHE_BYTES } else { MEMORY_BYTES };
            (batch * products).hypot(weights / MEMORY_BYTES + (blocks - 1.0).max(0.0) * weights / again)
        };
        match self {
            Choice::Gemm | Choice::DirectChannels => with_weights(model.product(), 1.0) + batch * model.copies(1.0),
            Choice::DirectPixels => batch * model.pixels_in_lanes(),
            Choice::DirectGroups => batch * model.groups_in_lanes(),
            Choice::Winograd(size) => {
                let tiling = Tiling::new(problem, [size; 2]);
                let ([products, transforms], block) = (model.winograd(&tiling, batch), Winograd::block(&tiling)[0]);
                with_weights(products, batch * tiling.per_image() as f64 / block as f64) + batch * transforms
            }
            Choice::Fft(size) => {
                let tiling = Tiling::new(problem, size);
                let [products, transforms] = model.fft(&tiling, batch);
                with_weights(products, batch * tiling.per_image() as f64 / Fft::block(&tiling) as f64)
                    + batch * transforms
            }
        }
    }
}

/// The sizes of one image's problem, and the cycles that each algorithm takes over it.
struct Model<'a> {
    problem: &'a Problem,
    lanes: f64,
    groups: f64,
    channels: f64,
    filters: f64,
    inputs: f64,
    outputs: f64,
    /// The cycles of the product for one row and one word of depth.
    row: f64,
}

impl Model<'_> {
    fn of(problem: &Problem) -> Model<'_> {
        let kernels = Kernels::of(problem.isa, Operands::Floats);
        let [lanes, groups, channels, filters, inputs, outputs] = [
            kernels.lanes,
            problem.groups,
            problem.channels,
            problem.filters,
            problem.input_pixels(),
            problem.output_pixels(),
        ]
        .map(|count| count as f64);
        let row = kernels.cost(problem.filters, kernels.shape(problem.filters).vectors) * 0.54;
        Model { problem, lanes, groups, channels, filters, inputs, outputs, row }
    }

    /// The taps of an average output that lie inside the image, along one axis.
    fn taps_inside(&self, axis: usize) -> f64 {
        let axis = &self.problem.axes[axis];
        (0..axis.kernel).map(|tap| axis.outputs_reached(tap).len() as f64).sum::<f64>() / axis.output as f64
    }

    /// The same over all axes. Tiles on the border take up some of the padding again.
    fn taps(&self) -> f64 {
        let inside: f64 = (0..3).map(|axis| self.taps_inside(axis)).product();
        inside + 0.15 * (self.problem.taps() as f64 - inside)
    }

    fn vectors(&self, channels: f64) -> f64 {
        (channels / self.lanes).ceil()
    }

    /// Getting each input `times` over, and each output, into and out of channels-last f32.
    fn copies(&self, times: f64) -> f64 {
        let per_vector = match self.problem {
            Problem { layout: Layout::Nchw, .. } => 0.6 * self.lanes,
            Problem { input: Format::F32, .. } => return 0.0,
            _ => 1.5,
        };
        // Vectors cannot help a strided copy.
        let dilated = self.problem.layout == Layout::Nchw && times > 1.0 && self.problem.axes[2].dilation > 1;
        let each = |channels: f64| {
            (self.vectors(channels) * per_vector).min(1.5 * channels) + if dilated { 2.0 * channels } else { 0.0 }
        };
        self.groups
            * (times * self.inputs.min(self.outputs * self.problem.taps() as f64) * each(self.channels)
                + self.outputs * each(self.filters))
    }

    fn product(&self) -> f64 {
        let problem = self.problem;
        let words = if problem.is_integer() { (self.channels / 2.0).ceil() } else { self.channels };
        let joined = problem.axes[2].dilation == 1 && (problem.groups == 1 || problem.layout == Layout::Nchw);
        let segments = self.taps() / if joined { self.taps_inside(2).max(1.0) } else { 1.0 };
        let ragged = if problem.filters.is_multiple_of(self.lanes as usize) { 0.0 } else { 4.0 };
        let copy = if problem.isa == Isa::Portable && !problem.is_integer() {
            self.taps() * (self.channels + 4.0)
        } else {
            0.0
        };
        self.groups
            * (self.outputs * (self.row * (self.taps() * words + 2.0 * segments + 4.0) + ragged + copy + 2.0) + 500.0)
    }

    fn pixels_in_lanes(&self) -> f64 {
        let (problem, [filters, lines]) = (self.problem, Direct::tile(self.problem));
        let ([planes, height, width], [_, _, along]) = (problem.output_size(), &problem.axes);
        let (lines, vectors) = ((planes * height.next_multiple_of(lines)) as f64, self.vectors(width as f64));
        // A tile of one vector waits for its own sums.
        let sums = lines * vectors.max(1.6) * problem.filters.next_multiple_of(filters) as f64;
        let per_sum = problem.taps() as f64
            * (0.62
                + if filters < 4 { 0.6 / problem.axes[1].kernel as f64 + 0.1 } else { 0.0 }
                + 1.0 / along.kernel as f64)
            + 4.0;

        let reach = |axis: usize, outputs: f64| {
            (outputs * problem.axes[axis].stride.min(problem.axes[axis].kernel) as f64)
                + ((problem.axes[axis].kernel - 1) as f64 * outputs.min(problem.axes[axis].dilation as f64))
        };
        let alone = |channels: usize| problem.layout == Layout::Nchw || problem.groups * channels == 1;
        let per_input = if alone(problem.channels) && along.stride <= 2 { 2.0 / self.lanes } else { 2.0 };
        let copied_lines = (planes * problem.axes[0].kernel) as f64
            * reach(1, (height as f64).min(32.0))
            * (height as f64 / 32.0).max(1.0);
        let copy = copied_lines * (70.0 * along.stride.min(along.kernel) as f64 + per_input * reach(2, width as f64));
        let per_output = if alone(problem.filters) && problem.grid.steps[2] == 1 { 2.0 / self.lanes } else { 6.0 };
        let finish = self.filters * (lines * 50.0 + self.outputs * per_output);
        self.groups * (self.channels * (sums * per_sum + copy * (self.filters / 16.0).ceil()) + finish)
    }

    fn groups_in_lanes(&self) -> f64 {
        let (shape, vectors) = (GroupShape::of(self.problem), self.vectors(self.groups * self.filters));
        let (words, filters) = (shape.words as f64, shape.filters as f64);
        let in_one_vector =
            (self.lanes / filters).ceil() * words <= self.lanes && (self.lanes % filters == 0.0 || shape.words == 1);
        let deal = if shape.is_one_to_one() {
            0.0
        } else if in_one_vector {
            1.5
        } else {
            1.5 * self.lanes
        };
        let joined =
            Model { groups: 1.0, channels: self.groups * self.channels, filters: self.groups * self.filters, ..*self };
        let inputs = self.inputs.min(self.outputs * self.problem.taps() as f64);
        vectors * (self.outputs * (self.taps() * (0.6 * words + 0.3) + 3.0) + 1.3 * inputs * words * deal)
            + joined.copies(1.0)
    }

    /// How much longer the product takes over few rows, which cannot hide the loading of the weights.
    fn few_rows(rows: f64) -> f64 {
        (4.5 / rows).max(1.0)
    }

    /// The cycles of the products, and those of the transforms.
    fn winograd(&self, tiling: &Tiling, batch: f64) -> [f64; 2] {
        let tiles = (tiling.used_per_plane() * self.problem.axes[0].output) as f64;
        let (size, depth) = (tiling.size[0] as f64, self.taps_inside(0));
        let products = size * size * depth * self.row * (self.channels + 5.0) * Self::few_rows(batch * tiles);
        let per_vector = size * size * (1.6 + 0.3 * size) * (self.lanes / 8.0).max(1.0).sqrt();
        let transforms = per_vector * (depth * (self.vectors(self.channels) + 0.5) + self.vectors(self.filters));
        let calls = size * size * 150.0 * (tiles / 24.0).max(1.0 / batch);
        [self.groups * tiles * products, self.groups * (tiles * transforms + calls) + self.copies(size / (size - 2.0))]
    }

    fn fft(&self, tiling: &Tiling, batch: f64) -> [f64; 2] {
        let tiles = (tiling.used_per_plane() * self.problem.axes[0].output) as f64;
        let (frequencies, [height, width]) =
            (Fft::frequencies(tiling.size) as f64, tiling.size.map(|size| size as f64));
        let products = frequencies * 2.0 * self.row * (2.0 * self.channels + 5.0) * Self::few_rows(2.0 * batch * tiles);
        let per_vector = frequencies * (4.0 + 1.4 * (height * width).log2()) * (self.lanes / 8.0).max(1.0).sqrt();
        let transforms =
            per_vector * (self.vectors(self.channels) + 0.8 * self.vectors(self.filters)) + 200.0 * (height + width);
        let calls = frequencies * 150.0 * (tiles / 9.0).max(1.0 / batch);
        let overlap = tiles * height * width / self.inputs;
        [self.groups * tiles * products, self.groups * (tiles * transforms + calls) + self.copies(overlap.max(1.0))]
    }
}

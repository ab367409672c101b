//! Chooses an algorithm and its tile: the cheapest by the cost model, of those that can do the layer.

mod cost;

use std::fmt;

use conv_pack::simd::lanes;
use conv_pack::{Error, Result};

use super::direct::Direct;
use super::filters::Filters;
use super::groups::Groups;
use super::planar::Planar;
use super::transform::{Fft, Tiling, Winograd};
use super::{Algorithm, Gemm, Layer, Method, Problem};
use cost::Model;

/// What a transform may add to the error, over `max|x| * sum|w|`.
const TRANSFORM_ERROR: f64 = 5e-6;
const MAX_TRANSFORMED_BYTES: f64 = (256 << 20) as f64;

/// One way to compute a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Gemm,
    /// The same bits, with the pixels in the lanes.
    Planar,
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
            Choice::Planar => write!(f, "gemm pixels"),
            Choice::DirectChannels => write!(f, "direct channels"),
            Choice::DirectPixels => write!(f, "direct pixels"),
            Choice::DirectGroups => write!(f, "direct groups"),
            Choice::Winograd(size) => write!(f, "winograd F({0}x{0})", size - 2),
            Choice::Fft([height, width]) => write!(f, "fft {height}x{width}"),
        }
    }
}

pub fn choose(layer: &Layer, parts: &[(Problem, Filters<'_>)]) -> Result<Choice> {
    let plain = [Choice::Gemm, Choice::Planar, Choice::DirectChannels, Choice::DirectPixels, Choice::DirectGroups];
    let integer = parts.iter().any(|(problem, _)| problem.is_integer());
    let sizes = Winograd::SIZES.into_iter().filter(|(size, _)| !integer || *size <= Winograd::MAX_INTEGER_SIZE);
    let winograd = sizes.map(|(size, _)| Choice::Winograd(size));
    let fft = Fft::SIZES.into_iter().flat_map(|height| Fft::SIZES.map(|width| Choice::Fft([height, width])));
    let candidates = plain.into_iter().chain(winograd).chain(fft);

    let (mut best, mut objection) = (None, String::new());
    for choice in candidates.filter(|choice| [Algorithm::Auto, choice.algorithm()].contains(&layer.algorithm)) {
        if let Some(reason) = choice.objection(layer, parts) {
            // Tiles grow, and only a filter that is too large for one gives a reason that the next may not share.
            if objection.is_empty() || objection.starts_with("its filters") {
                objection = reason;
            }
            continue;
        }
        let cycles: f64 =
            parts.iter().map(|(problem, _)| Model::new(problem, layer.expected_batch).cycles(choice)).sum();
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
            Choice::Gemm | Choice::Planar => Algorithm::Gemm,
            Choice::DirectChannels | Choice::DirectPixels | Choice::DirectGroups => Algorithm::Direct,
            Choice::Winograd(_) => Algorithm::Winograd,
            Choice::Fft(_) => Algorithm::Fft,
        }
    }

    pub fn prepare(self, problem: &Problem, filters: &Filters<'_>) -> Result<Box<dyn Method>> {
        Ok(match self {
            Choice::Gemm | Choice::DirectChannels => Box::new(Gemm::new(problem, filters)?),
            Choice::Planar => Box::new(Planar::new(problem, filters)?),
            Choice::DirectPixels => Box::new(Direct::new(problem, filters)?),
            Choice::DirectGroups => Box::new(Groups::new(problem, filters)?),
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
                Choice::DirectGroups if !Groups::can_do(problem) => "its groups are not narrow".into(),
                Choice::Planar if !Planar::can_do(problem) => "it is not point-wise on planes of floats".into(),
                _ if !self.is_transform() => return None,
                Choice::Fft(_) if problem.is_integer() => "it rounds, and integers must be exact".into(),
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
            } else if let (Choice::Winograd(size), true) = (self, problem.is_integer()) {
                if filters.magnitudes()?.0.iter().any(|[up, down]| 255 * up.max(down) >= Winograd::exact_below(size)) {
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
            Choice::Winograd(size) => {
                let words = Winograd::pixel_words(problem) as f64 / problem.channels as f64;
                4.0 * words * (size * size * problem.axes[0].kernel) as f64 * pairs
            }
            Choice::Fft(size) => Fft::weight_bytes(problem, size),
            _ => problem.input.bytes().max(2) as f64 * problem.taps() as f64 * pairs,
        }
    }
}

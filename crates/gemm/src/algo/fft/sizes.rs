//! The sizes of tile that are worth trying along an axis.

use conv_pack::Axis;

use crate::exec::tiling::{Along, Side, phase_taps};

/// The most points along the width of a short signal, and of a long one.
const MAX_SHORT_SIGNAL_POINTS: usize = 1 << 16;
const MAX_LONG_SIGNAL_POINTS: usize = 1 << 18;
/// The most points along any axis of anything but a signal.
const MAX_POINTS: usize = 1 << 10;
/// A signal is long if it has this many tiles, which pay for their planning and keep lanes and
/// threads busy.
const MANY_TILES: usize = 16;
/// A tile this many times as long as the filter wastes little.
const FILTER_LENGTHS: usize = 6;
/// Starting a line is worth this many of its points.
const LINE_POINTS: usize = 12;
/// The sizes that are tried are these, doubled up to so many times.
const SMOOTH_POINTS: [usize; 4] = [8, 9, 10, 12];
const DOUBLINGS: usize = 48;
/// The smaller sizes that are tried too, along the depth and the height.
const TINY_POINTS: [usize; 3] = [1, 4, 6];
/// A size that is no power of two is kept only below this share of the work of the smaller sizes.
const UNEVEN_GAIN: f64 = 0.96;
/// A size is dropped if it takes more than this many times the least work, for a signal and for
/// anything else.
const SIGNAL_SLACK: f64 = 16.0;
const SLACK: f64 = 2.0;

/// A size of tile along one axis, with the pieces of the filter and the tiles of an image that it
/// makes.
#[derive(Clone, Copy)]
pub struct Size {
    pub points: usize,
    pieces: usize,
    tiles: usize,
}

impl Size {
    pub fn new(axis: &Axis, points: usize) -> Size {
        Size::of(axis, side(axis, points))
    }

    fn of(axis: &Axis, side: Side) -> Size {
        let along = Along::new(*axis, side);
        Size {
            points: side.points,
            pieces: along.pieces,
            tiles: along.used(),
        }
    }

    fn work(self, overhead: usize) -> f64 {
        self.pieces as f64 * self.tiles as f64 * (self.points + overhead) as f64
    }
}

/// The points, pieces and tiles of one [`Size`] for each axis, multiplied over the axes.
#[derive(Clone, Copy)]
pub struct Grid {
    pub points: f64,
    pub pieces: f64,
    pub tiles: f64,
}

impl Grid {
    pub fn of(sizes: [&Size; 3]) -> Grid {
        let product = |number: fn(&Size) -> usize| {
            sizes.into_iter().map(|size| number(size) as f64).product()
        };
        Grid {
            points: product(|size| size.points),
            pieces: product(|size| size.pieces),
            tiles: product(|size| size.tiles),
        }
    }
}

/// The pieces that take the fewest transforms with tiles of so many points.
pub fn side(axis: &Axis, points: usize) -> Side {
    let taps = phase_taps(axis);
    if points == 1 {
        return Side::PLAIN;
    }
    let halves = Side::new(points, taps.div_ceil(taps.div_ceil(points / 2)));
    if taps > points {
        return halves;
    }
    // The transform wraps around. If all that wraps is padding, the zeros before the input serve as
    // those after it.
    let reach = (axis.output + taps - 1)
        .saturating_sub(axis.pad.max(0) as usize)
        .max(axis.output);
    let holds_all = axis.pad >= 0 && points >= reach.max(axis.input + axis.pad as usize);
    if holds_all && axis.stride == 1 && axis.dilation == 1 {
        return Side {
            points,
            taps,
            outputs: axis.output,
        };
    }
    let transforms = |side: &Side| Size::of(axis, *side).work(0);
    std::cmp::min_by(Side::new(points, taps), halves, |a, b| {
        transforms(a).total_cmp(&transforms(b))
    })
}

/// The sizes to try along axis `index`.
///
/// Larger tiles have more weights and leave the caches, so each has to save work over all the
/// smaller ones. All are multiples of `unit`. With `grows`, a long filter allows tiles past the
/// usual limits.
pub fn sizes(axes: &[Axis; 3], index: usize, unit: usize, grows: bool) -> Vec<Size> {
    let axis = &axes[index];
    let is_width = index == 2;
    let is_signal = axes[..2].iter().all(|axis| phase_taps(axis) == 1);
    let most = if is_width && is_signal {
        (axis.output / MANY_TILES).clamp(MAX_SHORT_SIGNAL_POINTS, MAX_LONG_SIGNAL_POINTS)
    } else {
        MAX_POINTS
    };
    let most = if grows {
        most.max(FILTER_LENGTHS * phase_taps(axis))
    } else {
        most
    };
    let smooth =
        (0..DOUBLINGS).flat_map(|doublings| SMOOTH_POINTS.map(|points| points << doublings));
    // A line is transformed as half as many complex points, so its size must be even.
    let all = TINY_POINTS
        .into_iter()
        .filter(|_| !is_width)
        .chain(smooth.filter(|&points| !is_width || points % 2 == 0));
    let mut kept: Vec<(Size, f64)> = Vec::new();
    let fits_unit = |&points: &usize| points.is_multiple_of(unit) && (unit == 1 || points > unit);
    for points in all.take_while(|&points| points <= most).filter(fits_unit) {
        let side = side(axis, points);
        let size = Size::of(axis, side);
        let work = size.work(if is_width { LINE_POINTS } else { 0 });
        // Powers of two take the fewest passes, and fill vectors.
        let gain = if points.is_power_of_two() {
            1.0
        } else {
            UNEVEN_GAIN
        };
        if kept.last().is_none_or(|&(_, least)| work < gain * least) {
            kept.push((size, work));
        }
        let is_single_tile = side.outputs >= axis.output && side.taps == phase_taps(axis);
        if is_single_tile && points.is_power_of_two() {
            break;
        }
    }
    // The smallest size that holds the filter stays in any case, for weights that are too large in
    // every other.
    let least = kept[kept.len() - 1].1;
    let smallest = kept
        .iter()
        .map(|(size, _)| size.points)
        .find(|&points| points >= phase_taps(axis));
    let slack = if is_signal { SIGNAL_SLACK } else { SLACK };
    kept.retain(|(size, work)| *work <= slack * least || Some(size.points) == smallest);
    kept.into_iter().map(|(size, _)| size).collect()
}

//! Neighbouring pixels of one channel of one tile in the lanes, each of which is a *phase* of the
//! line. A tile may then be as large as the image. The products mix the lanes, unless the filter
//! has a single tap along the width.

use conv_pack::cpu::Real;
use conv_pack::{Buffer, Result, Rows, checked_product};

use super::planes::{self, Numbering};
use crate::algo::counting::IN_A_PLANE;
use crate::algo::fft::lines::{Lines, Source, Target, part_of};
use crate::algo::fft::packer::{Packer, Spectra};
use crate::algo::fft::sizes::{Size, sizes};
use crate::algo::fft::tiles::{Filling, Tiles};
use crate::algo::fft::variant::Variant;
use crate::algo::fft::work::{Frequencies, LeastWork, Traffic, Work};
use crate::exec::input::COPY_FITS;
use crate::exec::split::{Columns, Overheads};
use crate::exec::tiling::{Tiling, phase_taps};
use crate::layer::problem::Problem;

/// The most filters of a task.
const MOST_FILTERS: usize = 4;
/// Mixing one lane into a vector takes as long as this many multiplications, since its loads are
/// not aligned.
const MIXING_STEPS: f64 = 5.0;
/// Each mixed vector takes this many multiplications more, whatever its width.
const MIXED_VECTOR_STEPS: f64 = 28.0;

pub struct PhasesInLanes;

/// The phases of a line. They decide the bits, so a reproducible layer has as many on every CPU.
fn phases(problem: &Problem) -> usize {
    problem.cpu.deciding().lanes
}

impl Variant for PhasesInLanes {
    fn suffix(&self) -> &'static str {
        " phases"
    }

    fn suits(&self, problem: &Problem) -> bool {
        planes::has_few_channels(problem) && problem.axes.iter().any(|axis| phase_taps(axis) > 1)
    }

    fn sizes(&self, problem: &Problem, axis: usize) -> Vec<Size> {
        let axes = &problem.axes;
        let complex_point = 2 * phases(problem);
        match axis {
            2 if phase_taps(&axes[2]) == 1 => vec![Size::new(&axes[2], complex_point)],
            2 => sizes(axes, axis, complex_point, true),
            _ => sizes(axes, axis, 1, true),
        }
    }

    fn least_work(&self, problem: &Problem, frequencies: Frequencies) -> LeastWork {
        LeastWork {
            pixels_in_a_point: problem.cpu.lanes as f64,
            ..planes::least_work(problem, frequencies)
        }
    }

    fn filling(&self, problem: &Problem, tiling: &Tiling) -> Filling {
        let width = phases(problem);
        let mixes_lanes = tiling.along()[2].side.taps > 1;
        let weight_words = if mixes_lanes { 2 * width } else { 1 };
        Filling {
            pixel_words: 1,
            weight_words,
            mixes_lanes,
            ..planes::filling(problem, width, MOST_FILTERS)
        }
    }

    /// Without a transform along the width, there has to be one along another axis.
    fn can_do(&self, tiles: &Tiles) -> bool {
        tiles.frequencies() > 1
    }

    fn weight_bytes(&self, tiles: &Tiles) -> f64 {
        planes::weight_bytes(tiles)
    }

    fn add_work(&self, tiles: &Tiles, traffic: &Traffic, work: &mut Work) {
        let unit = &mut work.of_unit;
        if tiles.filling.mixes_lanes {
            let steps = MIXING_STEPS * tiles.filling.width as f64 + MIXED_VECTOR_STEPS;
            unit.multiplies = planes::products(tiles) * steps;
        } else {
            unit.lane_products = planes::products(tiles);
        }
        let waiting = planes::waiting_lines(&tiles.problem, unit.lines_copied);
        unit.lines_copied = unit.lines_copied * IN_A_PLANE + waiting;
        work.of_image = planes::moves(&tiles.problem, traffic);
    }

    /// A mixing product multiplies by a matrix whose diagonals are the phases of the filter. It
    /// takes two vectors of them: those below the main diagonal reach into the next point.
    fn pack<T: Real>(&self, packer: &mut Packer<'_, T>) -> Result<Spectra> {
        let tiles = packer.tiles;
        if !tiles.filling.mixes_lanes {
            return planes::pack_for_broadcasts(packer);
        }
        let groups = tiles.problem.groups;
        let width = tiles.filling.width;
        let points = tiles.tiling.points()[2];
        let numbering = Numbering::new(tiles);
        // The two vectors of real parts, and then those of the imaginary ones.
        let place_words = 4 * width;
        let len = checked_product(
            "the weights",
            &[groups, tiles.frequencies(), numbering.of_group, place_words],
        )?;
        let mut buffer = Buffer::zeros::<T>(len)?;
        for number in 0..groups * numbering.of_group {
            for half in 0..2 {
                packer.cancel.check()?;
                packer.clear();
                packer.place(numbering.taps(number), |x| {
                    // The lanes of a point are reversed. A tap that would leave the tile meets only
                    // padding, or outputs that are not kept.
                    let moved = (x ^ (width - 1)) + half * width;
                    (moved < points).then(|| tiles.pixel(moved))
                });
                let weights =
                    &mut buffer.as_mut_slice::<T>()[numbering.first_place(number) * place_words..];
                packer.transform(width, |frequency, parts| {
                    let place = &mut weights[frequency * numbering.of_group * place_words..];
                    for (index, part) in parts.into_iter().enumerate() {
                        place[(2 * index + half) * width..][..width].copy_from_slice(part);
                    }
                });
            }
        }
        Ok(Spectra::Lanes(buffer))
    }

    fn columns(&self, tiles: &Tiles) -> Columns {
        let Problem {
            groups, filters, ..
        } = tiles.problem;
        Columns {
            groups,
            count: filters,
            width: 1,
            panels: filters.min(MOST_FILTERS),
        }
    }

    fn overheads(&self, tiles: &Tiles, _: usize) -> Overheads {
        planes::overheads(tiles)
    }

    fn load<T: Real>(&self, tiles: &Tiles, source: &Source<'_>, target: Target<'_, T>) {
        let Target {
            lines: Lines { z, ys },
            words,
            ..
        } = target;
        let [planes, lines, pixels] = source.inputs[0];
        let image_and_channel = [source.images[0], source.channels.start];
        let plane = part_of(planes, &(z..z)).first;
        for xs in tiles.stretches(pixels.count, pixels.count) {
            let spans = [part_of(lines, &ys), part_of(pixels, &xs)];
            let to = &mut words[tiles.pixel(xs.start)..];
            let rows = Rows {
                data: bytemuck::cast_slice_mut(to),
                pitch: size_of::<T>() * tiles.line,
            };
            source
                .tensor
                .copy_plane(image_and_channel, plane, spans, rows)
                .expect(COPY_FITS);
            for line in to.chunks_mut(tiles.line).take(ys.len()) {
                source.widen(&mut line[..xs.len()]);
            }
        }
    }
}

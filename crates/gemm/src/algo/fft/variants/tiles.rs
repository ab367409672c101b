//! One channel of several tiles in the lanes. All lanes meet the same weight, so the weights are
//! not padded to vectors. The pixels are transposed on their way in and out, through a *staging*
//! buffer that has a row for each tile.

use conv_pack::cpu::Real;
use conv_pack::{Conversion, Result, Rows, Span, Strides, Tensor};

use super::planes;
use crate::algo::fft::lines::{
    Lines, STAGE_PITCH, STAGED_WORDS, Source, Target, TileSums, Transformed,
};
use crate::algo::fft::packer::{Packer, Spectra};
use crate::algo::fft::sizes::{Size, sizes};
use crate::algo::fft::tiles::{Filling, Tiles};
use crate::algo::fft::variant::Variant;
use crate::algo::fft::work::{COMPLEX, Frequencies, LeastWork, Traffic, Work};
use crate::exec::input::COPY_FITS;
use crate::exec::split::{Columns, Overheads};
use crate::exec::tiling::Tiling;
use crate::layer::problem::Problem;

/// Tasks have filters in multiples of this.
const FILTER_STEP: usize = 4;
/// The most filters of a task.
const MOST_FILTERS: usize = 16;

pub struct TilesInLanes;

impl Variant for TilesInLanes {
    fn suffix(&self) -> &'static str {
        " tiles"
    }

    fn suits(&self, problem: &Problem) -> bool {
        planes::has_few_channels(problem)
    }

    /// A whole vector of tiles has to fit the scratch, so they do not grow with the filter.
    fn sizes(&self, problem: &Problem, axis: usize) -> Vec<Size> {
        sizes(&problem.axes, axis, 1, false)
    }

    fn least_work(&self, problem: &Problem, frequencies: Frequencies) -> LeastWork {
        planes::least_work(problem, frequencies)
    }

    fn filling(&self, problem: &Problem, _: &Tiling) -> Filling {
        let lanes = problem.cpu.lanes;
        Filling {
            unit_tiles: lanes,
            ..planes::filling(problem, lanes, MOST_FILTERS)
        }
    }

    fn weight_bytes(&self, tiles: &Tiles) -> f64 {
        planes::weight_bytes(tiles)
    }

    fn add_work(&self, tiles: &Tiles, traffic: &Traffic, work: &mut Work) {
        let problem = &tiles.problem;
        let inputs = traffic.filled_share * traffic.input_vectors;
        let outputs = traffic.kept_share * problem.filters as f64;
        let unit = &mut work.of_unit;
        unit.lane_products = planes::products(tiles);
        unit.lane_vectors = COMPLEX * tiles.frequencies() as f64 * (inputs + outputs);
        unit.lines_copied += planes::waiting_lines(problem, unit.lines_copied);
        work.of_image = planes::moves(problem, traffic);
    }

    fn pack<T: Real>(&self, packer: &mut Packer<'_, T>) -> Result<Spectra> {
        planes::pack_for_broadcasts(packer)
    }

    fn columns(&self, tiles: &Tiles) -> Columns {
        let Problem {
            groups, filters, ..
        } = tiles.problem;
        Columns {
            groups,
            count: filters,
            width: FILTER_STEP,
            panels: MOST_FILTERS / FILTER_STEP,
        }
    }

    fn overheads(&self, tiles: &Tiles, _: usize) -> Overheads {
        planes::overheads(tiles)
    }

    fn load<T: Real>(&self, tiles: &Tiles, source: &Source<'_>, target: Target<'_, T>) {
        let Target {
            lines: Lines { z, ys },
            words,
            staging,
        } = target;
        let width = tiles.filling.width;
        for (y, line) in ys.zip(words.chunks_mut(tiles.line)) {
            for xs in tiles.stretches(source.line_pixels(), STAGED_WORDS) {
                for (tile, staged) in staging
                    .chunks_mut(STAGE_PITCH)
                    .take(source.inputs.len())
                    .enumerate()
                {
                    source.copy_line(tile, [z, y], &xs, staged, 1);
                    source.widen(&mut staged[..xs.len()]);
                }
                let staged = Matrix {
                    words: staging,
                    rows: width,
                    columns: xs.len(),
                    pitch: STAGE_PITCH,
                };
                staged.transpose(tiles, &mut line[tiles.pixel(xs.start)..], width);
            }
        }
    }

    #[inline]
    fn store<T: Real>(
        &self,
        tiles: &Tiles,
        sums: Transformed<'_, T>,
        mut finish: impl FnMut(TileSums<'_, T>),
    ) {
        let Transformed {
            lines: Lines { z, ys },
            words,
            staging,
            tile_count,
        } = sums;
        let width = tiles.filling.width;
        for xs in tiles.stretches(tiles.tiling.along()[2].side.outputs, STAGED_WORDS) {
            let together = STAGED_WORDS / xs.len();
            for first in ys.clone().step_by(together) {
                let own = first..ys.end.min(first + together);
                for y in own.clone() {
                    let words = &words[(y - ys.start) * tiles.line + tiles.pixel(xs.start)..];
                    let pixels = Matrix {
                        words,
                        rows: xs.len(),
                        columns: width,
                        pitch: width,
                    };
                    pixels.transpose(tiles, &mut staging[(y - first) * xs.len()..], STAGE_PITCH);
                }
                for (tile, words) in staging.chunks_mut(STAGE_PITCH).take(tile_count).enumerate() {
                    let lines = Lines { z, ys: own.clone() };
                    finish(TileSums {
                        tile,
                        lines,
                        xs: xs.clone(),
                        words,
                        steps: [xs.len(), 1],
                    });
                }
            }
        }
    }
}

struct Matrix<'a, T> {
    words: &'a [T],
    rows: usize,
    columns: usize,
    /// The words from row to row.
    pitch: usize,
}

impl<T: Real> Matrix<'_, T> {
    /// Writes each column as a row of `to`, where the rows lie `pitch` words apart.
    fn transpose(&self, tiles: &Tiles, to: &mut [T], pitch: usize) {
        // To the copies of conv-pack, the rows are the planes of an image that is one line long.
        let strides = Strides {
            image: 0,
            pixel: 1,
            channel: self.pitch,
        };
        let conversion = if T::IS_DOUBLE {
            Conversion::F64
        } else {
            Conversion::F32
        };
        let bytes = bytemuck::cast_slice(self.words);
        let planes = Tensor::on(
            tiles.problem.cpu,
            bytes,
            conversion,
            strides,
            [1, 1, self.columns],
        );
        let to = Rows {
            data: bytemuck::cast_slice_mut(to),
            pitch: size_of::<T>() * pitch,
        };
        planes
            .copy_line(0, [0, 0], Span::all(self.columns), 0..self.rows, to)
            .expect(COPY_FITS);
    }
}

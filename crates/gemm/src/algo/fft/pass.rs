//! The two ends of a pass over a block of tiles: the transforms of its lines, and their way back
//! into the output.

use std::ops::Range;

use conv_pack::cpu::{MAX_LANES, Real};
use conv_pack::{Span, Tensor};

use super::lines::{Lines, Source, Target, Transformed};
use super::outputs::Outputs;
use super::pack::FftWeights;
use super::products::Job;
use super::subjects::{OpenTile, Sieves, Subjects};
use super::tiles::{Bundle, MAX_WIDTH, Tiles};
use super::variant::Variant;
use crate::algo::accuracy::Summing;
use crate::kernel::levels::{Scale, level};

/// What the stages of a pass only read.
#[derive(Clone, Copy)]
pub struct Pass<'a, T> {
    pub tiles: &'a Tiles,
    pub weights: &'a FftWeights<T>,
    pub summing: Summing,
    pub tensor: &'a Tensor<'a>,
}

/// The tiles that are transformed together. Either all go through their first pass, or none does.
pub struct Unit<'a, T> {
    pub tiles: &'a [OpenTile],
    sieves: Sieves<T>,
}

impl<'a, T: Real> Unit<'a, T> {
    pub fn new(tiles: &'a [OpenTile], subjects: &Subjects<'_>) -> Unit<'a, T> {
        Unit {
            tiles,
            sieves: subjects.sieves(tiles),
        }
    }

    /// The most outputs of any of its tiles along an axis.
    pub fn outputs(&self, axis: usize) -> usize {
        self.tiles
            .iter()
            .map(|tile| tile.run.outputs[axis].count)
            .max()
            .unwrap_or(0)
    }
}

impl<T: Real> Pass<'_, T> {
    /// Cuts some lines of some planes into bunches that fit the first-level cache.
    pub fn bunches(
        &self,
        planes: Range<usize>,
        ys: Range<usize>,
    ) -> impl Iterator<Item = Lines> + use<T> {
        let together = self.tiles.bunch_lines();
        let end = ys.end;
        planes.flat_map(move |z| {
            ys.clone().step_by(together).map(move |y| Lines {
                z,
                ys: y..end.min(y + together),
            })
        })
    }

    /// Copies and transforms some lines of a bundle, and tells the guard how loud they are.
    pub fn transform_lines(
        &self,
        job: &Job,
        unit: &Unit<'_, T>,
        to: BundleLines<'_, T>,
        subjects: &Subjects<'_>,
        staging: &mut [T],
    ) {
        let Pass { tiles, tensor, .. } = *self;
        let BundleLines {
            bundle,
            lines,
            words,
        } = to;
        let height = tiles.tiling.points()[1];
        let mut images = [0; MAX_LANES];
        let mut inputs = [[Span::all(0); 3]; MAX_LANES];
        for (lane, OpenTile { run, .. }) in unit.tiles.iter().enumerate() {
            images[lane] = run.image;
            inputs[lane] = tiles.tiling.inputs(run, tiles.tiling.piece(bundle.piece));
        }
        let inputs = &inputs[..unit.tiles.len()];
        let in_group = job.group * tiles.problem.channels;
        let filling = &tiles.filling;
        let own = bundle.channels(filling);
        let channels = if filling.has_groups {
            job.columns.clone()
        } else {
            in_group + own.start..in_group + own.end
        };
        let source = Source {
            tensor,
            channels,
            images: &images,
            inputs,
        };
        let used = if filling.has_tiles() {
            unit.tiles.len()
        } else {
            bundle.words.len()
        };
        let [planes, rows] = [0, 1].map(|axis| {
            let all = inputs
                .iter()
                .map(|spans| spans[axis].inside(tensor.size[axis]));
            all.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
                .unwrap_or_default()
        });
        let is_first_pass = unit.tiles[0].pass == 0;
        let mut loudest = [T::default(); MAX_WIDTH];
        let mut highest = 0;
        let in_plane =
            |z: usize| lines.start.saturating_sub(z * height)..height.min(lines.end - z * height);
        let all_planes = lines.start / height..lines.end.div_ceil(height);
        for Lines { z, ys } in all_planes.flat_map(|z| self.bunches(z..z + 1, in_plane(z))) {
            let words = &mut words[(z * height + ys.start - lines.start) * tiles.line..]
                [..ys.len() * tiles.line];
            // Lines of padding are their own transform.
            let first_row = if planes.contains(&z) {
                rows.start.clamp(ys.start, ys.end)
            } else {
                ys.end
            };
            let own = first_row..rows.end.clamp(first_row, ys.end);
            let (before, words) = words.split_at_mut((own.start - ys.start) * tiles.line);
            let (words, after) = words.split_at_mut(own.len() * tiles.line);
            [before, after].into_iter().for_each(bytemuck::fill_zeroes);
            if own.is_empty() {
                continue;
            }
            let fft = self.weights.transform.of_lines(tiles, own.len(), used);
            tiles.in_lanes.load(
                tiles,
                &source,
                Target {
                    lines: Lines { z, ys: own },
                    words,
                    staging,
                },
            );
            let measures = is_first_pass && !tiles.problem.is_integer();
            let found = if measures {
                fft.measure(tiles.line_points(words, tiles.line), &mut loudest)
            } else {
                0
            };
            if !is_first_pass || found >= Scale::of(T::IS_DOUBLE).infinite {
                fft.sift(
                    tiles.line_points(words, tiles.line),
                    &unit.sieves.bounds,
                    &unit.sieves.factors,
                );
            }
            fft.forward(tiles.line_points(words, tiles.line));
            highest = highest.max(found);
        }
        if filling.has_groups || filling.has_tiles() {
            (0..used).for_each(|lane| subjects.judge.hear(unit.tiles, lane, level(loudest[lane])));
        } else {
            subjects.judge.hear(unit.tiles, 0, highest);
        }
    }

    /// Transforms a bunch of a bundle's lines back.
    pub fn invert_lines(&self, bundle: &Bundle, lines: &Lines, words: &mut [T]) {
        let fft = self
            .weights
            .transform
            .of_lines(self.tiles, lines.ys.len(), bundle.words.len());
        fft.inverse(self.tiles.line_points(words, self.tiles.line));
    }

    /// Finishes the outputs that this pass serves, from a bunch of lines that has been transformed
    /// back.
    pub fn finish_lines(
        &self,
        unit: &Unit<'_, T>,
        from: Bunch<'_, T>,
        outputs: &Outputs<'_, '_>,
        staging: &mut [T],
    ) {
        let tiles = self.tiles;
        let Bunch {
            bundle,
            lines,
            words,
        } = from;
        let undoing = &unit.sieves.undoing;
        if unit.tiles[0].pass > 0 && *undoing != [T::nearest(1.0); MAX_WIDTH] {
            let fft = self
                .weights
                .transform
                .of_lines(tiles, lines.ys.len(), bundle.words.len());
            fft.sift(
                tiles.line_points(words, tiles.line),
                &[T::nearest(f64::INFINITY); MAX_WIDTH],
                undoing,
            );
        }
        let columns = bundle.channels(&tiles.filling);
        let sums = Transformed {
            lines,
            words,
            staging,
            tile_count: unit.tiles.len(),
        };
        tiles.in_lanes.store(tiles, sums, |sums| {
            outputs.finish(&unit.tiles[sums.tile], columns.clone(), sums)
        });
    }
}

/// Some lines of a bundle, counted on across the planes.
pub struct BundleLines<'a, T> {
    pub bundle: &'a Bundle,
    pub lines: Range<usize>,
    pub words: &'a mut [T],
}

/// Some lines of one plane of a bundle.
pub struct Bunch<'a, T> {
    pub bundle: &'a Bundle,
    pub lines: Lines,
    pub words: &'a mut [T],
}

//! The groups of a depthwise layer in the lanes. Each lane is multiplied by a weight of its own.

use conv_pack::cpu::{LINE, Real};
use conv_pack::{Buffer, Result, checked_product};

use crate::algo::counting::copies;
use crate::algo::fft::packer::{Packer, Spectra, Taps};
use crate::algo::fft::tiles::{Filling, Tiles};
use crate::algo::fft::variant::Variant;
use crate::algo::fft::work::{Frequencies, LeastWork, Traffic, Work};
use crate::exec::split::{Columns, Overheads};
use crate::exec::tiling::Tiling;
use crate::layer::problem::Problem;

pub struct GroupsInLanes;

impl Variant for GroupsInLanes {
    fn suffix(&self) -> &'static str {
        " groups"
    }

    fn suits(&self, problem: &Problem) -> bool {
        problem.groups > 2 && problem.channels == 1 && problem.filters == 1
    }

    fn least_work(&self, problem: &Problem, frequencies: Frequencies) -> LeastWork {
        LeastWork::lane_by_lane(problem, frequencies)
    }

    fn filling(&self, problem: &Problem, _: &Tiling) -> Filling {
        let width = LINE / problem.cpu.word_bytes;
        Filling {
            weight_words: width,
            has_groups: true,
            ..Filling::of_width(width)
        }
    }

    fn can_do(&self, tiles: &Tiles) -> bool {
        // A later part of a transposed layer may join several phases as filters.
        tiles.problem.filters == 1
    }

    fn weight_bytes(&self, tiles: &Tiles) -> f64 {
        let lanes = tiles.problem.groups.next_multiple_of(tiles.filling.width);
        tiles.problem.cpu.word_bytes as f64 * tiles.spectrum_numbers() * lanes as f64
    }

    fn add_work(&self, tiles: &Tiles, traffic: &Traffic, work: &mut Work) {
        let groups = tiles.problem.groups;
        let as_channels = Problem {
            groups: 1,
            channels: groups,
            filters: groups,
            ..tiles.problem
        };
        work.of_unit.lane_products = tiles.frequencies() as f64 * traffic.input_vectors;
        work.of_image = copies(&as_channels, traffic.reads, traffic.is_gathered);
    }

    fn pack<T: Real>(&self, packer: &mut Packer<'_, T>) -> Result<Spectra> {
        let tiles = packer.tiles;
        let groups = tiles.problem.groups;
        let width = tiles.filling.width;
        let pieces = tiles.tiling.pieces();
        let bundle_len = checked_product("the weights", &[tiles.frequencies(), pieces, 2, width])?;
        let mut buffer = Buffer::zeros::<T>(bundle_len * groups.div_ceil(width))?;
        for (first, words) in (0..groups)
            .step_by(width)
            .zip(buffer.as_mut_slice::<T>().chunks_mut(bundle_len))
        {
            for piece in 0..pieces {
                let own = first..groups.min(first + width);
                let mut lanes = own.map(|group| Taps {
                    group,
                    filter: 0,
                    piece,
                    channel: 0,
                });
                packer.transform_lanes(&mut lanes, |frequency, parts| {
                    let slots = words[(frequency * pieces + piece) * 2 * width..].chunks_mut(width);
                    for (slot, part) in slots.zip(parts) {
                        slot[..part.len()].copy_from_slice(part);
                    }
                });
            }
        }
        Ok(Spectra::Lanes(buffer))
    }

    fn columns(&self, tiles: &Tiles) -> Columns {
        Columns {
            groups: 1,
            count: tiles.problem.groups,
            width: tiles.filling.width,
            panels: 1,
        }
    }

    fn overheads(&self, tiles: &Tiles, _: usize) -> Overheads {
        Overheads {
            input_columns: tiles.filling.width as f64,
            ..Overheads::default()
        }
    }
}

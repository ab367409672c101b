//! The part of the FFT that depends on what its lanes hold. Each way to fill them is a file in
//! `variants`.

use conv_pack::Result;
use conv_pack::cpu::Real;

use super::lines::{Source, Target, TileSums, Transformed};
use super::packer::{Packer, Spectra};
use super::sizes::{Size, sizes};
use super::tiles::{Filling, Tiles};
use super::work::{Frequencies, LeastWork, Traffic, Work};
use crate::exec::split::{Columns, Overheads};
use crate::exec::tiling::Tiling;
use crate::layer::problem::Problem;

/// One way to fill the lanes. The methods are in the order in which a layer meets them.
pub trait Variant {
    /// What follows the tile in the plan's name.
    fn suffix(&self) -> &'static str;

    /// Whether the variant is worth a look for a layer whose first part is this problem.
    fn suits(&self, problem: &Problem) -> bool;

    /// The sizes of tile to try along an axis.
    fn sizes(&self, problem: &Problem, axis: usize) -> Vec<Size> {
        sizes(&problem.axes, axis, 1, true)
    }

    /// The work that no tile with these frequencies can do without.
    fn least_work(&self, problem: &Problem, frequencies: Frequencies) -> LeastWork;

    /// Where the channels, filters and tiles lie in the words of a bundle.
    fn filling(&self, problem: &Problem, tiling: &Tiling) -> Filling;

    /// Whether the variant can compute the problem of these tiles.
    fn can_do(&self, _: &Tiles) -> bool {
        true
    }

    /// The size of the weights' spectra.
    fn weight_bytes(&self, tiles: &Tiles) -> f64;

    /// Adds the products and the copies to the work of the transforms.
    fn add_work(&self, tiles: &Tiles, traffic: &Traffic, work: &mut Work);

    /// Transforms the weights.
    fn pack<T: Real>(&self, packer: &mut Packer<'_, T>) -> Result<Spectra>;

    /// How the output channels may be divided among tasks.
    fn columns(&self, tiles: &Tiles) -> Columns;

    /// What a thread repeats if it has tasks of its own, and shares no block.
    fn overheads(&self, tiles: &Tiles, weight_bytes: usize) -> Overheads;

    /// Copies some lines of a unit's input into a bundle.
    fn load<T: Real>(&self, tiles: &Tiles, source: &Source<'_>, target: Target<'_, T>) {
        source.copy_pixels(tiles, target)
    }

    /// Hands `finish` the sums in some lines of a bundle, tile by tile.
    #[inline]
    fn store<T: Real>(
        &self,
        tiles: &Tiles,
        sums: Transformed<'_, T>,
        finish: impl FnMut(TileSums<'_, T>),
    ) {
        sums.hand_over_in_place(tiles, finish)
    }
}

//! The four [variants](Variant), and the way from the name of one to its code.

mod channels;
mod groups;
mod phases;
mod planes;
mod tiles;

use conv_pack::Result;
use conv_pack::cpu::Real;

use super::lines::{Source, Target, TileSums, Transformed};
use super::packer::{Packer, Spectra};
use super::sizes::Size;
use super::tiles::{Filling, InLanes, Tiles};
use super::variant::Variant;
use super::work::{Frequencies, LeastWork, Traffic, Work};
use crate::exec::split::{Columns, Overheads};
use crate::exec::tiling::Tiling;
use crate::layer::problem::Problem;

/// Writes methods that pass their call on to the variant that `self` names. Generic methods rule
/// out a trait object.
macro_rules! passed_on {
    ($(fn $name:ident$(<$real:ident>)?($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[inline]
        fn $name$(<$real: Real>)?(&self, $($argument: $type),*) -> $result {
            match self {
                InLanes::Channels => channels::ChannelsInLanes.$name($($argument),*),
                InLanes::Groups => groups::GroupsInLanes.$name($($argument),*),
                InLanes::Tiles => tiles::TilesInLanes.$name($($argument),*),
                InLanes::Phases => phases::PhasesInLanes.$name($($argument),*),
            }
        }
    )*};
}

impl Variant for InLanes {
    passed_on! {
        fn suffix() -> &'static str;
        fn suits(problem: &Problem) -> bool;
        fn sizes(problem: &Problem, axis: usize) -> Vec<Size>;
        fn least_work(problem: &Problem, frequencies: Frequencies) -> LeastWork;
        fn filling(problem: &Problem, tiling: &Tiling) -> Filling;
        fn can_do(tiles: &Tiles) -> bool;
        fn weight_bytes(tiles: &Tiles) -> f64;
        fn add_work(tiles: &Tiles, traffic: &Traffic, work: &mut Work) -> ();
        fn pack<T>(packer: &mut Packer<'_, T>) -> Result<Spectra>;
        fn columns(tiles: &Tiles) -> Columns;
        fn overheads(tiles: &Tiles, weight_bytes: usize) -> Overheads;
        fn load<T>(tiles: &Tiles, source: &Source<'_>, target: Target<'_, T>) -> ();
        fn store<T>(
            tiles: &Tiles,
            sums: Transformed<'_, T>,
            finish: impl FnMut(TileSums<'_, T>)
        ) -> ();
    }
}

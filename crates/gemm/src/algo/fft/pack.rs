//! The spectra of the weights, with the transform that made them.

use std::sync::Arc;

use conv_pack::Result;
use conv_pack::cpu::Real;

use super::packer::{Packer, Spectra};
use super::tiles::Tiles;
use super::transform::Transform;
use super::variant::Variant;
use crate::layer::cancel::Cancel;
use crate::layer::check::Part;
use crate::layer::originals::Originals;

#[derive(Debug)]
pub struct FftWeights<T> {
    pub transform: Transform<T>,
    pub spectra: Spectra,
}

impl<T: Real> FftWeights<T> {
    pub fn of(part: &Part<'_>, tiles: &Tiles) -> Result<Arc<Self>> {
        part.filters.packed(&tiles.key(), || {
            Self::new(&part.filters.originals, tiles, part.filters.cancel)
        })
    }

    pub fn new(originals: &Originals, tiles: &Tiles, cancel: &Cancel) -> Result<Self> {
        let transform = Transform::new(tiles);
        let mut packer = Packer::new(originals, tiles, &transform, cancel)?;
        let spectra = tiles.in_lanes.pack(&mut packer)?;
        cancel.check()?;
        Ok(FftWeights { transform, spectra })
    }

    /// The most rows in a tile of their product.
    pub fn tile_rows(&self) -> usize {
        if let Spectra::Matrices(matrices) = &self.spectra {
            matrices.tile_rows
        } else {
            1
        }
    }

    pub fn bytes(&self) -> usize {
        self.transform.bytes()
            + match &self.spectra {
                Spectra::Matrices(matrices) => matrices.bytes(),
                Spectra::Lanes(buffer) => buffer.bytes(),
            }
    }
}

//! Further passes in f64 for a layer in f32. One such *wide* pass serves five times as many orders
//! of magnitude.
//!
//! It needs the spectra of the weights in f64. Ordinary data has no use for them, and transforming
//! a large filter takes as long as a run, so they are made by the first run that needs them.

use std::sync::{Arc, OnceLock};

use conv_pack::Result;

use super::pack::FftWeights;
use super::tiles::Tiles;
use crate::exec::tiling::Tiling;
use crate::layer::cancel::Cancel;
use crate::layer::check::Part;
use crate::layer::originals::Originals;
use crate::layer::problem::Problem;

/// The most memory for the spectra.
const MAX_WEIGHT_BYTES: f64 = (64 << 20) as f64;

#[derive(Clone, Debug)]
pub struct Wide {
    pub tiles: Tiles,
    originals: Arc<Originals>,
    weights: Arc<OnceLock<FftWeights<f64>>>,
}

fn in_doubles(problem: &Problem) -> Problem {
    Problem {
        cpu: problem.cpu.with_words::<f64>(),
        ..*problem
    }
}

impl Wide {
    /// The wide passes for the same tiles, if the layer has few channels and they fit its scratch.
    /// With many, plain sums are never far behind.
    pub fn new(part: &Part<'_>, narrow: &Tiles) -> Result<Option<Wide>> {
        if narrow.problem.cpu.has_doubles() || !narrow.filling.has_planes() {
            return Ok(None);
        }
        let [deciding, tiles] = [narrow.problem.for_deciding(), narrow.problem].map(|problem| {
            Tiles::new(
                &in_doubles(&problem),
                narrow.tiling.points(),
                narrow.in_lanes,
            )
        });
        // The labels stay those of a narrow block, which has twice the tiles.
        let bytes = deciding.block_bytes(1) + deciding.subjects(1) * deciding.tiling.tile_outputs();
        if bytes > narrow.budget() || deciding.weight_bytes() > MAX_WEIGHT_BYTES {
            return Ok(None);
        }
        let weights = part.filters.packed(&tiles.key(), || Ok(OnceLock::new()))?;
        Ok(Some(Wide {
            tiles,
            originals: part.filters.originals.clone(),
            weights,
        }))
    }

    pub fn moved(&self, problem: &Problem, tiling: Tiling) -> Wide {
        Wide {
            tiles: Tiles {
                problem: in_doubles(problem),
                tiling,
                ..self.tiles
            },
            ..self.clone()
        }
    }

    /// Threads that come at once each make their own, so that none ever waits for another.
    pub fn weights(&self, cancel: &Cancel) -> Result<&FftWeights<f64>> {
        if let Some(weights) = self.weights.get() {
            return Ok(weights);
        }
        let weights = FftWeights::new(&self.originals, &self.tiles, cancel)?;
        Ok(self.weights.get_or_init(|| weights))
    }
}

//! The scratch of a survey.

use super::sliding::SLACK;
use crate::exec::scratch::Scratch;
use crate::exec::tiling::Tiling;
use crate::kernel::levels::Level;

/// The inputs that are looked through at a time.
pub const SCANNED: usize = 2048;

pub struct SurveyBuffers<'a> {
    pub scanned: &'a mut [f64],
    /// A level for each point of a piece with the slack, and for each output.
    pub points: &'a mut [Level],
    pub windows: &'a mut [Level],
}

/// The scratch of a survey that grows with the tile.
pub fn survey_bytes(tiling: &Tiling) -> usize {
    (tiling.points().iter().product::<usize>() + tiling.tile_outputs()) * size_of::<Level>()
}

impl<'a> SurveyBuffers<'a> {
    pub fn new(tiling: &Tiling, scratch: &mut Scratch<'a>) -> SurveyBuffers<'a> {
        let points = scratch.take(tiling.points().iter().product::<usize>() + SLACK);
        SurveyBuffers {
            points,
            windows: scratch.take(tiling.tile_outputs()),
            scanned: scratch.take(SCANNED),
        }
    }
}

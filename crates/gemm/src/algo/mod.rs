//! The algorithms. Each is a folder with the same four parts:
//!
//! | file | says |
//! | --- | --- |
//! | `mod.rs` | its [candidates](Candidate), and why one cannot do a problem |
//! | `cost.rs` | the work of a candidate, as counts |
//! | `pack.rs` | the weights for a candidate, which depend on no image size |
//! | `run.rs` | one task, as a [`Runner`](crate::exec::schedule::Runner) |

mod accuracy;
pub mod balance;
pub mod candidate;
mod counting;
pub mod counts;
mod depthwise;
mod fft;
pub mod gemm;
mod guard;
mod packing;
mod pixels;
mod pointwise;
pub mod prices;
mod separable;
mod taps;
mod winograd;

use crate::layer::algorithm::Algorithm;
use crate::layer::problem::Problem;
use candidate::Candidate;

/// The ways worth trying on a layer whose first part is this problem. Of two that cost the same,
/// the earlier is taken.
pub fn candidates(problem: &Problem, wanted: Algorithm) -> Vec<Box<dyn Candidate>> {
    let mut all = Vec::new();
    if problem.is_ragged() {
        all.extend(taps::candidates(problem));
    } else {
        all.extend(gemm::candidates(problem, wanted));
        let lists = [
            pointwise::candidates,
            taps::candidates,
            pixels::candidates,
            depthwise::candidates,
            separable::candidates,
            winograd::candidates,
            fft::candidates,
        ];
        all.extend(lists.into_iter().flat_map(|list| list(problem)));
    }
    all.retain(|candidate| wanted == Algorithm::Auto || candidate.algorithm() == wanted);
    all
}

//! The algorithms. Each is a folder with the same four parts:
//!
//! | file | says |
//! | --- | --- |
//! | `mod.rs` | its [candidates](Candidate), and why one cannot do a problem |
//! | `cost.rs` | the work of a candidate, as counts |
//! | `pack.rs` | the weights for a candidate, which depend on no image size |
//! | `run.rs` | one task, as a [`Runner`](crate::exec::schedule::Runner) |

pub mod candidate;
mod counting;
mod depthwise;
mod fft;
pub mod gemm;
mod pixels;
mod pointwise;
mod transformed;
mod winograd;

use candidate::Candidate;

/// Every way to compute a layer. Of two that cost the same, the earlier is taken.
pub fn candidates() -> Vec<Box<dyn Candidate>> {
    let lists = [
        gemm::candidates,
        pointwise::candidates,
        pixels::candidates,
        depthwise::candidates,
        winograd::candidates,
        fft::candidates,
    ];
    lists.into_iter().flat_map(|list| list()).collect()
}

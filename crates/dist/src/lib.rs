//! Shards a convolution's images, whole or cut, or a matrix product's rows, over MPI ranks. The
//! output has the bits of a single process. The crate also holds the commands `conv-run` and
//! `conv-bench`.
//!
//! | feature | what it adds |
//! | --- | --- |
//! | `mpi` | `Cluster`, where sharding starts; it needs an MPI library and libclang to build |
//! | `cli` (default) | the commands and the reader of suites; a library user turns it off |

#[cfg(any(feature = "cli", feature = "mpi"))]
mod aligned;
#[cfg(feature = "cli")]
mod cli;
#[cfg(any(feature = "cli", feature = "mpi"))]
mod cores;
#[cfg(any(feature = "cli", feature = "mpi"))]
mod excerpts;
#[cfg(any(feature = "cli", feature = "mpi"))]
mod room;
#[cfg(feature = "cli")]
mod shape;
#[cfg(feature = "mpi")]
mod sharding;
#[cfg(feature = "cli")]
pub mod suite;

use std::ops::Range;

#[cfg(feature = "mpi")]
use conv_gemm::{Element, Plan, Slab};

#[cfg(feature = "cli")]
pub use cli::{conv_bench, conv_run};
/// The version of the `mpi` crate whose communicators [`Cluster`] takes.
#[cfg(feature = "mpi")]
pub use mpi;
#[cfg(feature = "mpi")]
pub use sharding::{Cluster, ClusterBuilder, Error, ShardedMatrix, ShardedPlan, SharedBuffer};

/// Which images of a batch, or rows of a matrix, belong to a rank.
///
/// Shards follow each other in the order of the ranks, and the first ones are longer by one if the
/// batch does not divide evenly. A rank of `ranks` or more has an empty shard.
///
/// ```
/// let shards = [0, 1, 2].map(|rank| conv_dist::shard(7, rank, 3));
/// assert_eq!(shards, [0..3, 3..5, 5..7]);
/// ```
pub fn shard(batch: usize, rank: usize, ranks: usize) -> Range<usize> {
    if rank >= ranks {
        return batch..batch;
    }
    let start = |rank: usize| rank * (batch / ranks) + rank.min(batch % ranks);
    start(rank)..start(rank + 1)
}

/// A rank's even share of the bands of a batch.
#[cfg(feature = "mpi")]
fn share<X: Element, Y: Element>(
    plan: &Plan<X, Y>,
    batch: usize,
    rank: usize,
    ranks: usize,
) -> Vec<Slab> {
    plan.slabs_of_bands(shard(batch * plan.bands(), rank, ranks))
}

#[test]
fn shards_tile_the_batch_and_differ_by_one_at_most() {
    for ranks in 1..12 {
        for batch in (0..40).chain([usize::MAX]) {
            let shards: Vec<_> = (0..=ranks).map(|rank| shard(batch, rank, ranks)).collect();
            assert_eq!((shards[0].start, &shards[ranks]), (0, &(batch..batch)));
            assert!(shards.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert!(
                shards[..ranks]
                    .iter()
                    .all(|shard| (batch / ranks..=batch.div_ceil(ranks)).contains(&shard.len()))
            );
        }
    }
}

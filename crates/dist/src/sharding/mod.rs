//! The MPI library. A `Cluster` holds the ranks; its plans and matrices announce a `call`, and run
//! it in a `window` of shared memory or on the `pipeline`, which talks through a `channel`.

mod call;
mod channel;
mod cluster;
#[cfg(test)]
#[path = "../../tests/mpi/launch.rs"]
mod launch;
mod matrix;
mod pipeline;
mod plan;
mod slabs;
mod window;

use std::fmt;

pub use cluster::{Cluster, ClusterBuilder};
pub use matrix::ShardedMatrix;
pub use plan::ShardedPlan;
pub use window::SharedBuffer;

/// The rank that holds the weights and the whole batch.
const ROOT: usize = 0;

/// A failure on some rank. Every rank gets the same one, so one of them can print it and all can go
/// on or stop together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    rank: usize,
    message: String,
}

impl Error {
    /// The lowest rank that failed.
    pub fn rank(&self) -> usize {
        self.rank
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.rank != ROOT {
            write!(formatter, "rank {}: ", self.rank)?;
        }
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// A failure that the other ranks do not know of yet. It must reach `Channel::agree` before the
/// next collective.
type Local<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

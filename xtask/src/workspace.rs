//! How the checks name the workspace to cargo. Steps with the same packages and features reuse each
//! other's builds.

pub const WITHOUT_MPI: [&str; 2] = [
    "--workspace",
    "--features=conv-net/serde,conv-gemm/plain-vnni",
];
/// Naming conv-dist alone would change the features of shared dependencies, and so build conv-gemm
/// again.
pub const WITH_MPI: [&str; 2] = [
    "--workspace",
    "--features=conv-dist/mpi,conv-gemm/plain-vnni",
];

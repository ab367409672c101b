//! Convolves a batch on all the ranks of an MPI job, in the two ways there are.
//!
//! ```text
//! cargo build --release -p conv-dist --features mpi --example sharded
//! mpirun -np 2 --bind-to none target/release/examples/sharded
//! ```

use std::process::ExitCode;

use conv_dist::{Cluster, Error, mpi};
use conv_gemm::Conv;
use mpi::traits::Communicator;

const BATCH: usize = 9;

fn main() -> ExitCode {
    let (universe, _) =
        mpi::initialize_with_threading(mpi::Threading::Funneled).expect("the first initialisation");
    let world = universe.world();
    // Every rank gets the same error, so all of them reach MPI's finalisation, and one of them
    // speaks.
    let Err(error) = convolve(&world) else {
        return ExitCode::SUCCESS;
    };
    if world.rank() == 0 {
        eprintln!("error: {error}");
    }
    ExitCode::FAILURE
}

fn convolve(world: &impl Communicator) -> Result<(), Error> {
    let cluster = Cluster::new(world)?;

    // Only the root has the weights: a 3x3 box blur.
    let conv = cluster
        .is_root()
        .then(|| Conv::new(&[1.0f32 / 9.0; 9][..], &[1, 1, 3, 3]));
    let plan = cluster.plan(conv.as_ref(), &[64, 64])?;
    let local = plan.local();
    let load = |image: usize| vec![image as f32; local.input_len()];
    let first_pixels = |output: &[f32]| {
        output
            .iter()
            .copied()
            .step_by(local.output_len())
            .collect::<Vec<_>>()
    };

    // The batch lies on the root. The ranks of its host work on these buffers in place, and the
    // others get messages.
    let mut images = cluster.buffer(BATCH * local.input_len())?;
    let mut output = cluster.buffer(BATCH * local.output_len())?;
    images
        .chunks_mut(local.input_len())
        .enumerate()
        .for_each(|(image, pixels)| pixels.copy_from_slice(&load(image)));
    plan.run_into(&images, &mut output)?;
    if cluster.is_root() {
        println!(
            "gathered from {} ranks: {:.1?}",
            cluster.ranks(),
            first_pixels(&output)
        );
    }

    // Each rank loads its own images, and nothing travels.
    let images: Vec<f32> = cluster.shard(BATCH).flat_map(load).collect();
    let output = cluster.agree(cluster.install(|| local.run(&images)))?;
    println!(
        "rank {} alone: {:.1?}",
        cluster.rank(),
        first_pixels(&output)
    );
    Ok(())
}

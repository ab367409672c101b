//! Shared buffers, and images that are cut among the ranks.

use conv_dist::{Cluster, SharedBuffer};
use conv_gemm::{Algorithm, Conv, Layout, PackedMatrix, PaddingMode, Plan, Run, Workspace};
use fastrand::Rng;
use mpi::traits::Communicator;

use crate::launch::on_ranks;
use crate::library::{assert_same_bits, draw, floats, layer, on_root};

fn buffer(cluster: &Cluster, values: &[f32]) -> SharedBuffer<f32> {
    let mut buffer = cluster.buffer(values.len()).unwrap();
    if cluster.is_root() {
        buffer.copy_from_slice(values);
    }
    buffer
}

/// A layer that can be planned for its size. Every rank draws the same.
fn random_layer(rng: &mut Rng) -> (Conv, Plan) {
    loop {
        let axes = rng.usize(1..=3);
        let size: Vec<_> = (0..axes)
            .map(|_| rng.usize(1..[400, 50, 14][axes - 1]))
            .collect();
        let shape: Vec<_> = (0..2 + axes).map(|_| rng.usize(1..7)).collect();
        let conv = Conv::new(&draw(shape.iter().product(), floats), &shape)
            .layout([Layout::Nchw, Layout::Nhwc][rng.usize(..2)])
            .algorithm(*rng.choice(Algorithm::ALL).unwrap())
            .stride(rng.usize(1..3))
            .dilation(rng.usize(1..3))
            .padding(rng.usize(..4));
        let conv = if rng.u8(..4) == 0 {
            conv.transposed()
        } else {
            conv.padding_mode(*rng.choice(PaddingMode::ALL).unwrap())
        };
        if let Ok(plan) = conv.plan(&size) {
            return (conv, plan);
        }
    }
}

#[test]
fn random_layers_on_one_and_two_hosts_have_the_bits_of_one_process() {
    on_ranks(
        "windows::random_layers_on_one_and_two_hosts_have_the_bits_of_one_process",
        &[1, 2, 3, 4, 5],
        |world| {
            for hosts in [1, 2] {
                let is_far = world.rank() % hosts == 1;
                let builder = Cluster::builder().piece_bytes(4099).threads(1);
                let cluster = if is_far {
                    builder.messages_only()
                } else {
                    builder
                }
                .build(world)
                .unwrap();
                let has_company = cfg!(target_os = "linux") && world.size() > hosts;
                assert_eq!(buffer(&cluster, &[0.0]).is_shared(), has_company && !is_far);

                let mut rng = Rng::with_seed((10 * world.size() + hosts) as u64);
                for _ in 0..12 {
                    let (conv, alone) = random_layer(&mut rng);
                    let sharded = cluster.plan(Some(&conv), alone.input_size()).unwrap();
                    let batch = rng.choice([1, 1, 2, 3, 7]).unwrap();
                    let images = on_root(&cluster, draw(batch * alone.input_len(), floats));
                    let residual = on_root(&cluster, draw(batch * alone.output_len(), floats));
                    let mut sum = residual.clone();
                    alone
                        .run_with(
                            Run::new(&images, &mut sum).accumulate(),
                            &mut Workspace::new(),
                        )
                        .unwrap();

                    let shared_images = buffer(&cluster, &images);
                    let mut output = buffer(&cluster, &residual);
                    sharded.accumulate(&shared_images, &mut output).unwrap();
                    assert_same_bits(&output, &sum);
                    sharded.run_into(&shared_images, &mut output).unwrap();
                    assert_same_bits(&output, &alone.run(&images).unwrap());
                    sharded
                        .run_with_residual(
                            &shared_images,
                            &buffer(&cluster, &residual),
                            &mut output,
                        )
                        .unwrap();
                    assert_same_bits(&output, &sum);

                    let mut plain = residual.clone();
                    sharded.accumulate(&images, &mut plain).unwrap();
                    assert_same_bits(&plain, &sum);
                }
            }
        },
    );
}

#[test]
fn parts_of_a_buffer_and_buffers_that_a_rank_has_dropped_work() {
    on_ranks(
        "windows::parts_of_a_buffer_and_buffers_that_a_rank_has_dropped_work",
        &[3],
        |world| {
            let cluster = Cluster::new(world).unwrap();
            let plan = cluster.plan(Some(&layer()), &[5, 5]).unwrap();
            let product = cluster
                .matrix(Some(&[2.0_f32][..]), [1, 1], PackedMatrix::with_isa)
                .unwrap();
            let mut both =
                Some(buffer(&cluster, &draw(1 + 4 * 250, floats))).filter(|_| cluster.rank() != 1);
            let (images, output) = match &mut both {
                Some(both) if cluster.is_root() => both[1..].split_at_mut(400),
                _ => Default::default(),
            };
            plan.run_into(images, output).unwrap();
            assert_same_bits(output, &plan.local().run(images).unwrap());
            product
                .multiply(images, &mut output[..images.len()])
                .unwrap();
            assert!(
                images
                    .iter()
                    .zip(output)
                    .all(|(image, output)| *output == 2.0 * image)
            );
        },
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_buffer_without_room_in_shared_memory_is_an_ordinary_one() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    on_ranks(
        "windows::a_buffer_without_room_in_shared_memory_is_an_ordinary_one",
        &[2],
        |world| {
            let cluster = Cluster::new(world).unwrap();
            let plan = cluster.plan(Some(&layer()), &[300, 300]).unwrap();
            let before = getrlimit(Resource::Fsize);
            setrlimit(
                Resource::Fsize,
                Rlimit {
                    current: Some(1 << 20),
                    ..before
                },
            )
            .unwrap();
            let images = buffer(&cluster, &draw(plan.local().input_len(), floats));
            assert!(!images.is_shared());
            assert_same_bits(
                &plan.run(&images).unwrap(),
                &plan.local().run(&images).unwrap(),
            );
            assert!(
                cluster
                    .buffer::<f32>(1 << 60)
                    .unwrap_err()
                    .to_string()
                    .contains("too large for memory")
            );
            setrlimit(Resource::Fsize, before).unwrap();
        },
    );
}

use bytemuck::cast_slice;
use conv_dist::{Cluster, Error};
use conv_gemm::{
    Conv, Element, Isa, Layout, Matrix, MatrixMut, PackedMatrix, Quantization, Run, Workspace,
    bf16, f16,
};
use fastrand::Rng;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};

use crate::launch::{is_rank, on_ranks, relaunch};

pub fn floats(rng: &mut Rng) -> f32 {
    rng.f32() - 0.5
}

pub fn draw<T>(len: usize, value: fn(&mut Rng) -> T) -> Vec<T> {
    let mut rng = Rng::with_seed(len as u64);
    (0..len).map(|_| value(&mut rng)).collect()
}

pub fn layer() -> Conv {
    Conv::new(&draw(6 * 4 * 9, floats)[..], &[6, 4, 3, 3])
        .padding(1)
        .bias(&draw(6, floats))
        .clamp(-0.75, 1.0)
}

/// What the root holds, and the others do not.
pub fn on_root<T>(cluster: &Cluster, values: Vec<T>) -> Vec<T> {
    if cluster.is_root() {
        values
    } else {
        Vec::new()
    }
}

#[track_caller]
pub fn assert_same_bits<Y: Element>(sharded: &[Y], alone: &[Y]) {
    assert!(
        cast_slice::<Y, u8>(sharded) == cast_slice::<Y, u8>(alone),
        "the outputs of {} elements differ",
        alone.len()
    );
}

/// Holds every kind of run to a single process, on batches from empty to several chunks a rank.
fn compare<X: Element, Y: Element>(
    cluster: &Cluster,
    conv: Conv<X, Y>,
    x: fn(&mut Rng) -> X,
    y: fn(&mut Rng) -> Y,
) {
    let size = [45, 37];
    let (alone, sharded) = (
        conv.plan(&size).unwrap(),
        cluster
            .plan(cluster.is_root().then_some(&conv), &size)
            .unwrap(),
    );
    for batch in [0, 1, 2, 7, 38] {
        let images = on_root(cluster, draw(batch * alone.input_len(), x));
        let residual = on_root(cluster, draw(batch * alone.output_len(), y));
        let mut expected = alone.run(&images).unwrap();
        assert_same_bits(&sharded.run(&images).unwrap(), &expected);

        alone
            .run_with(
                Run::new(&images, &mut expected).residual(&residual),
                &mut Workspace::new(),
            )
            .unwrap();
        let mut output = vec![Y::zeroed(); expected.len()];
        sharded
            .run_with_residual(&images, &residual, &mut output)
            .unwrap();
        assert_same_bits(&output, &expected);

        output.copy_from_slice(&residual);
        sharded.accumulate(&images, &mut output).unwrap();
        assert_same_bits(&output, &expected);
    }
}

#[test]
fn any_batch_on_any_ranks_has_the_bits_of_one_process() {
    on_ranks(
        "library::any_batch_on_any_ranks_has_the_bits_of_one_process",
        &[1, 2, 3, 5],
        |world| {
            // Pieces end inside elements, and a chunk has more of them than can be in flight.
            let cluster = Cluster::builder()
                .piece_bytes(4099)
                .threads(1 + world.rank() as usize % 2)
                .build(world)
                .unwrap();
            for layout in [Layout::Nchw, Layout::Nhwc] {
                compare(&cluster, layer().layout(layout), floats, floats);
            }
        },
    );
}

#[test]
fn every_element_type_has_the_bits_of_one_process() {
    on_ranks(
        "library::every_element_type_has_the_bits_of_one_process",
        &[3],
        |world| {
            let cluster = Cluster::new(world).unwrap();
            let (half, brain) = (
                |rng: &mut _| f16::from_f32_const(floats(rng)),
                |rng: &mut _| bf16::from_f32_const(floats(rng)),
            );
            compare(&cluster, layer().activations::<f16>(), half, half);
            compare(
                &cluster,
                Conv::new(&draw(4 * 2 * 6, brain)[..], &[4, 2, 3, 2])
                    .groups(2)
                    .stride([2, 1]),
                brain,
                brain,
            );

            compare(
                &cluster,
                Conv::from_f64(&draw(6 * 4 * 9, Rng::f64), &[6, 4, 3, 3]),
                Rng::f64,
                Rng::f64,
            );

            let integers = || {
                Conv::new(&draw(6 * 4 * 9, |rng| rng.i8(..))[..], &[6, 4, 3, 3])
                    .input_quantization(Quantization::new(0.5, 3))
                    .weight_scales(&[0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
                    .weight_zero_points(&[-2])
                    .integer_bias(&[9, 8, 7, 6, 5, 4])
            };
            compare(
                &cluster,
                integers(),
                |rng| rng.u8(..),
                |rng| rng.i32(-999..999),
            );
            compare(
                &cluster,
                integers().dequantize().relu(),
                |rng| rng.u8(..),
                floats,
            );
            let signed = integers()
                .signed_input()
                .requantize(Quantization::new(200.0, -5));
            compare(
                &cluster,
                signed.residual_quantization(Quantization::new(50.0, 1)),
                |rng| rng.i8(..),
                |rng| rng.i8(..),
            );
        },
    );
}

#[test]
fn products_have_the_bits_of_one_process() {
    on_ranks(
        "library::products_have_the_bits_of_one_process",
        &[1, 3],
        |world| {
            let cluster = Cluster::builder().piece_bytes(1000).build(world).unwrap();
            let depth = 57;
            let columns = 23;
            let b = draw(depth * columns, floats);
            let sharded = cluster
                .matrix(
                    cluster.is_root().then_some(&b[..]),
                    [depth, columns],
                    PackedMatrix::with_isa,
                )
                .unwrap();
            let alone = PackedMatrix::new(Matrix::new(&b, depth, columns).unwrap()).unwrap();
            for rows in [0, 2, 3001].map(|rows| if cluster.is_root() { rows } else { 0 }) {
                let a = draw(rows * depth, floats);
                let mut c = draw(rows * columns, floats);
                let mut expected = c.clone();
                let (left, workspace) = (
                    || Matrix::new(&a, rows, depth).unwrap(),
                    &mut Workspace::new(),
                );

                sharded.multiply_add(&a, &mut c).unwrap();
                alone
                    .multiply_add(
                        left(),
                        MatrixMut::new(&mut expected, rows, columns).unwrap(),
                        workspace,
                    )
                    .unwrap();
                assert_same_bits(&c, &expected);
                sharded.multiply(&a, &mut c).unwrap();
                alone
                    .multiply(
                        left(),
                        MatrixMut::new(&mut expected, rows, columns).unwrap(),
                        workspace,
                    )
                    .unwrap();
                assert_same_bits(&c, &expected);
            }
        },
    );
}

#[test]
fn unlike_ranks_each_use_their_best_for_a_reproducible_layer() {
    on_ranks(
        "library::unlike_ranks_each_use_their_best_for_a_reproducible_layer",
        &[2],
        |world| {
            let offer = if world.rank() == 0 {
                Isa::Portable
            } else {
                Isa::best()
            };
            let (cluster, layer) = (
                Cluster::builder().isa(offer).build(world).unwrap(),
                layer().reproducible(),
            );
            let plan = cluster.plan(Some(&layer), &[5, 5]).unwrap();
            assert_eq!(plan.local().isa(), offer);

            let images = draw(if cluster.is_root() { 6 * 100 } else { 0 }, floats);
            assert_same_bits(
                &plan.run(&images).unwrap(),
                &layer.plan(&[5, 5]).unwrap().run(&images).unwrap(),
            );
        },
    );
}

#[test]
fn ranks_settle_on_the_lowest_instruction_set_and_share_the_cores() {
    on_ranks(
        "library::ranks_settle_on_the_lowest_instruction_set_and_share_the_cores",
        &[2],
        |world| {
            let offer = if world.rank() == 1 {
                Isa::Portable
            } else {
                Isa::best()
            };
            let cluster = Cluster::builder().isa(offer).build(world).unwrap();
            let plan = cluster.plan(Some(&layer()), &[5, 5]).unwrap();
            assert_eq!(
                (cluster.isa(), plan.local().isa()),
                (Isa::Portable, Isa::Portable)
            );

            let share = (std::thread::available_parallelism().unwrap().get() / 2).max(1);
            assert_eq!(
                (
                    cluster.threads(),
                    cluster.install(rayon::current_num_threads)
                ),
                (&[share; 2][..], share)
            );

            let images = draw(5 * 100, floats);
            let (own, whole) = (
                cluster.shard(5),
                layer()
                    .isa(Isa::Portable)
                    .plan(&[5, 5])
                    .unwrap()
                    .run(&images)
                    .unwrap(),
            );
            let local = plan.local();
            let output = cluster
                .install(|| local.run(&images[own.start * 100..own.end * 100]))
                .unwrap();
            assert_same_bits(&output, &whole[own.start * 150..own.end * 150]);
        },
    );
}

#[test]
fn the_callers_messages_never_meet_ours() {
    on_ranks(
        "library::the_callers_messages_never_meet_ours",
        &[2],
        |world| {
            let (cluster, other) = (
                Cluster::new(world).unwrap(),
                world.process_at_rank(1 - world.rank()),
            );
            let mut received = 0;
            mpi::request::scope(|scope| {
                // It has any tag, and would take the first message of a run on the same
                // communicator.
                let pending = other.immediate_receive_into(scope, &mut received);
                compare(&cluster, layer(), floats, floats);
                other.send(&42);
                pending.wait();
            });
            assert_eq!(received, 42);
        },
    );
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Error>, rank: usize, mention: &str) {
    let error = outcome.map(drop).unwrap_err();
    assert!(
        error.rank() == rank && error.to_string().contains(mention),
        "{error}"
    );
}

#[test]
fn a_fault_on_one_rank_is_an_error_on_all() {
    on_ranks(
        "library::a_fault_on_one_rank_is_an_error_on_all",
        &[3],
        |world| {
            let rank = world.rank() as usize;
            assert_fails(
                Cluster::builder().threads(2 - rank).build(world),
                2,
                "0 threads",
            );
            assert_fails(
                Cluster::builder().piece_bytes(1 << 31).build(world),
                0,
                "2147483648",
            );
            let cluster = Cluster::new(world).unwrap();
            assert_fails(
                cluster.agree(std::fs::metadata(if rank == 0 { "." } else { "absent" })),
                1,
                "rank 1: ",
            );

            assert_fails(
                cluster.plan::<f32, f32>(None, &[5, 5]),
                0,
                "must give a layer",
            );
            assert_fails(cluster.plan(Some(&layer().stride(0)), &[5, 5]), 0, "stride");
            let mixed = if rank == 2 {
                cluster.plan::<u8, u8>(None, &[]).map(drop)
            } else {
                cluster.plan(Some(&layer()), &[5, 5]).map(drop)
            };
            assert_fails(mixed, 2, "(u8, u8)");

            let plans = [[5, 5], [6, 6]].map(|size| cluster.plan(Some(&layer()), &size).unwrap());
            assert_fails(plans[0].run(&[0.0; 101]), 0, "101");
            assert_fails(
                plans[0].run_into(&[0.0; 100], &mut [0.0; 149]),
                0,
                "output has 149",
            );
            assert_fails(
                plans[0].run_with_residual(&[0.0; 100], &[0.0; 3], &mut [0.0; 150]),
                0,
                "residual has 3",
            );
            assert_fails(
                plans[rank % 2].run(&[0.0; 300]),
                1,
                "the root's takes [400, 600]",
            );

            assert_fails(
                cluster.matrix(Some(&[0f32; 5][..]), [2, 3], PackedMatrix::with_isa),
                0,
                "2 x 3",
            );
            let panicking = |b: Matrix<f32>, isa| {
                if rank == 1 {
                    panic!("on purpose")
                } else {
                    PackedMatrix::with_isa(b, isa)
                }
            };
            assert_fails(
                cluster.matrix(Some(&[0f32; 6][..]), [2, 3], panicking),
                1,
                "panicked",
            );

            compare(&cluster, layer(), floats, floats);
        },
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_failed_allocation_on_one_rank_is_an_error_on_all() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    on_ranks(
        "library::a_failed_allocation_on_one_rank_is_an_error_on_all",
        &[2],
        |world| {
            let cluster = Cluster::new(world).unwrap();
            let plan = cluster
                .plan(Some(&Conv::new(&[1f32][..], &[1, 1, 1])), &[1 << 24])
                .unwrap();
            let images = on_root(&cluster, vec![0.0; 2 << 24]);
            let before = getrlimit(Resource::As);
            if !cluster.is_root() {
                let status = std::fs::read_to_string("/proc/self/status").unwrap();
                let kibibytes: u64 = status
                    .split_whitespace()
                    .skip_while(|&word| word != "VmSize:")
                    .nth(1)
                    .unwrap()
                    .parse()
                    .unwrap();
                setrlimit(
                    Resource::As,
                    Rlimit {
                        current: Some((kibibytes << 10) + (100 << 20)),
                        ..before
                    },
                )
                .unwrap();
            }
            assert_fails(plan.run(&images), 1, "too large for memory");
            setrlimit(Resource::As, before).unwrap();
        },
    );
}

#[test]
fn mpi_without_threads_is_refused() {
    if is_rank() {
        let universe = mpi::initialize().unwrap();
        return println!("{}", Cluster::new(&universe.world()).unwrap_err());
    }
    let output = relaunch("library::mpi_without_threads_is_refused", 2);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout)
            .matches("expected Funneled")
            .count(),
        2,
        "{output:?}"
    );
}

/// The number of ranks of a cluster that is made on a new thread.
fn ranks_off_the_main_thread() -> Result<usize, Error> {
    std::thread::spawn(|| Ok(Cluster::new(&SimpleCommunicator::world())?.ranks()))
        .join()
        .unwrap()
}

#[test]
fn funneled_mpi_is_refused_off_the_main_thread() {
    on_ranks(
        "library::funneled_mpi_is_refused_off_the_main_thread",
        &[2],
        |world| {
            assert_fails(
                ranks_off_the_main_thread(),
                0,
                "only on the thread that initialised it",
            );
            assert_eq!(Cluster::new(world).unwrap().ranks(), 2);
        },
    );
}

#[test]
fn serialized_mpi_works_off_the_main_thread() {
    if is_rank() {
        let _universe = mpi::initialize_with_threading(mpi::Threading::Serialized).unwrap();
        return println!("{:?}", ranks_off_the_main_thread());
    }
    let output = relaunch("library::serialized_mpi_works_off_the_main_thread", 2);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout)
            .matches("Ok(2)")
            .count(),
        2,
        "{output:?}"
    );
}

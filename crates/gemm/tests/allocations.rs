//! A run allocates nothing once its workspace has grown. This counts the whole process, so it is a
//! program of its own. Nothing in it may start the global pool.

#[expect(
    dead_code,
    reason = "the guard pages and the random cases are for the other tests"
)]
#[path = "conv/common/mod.rs"]
mod common;

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use common::{instruction_sets, notice};
use conv_gemm::{Algorithm, Conv, Element, Isa, Layout, Quantization, Weight, Workspace};

struct Counting;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Allocation) -> *mut u8 {
        // Only the pool counts: the test harness has a thread of its own.
        ALLOCATED.fetch_add(layout.size() * usize::from(IN_POOL.get()), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Allocation) {
        FREED.fetch_add(layout.size() * usize::from(IN_POOL.get()), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local!(static IN_POOL: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

fn allocated_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.load(Relaxed);
    work();
    ALLOCATED.load(Relaxed) - before
}

/// The memory that a value holds of its own.
fn held_by<T>(make: impl FnOnce() -> T) -> usize {
    let live = || ALLOCATED.load(Relaxed).wrapping_sub(FREED.load(Relaxed));
    let (before, _value) = (live(), make());
    live().wrapping_sub(before)
}

/// A layer of each kind, with every algorithm that can do it in both floats and integers.
fn layers<X: Element, Y: Element>(
    weight: impl Weight<Input = X, Output = Y>,
) -> Vec<(&'static str, Conv<X, Y>)> {
    let conv =
        |shape: [usize; 4]| Conv::new(&vec![weight; shape.iter().product()], &shape).padding(1);
    let mut layers = vec![(
        "winograd",
        conv([64, 64, 3, 3]).algorithm(Algorithm::Winograd),
    )];
    for algorithm in [Algorithm::Auto, Algorithm::Gemm, Algorithm::Direct] {
        let kinds = [
            ("dense", conv([64, 64, 3, 3])),
            ("depthwise", conv([128, 1, 15, 15]).groups(128)),
            ("transposed", conv([64, 64, 4, 4]).transposed().stride(2)),
        ];
        layers.extend(kinds.map(|(kind, conv)| (kind, conv.algorithm(algorithm))));
    }
    layers
}

fn check_layer<X: Element, Y: Element>(kind: &str, conv: &Conv<X, Y>, workspace: &mut Workspace) {
    for isa in instruction_sets() {
        for layout in [Layout::Nchw, Layout::Nhwc] {
            let conv = conv.clone().isa(isa).layout(layout);
            let plan = conv.plan(&[40, 40]).unwrap();
            let name = format!(
                "{kind} layer of {} in {layout}, as {} on {isa}",
                std::any::type_name::<X>(),
                plan.name()
            );
            let bytes = held_by(|| conv.plan_variant(&[40, 40], plan.name()).unwrap());
            assert!(
                bytes < plan.weight_bytes() / 4,
                "a second plan holds {bytes} bytes: {name}"
            );

            if isa == Isa::Portable {
                notice(
                    "the allocations of a run are not checked on portable, where `matrixmultiply` \
                     makes its own",
                );
                continue;
            }
            let (input, mut output) = (
                vec![X::zeroed(); plan.input_len()],
                vec![Y::zeroed(); plan.output_len()],
            );
            plan.run_into(&input, &mut output, workspace).unwrap();
            let bytes = allocated_by(|| plan.run_into(&input, &mut output, workspace).unwrap());
            assert_eq!(bytes, 0, "a second run allocated: {name}");
        }
    }
}

/// A network with each kind of operator, in floats and in int8. Its tensors are in the workspace,
/// so it faults in no page either.
fn check_network(workspace: &mut Workspace) {
    use conv_net::{Activation, Graph, Input, Interpolation, Network, Tolerance, Window};

    let conv = |channels: usize| {
        Conv::new(&vec![0.01_f32; 16 * channels * 9], &[16, channels, 3, 3]).padding(1)
    };
    let graph = Graph::new();
    let x = graph.input(Layout::Nchw).conv(conv(4)).relu();
    let y = x
        .max_pool(Window::new(2))
        .conv(conv(16))
        .group_norm(4, 1e-5)
        .activation(Activation::Elu(0.3));
    let y = (y * y.global_avg_pool())
        .layer_norm(1e-5)
        .resize_by(&[2.0], Interpolation::Linear);
    graph.output(
        (graph.concat(&[x, y]).conv(conv(32)) + x).pixel_shuffle(2),
        Layout::Nchw,
    );
    let network: Network = graph.build().unwrap();
    let shape = [1, 4, 64, 64];
    let input = vec![1.0; 4 * 64 * 64];
    let small = network
        .calibrate(
            &[&[Input::new(&input, &shape)]],
            &Tolerance::new(f64::INFINITY),
            workspace,
        )
        .unwrap();
    for network in [network, small]
        .iter()
        .filter(|_| Isa::best() != Isa::Portable)
    {
        let mut output = vec![0.0; 4 * 128 * 128];
        let mut run = || {
            _ = network
                .plan(&[&shape])
                .unwrap()
                .run_into(&[&input], &mut [&mut output], workspace)
                .unwrap()
        };
        run();
        assert_eq!(allocated_by(run), 0, "a second run allocated:\n{network}");
    }
}

#[test]
fn only_first_runs_and_first_plans_allocate() {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(2)
        .build()
        .unwrap();
    // A thread allocates once when it first steals work, as it does for each of these.
    pool.broadcast(|_| {
        rayon::join(rayon::yield_now, || {
            std::thread::sleep(std::time::Duration::from_millis(50))
        });
        IN_POOL.set(true);
    });
    pool.install(|| {
        assert!(
            allocated_by(|| drop(std::hint::black_box(vec![1_u8; 100]))) >= 100,
            "nothing is counted"
        );
        let mut workspace = Workspace::new();
        let patches = Conv::new(&vec![1.0_f32; 700 * 700], &[1, 1, 700, 700])
            .transposed()
            .stride(700);
        let bytes = allocated_by(|| drop(patches.plan(&[2, 2]).unwrap()));
        assert!(
            bytes < 100 * 700 * 700,
            "{bytes} bytes to plan a layer of many phases"
        );
        check_network(&mut workspace);
        let fft = Conv::new(&vec![0.5_f32; 64 * 64 * 7 * 7], &[64, 64, 7, 7])
            .padding(1)
            .algorithm(Algorithm::Fft);
        check_layer("fft", &fft, &mut workspace);
        let depthwise = Conv::new(&vec![0.5_f32; 64 * 21 * 21], &[64, 1, 21, 21])
            .groups(64)
            .algorithm(Algorithm::Fft);
        check_layer("depthwise fft", &depthwise, &mut workspace);
        for (kind, conv) in layers(0.5_f32) {
            check_layer(kind, &conv, &mut workspace);
        }
        for (kind, conv) in layers(100_i8) {
            let conv = conv
                .input_quantization(Quantization::new(0.5, 3))
                .requantize(Quantization::new(9.0, 4));
            check_layer(kind, &conv, &mut workspace);
            let plan = conv.plan(&[40, 40]).unwrap();
            let bytes = held_by(|| {
                plan.with_input_quantization(Quantization::new(0.25, 7))
                    .unwrap()
            });
            assert!(
                bytes < plan.weight_bytes() / 4,
                "a new zero point holds {bytes} bytes: {kind} layer"
            );
        }
    });
}

/// Either could deadlock a caller who plans under a lock.
#[test]
fn planning_neither_starts_the_global_pool_nor_runs_other_tasks() {
    let plan = |algorithm| {
        Conv::new(&vec![0.5_f32; 256 * 256 * 9], &[256, 256, 3, 3])
            .algorithm(algorithm)
            .plan(&[20, 20])
    };
    let plan_all = || {
        Algorithm::ALL
            .iter()
            .for_each(|&algorithm| drop(plan(algorithm).unwrap()))
    };
    plan_all();
    let (image, alone) = (vec![1.0; 256 * 20 * 20], &mut Workspace::single_threaded());
    plan(Algorithm::Auto)
        .unwrap()
        .run_into(&image, &mut vec![0.0; 256 * 18 * 18], alone)
        .unwrap();
    assert!(
        rayon::ThreadPoolBuilder::new()
            .num_threads(1)
            .build_global()
            .is_ok(),
        "the global pool has started"
    );

    thread_local!(static PLANNING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    rayon::ThreadPoolBuilder::new()
        .num_threads(4)
        .build()
        .unwrap()
        .scope(|scope| {
            for _ in 0..2000 {
                scope.spawn(|_| {
                    assert!(!PLANNING.get(), "planning ran another task");
                    std::thread::sleep(std::time::Duration::from_micros(500));
                });
            }
            PLANNING.set(true);
            plan_all();
            PLANNING.set(false);
        });
}

//! A run allocates nothing once its workspace has grown. This counts the whole process, so it is a program of its own.

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use conv_gemm::{Algorithm, Conv, Isa, Layout, Workspace};

struct Counting;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Allocation) -> *mut u8 {
        // Only the pool counts: the test harness has a thread of its own.
        ALLOCATED.fetch_add(layout.size() * usize::from(IN_POOL.get()), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Allocation) {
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

#[test]
fn only_first_runs_and_first_plans_allocate() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    // A thread allocates once when it first steals work, as it does for each of these.
    pool.broadcast(|_| {
        rayon::join(rayon::yield_now, || std::thread::sleep(std::time::Duration::from_millis(50)));
        IN_POOL.set(true);
    });
    pool.install(|| {
        let mut workspace = Workspace::new();
        for (&algorithm, layout) in
            Algorithm::ALL.iter().flat_map(|algorithm| [(algorithm, Layout::Nchw), (algorithm, Layout::Nhwc)])
        {
            let kernel = if algorithm.to_string() == "fft" { 7 } else { 3 };
            let weights = vec![0.5_f32; 64 * 64 * kernel * kernel];
            let conv = Conv::new(&weights, &[64, 64, kernel, kernel]).padding(1).layout(layout).algorithm(algorithm);
            let plan = conv.plan(&[40, 40]).unwrap();
            assert!(
                allocated_by(|| drop(conv.plan(&[41, 40]).unwrap())) < plan.weight_bytes() / 4,
                "{algorithm} packed again"
            );

            let (input, mut output) = (vec![1.0; plan.input_len()], vec![0.0; plan.output_len()]);
            plan.run_into(&input, &mut output, &mut workspace).unwrap();
            let bytes = allocated_by(|| plan.run_into(&input, &mut output, &mut workspace).unwrap());
            // `matrixmultiply` allocates for itself.
            assert!(bytes == 0 || plan.isa() == Isa::Portable, "{algorithm} in {layout} allocated {bytes} bytes");
        }
    });
}

//! Threads that the caller lends.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use conv_gemm::{Pool, Workspace};

use crate::case::Case;
use crate::common::uniform;

/// It calls these indices, each on a thread of its own, whatever it is asked for.
struct Wilful {
    indices: Vec<usize>,
    asked_for: AtomicUsize,
}

impl Pool for Wilful {
    fn threads(&self) -> usize {
        5
    }

    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        self.asked_for.store(count, Relaxed);
        thread::scope(|scope| {
            self.indices
                .iter()
                .for_each(|&index| drop(scope.spawn(move || work(index))))
        });
    }
}

#[test]
fn whatever_a_pool_calls_each_output_is_written_once() {
    let case = Case::plain(16, 24, &[30, 30], 3, 1);
    let (plan, input) = (
        case.plan(&case.conv(&uniform(1, case.weights_len()))),
        uniform(2, case.input_len()),
    );
    let accumulated = |workspace: &mut Workspace| {
        let mut output = uniform(3, case.output_len());
        plan.run_with(
            conv_gemm::Run::new(&input, &mut output).accumulate(),
            workspace,
        )
        .unwrap();
        output
    };
    let wanted = accumulated(&mut Workspace::single_threaded());
    for indices in [
        vec![0, 1, 2, 3, 4],
        vec![],
        vec![3],
        vec![1, 1, 1, 0, 0],
        vec![2, 99],
    ] {
        let pool = Arc::new(Wilful {
            indices,
            asked_for: AtomicUsize::new(0),
        });
        assert!(
            accumulated(&mut Workspace::on(pool.clone())) == wanted,
            "{:?}",
            pool.indices
        );
        assert_eq!(pool.asked_for.load(Relaxed), 5);
    }
}

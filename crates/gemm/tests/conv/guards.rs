//! The guard pages that the other tests rely on are really there.

use std::ops::Range;
use std::os::fd::AsRawFd;

use conv_gemm::{Algorithm, Layout, Workspace};

use crate::allocator::with_last_buffer;
use crate::case::{Case, pool};
use crate::common::{Guarded, uniform};

/// Has the system copy the byte into a pipe, which fails where a read would crash.
fn is_readable(address: usize) -> bool {
    let (_reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the system checks the address, and only reads from it.
    unsafe { libc::write(writer.as_raw_fd(), std::ptr::without_provenance(address), 1) == 1 }
}

/// Both sides are guarded where the memory is a whole number of pages.
#[derive(Debug, PartialEq)]
enum Guard {
    Start,
    End,
    Both,
}

fn guard_of(memory: Range<usize>) -> Guard {
    assert!(is_readable(memory.start) && is_readable(memory.end - 1));
    match (is_readable(memory.start - 1), is_readable(memory.end)) {
        (false, true) => Guard::Start,
        (true, false) => Guard::End,
        (false, false) => Guard::Both,
        (true, true) => panic!("{memory:x?} has no guard"),
    }
}

#[test]
fn operands_are_guarded_on_the_side_that_is_asked_for() {
    for (at_end, side) in [(true, Guard::End), (false, Guard::Start)] {
        let operand = Guarded::new(&[7_u8; 5], at_end);
        let Range { start, end } = operand.as_ptr_range();
        assert_eq!(guard_of(start.addr()..end.addr()), side);
    }
}

#[test]
fn workspaces_are_guarded_on_either_side() {
    let guard_of_workspace = |channels| {
        let case = Case {
            layout: Layout::Nchw,
            ..Case::plain(channels, 8, &[9, 9], 3, 1)
        };
        let plan = case.plan(
            &case
                .conv(&uniform(1, case.weights_len()))
                .algorithm(Algorithm::Gemm),
        );
        let (input, mut output) = (uniform(2, case.input_len()), vec![0.0; case.output_len()]);
        let mut workspace = Workspace::new();
        let ((), memory) =
            with_last_buffer(|| plan.run_into(&input, &mut output, &mut workspace).unwrap());
        let memory = memory.expect("the workspace did not come from the guarding allocator");
        assert_eq!(memory.len(), workspace.bytes());
        guard_of(memory)
    };
    let guards: Vec<Guard> = pool(1).install(|| (1..=64).map(guard_of_workspace).collect());
    assert!(
        guards.contains(&Guard::End) && guards.contains(&Guard::Start),
        "{guards:?}"
    );
}

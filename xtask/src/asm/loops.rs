//! Finds loops in a function's control flow.
//!
//! Backward jumps would not do: the compiler moves blocks out of a loop's span, and jumps backward
//! outside loops.

use petgraph::Direction::Incoming;
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

use super::listing::{Function, Instruction};

/// Instructions by index, with an edge to each that may run next.
type Flow = DiGraphMap<usize, ()>;

/// The loops that hold a `wanted` instruction while no loop inside them does, in the order of the
/// listing.
pub fn innermost<'a>(
    function: &Function<'a>,
    wanted: fn(&Instruction) -> bool,
) -> Vec<Vec<Instruction<'a>>> {
    let mut loops = search(&control_flow(function), &|index| {
        function.instructions.get(index).is_some_and(wanted)
    });
    loops.sort();
    loops
        .iter()
        .map(|body| {
            body.iter()
                .map(|&index| function.instructions[index])
                .collect()
        })
        .collect()
}

fn search(flow: &Flow, is_wanted: &dyn Fn(usize) -> bool) -> Vec<Vec<usize>> {
    let mut loops = Vec::new();
    for mut body in kosaraju_scc(flow) {
        if body.len() == 1 || !body.iter().any(|&index| is_wanted(index)) {
            continue;
        }
        body.sort();
        let is_inside = |index: &usize| body.binary_search(index).is_ok();
        let is_entry = |index: &usize| {
            flow.neighbors_directed(*index, Incoming)
                .any(|from| !is_inside(&from))
        };
        let head = body.iter().copied().find(is_entry).unwrap_or(body[0]);
        // Without the edges back to the head, the cycles that remain are the nested loops.
        let edges = flow
            .all_edges()
            .filter(|(from, to, _)| is_inside(from) && is_inside(to) && *to != head);
        let nested = search(&Flow::from_edges(edges), is_wanted);
        if nested.is_empty() {
            loops.push(body)
        } else {
            loops.extend(nested)
        }
    }
    loops
}

fn control_flow(function: &Function) -> Flow {
    let mut flow = Flow::new();
    for (
        index,
        Instruction {
            mnemonic, operands, ..
        },
    ) in function.instructions.iter().enumerate()
    {
        if !matches!(*mnemonic, "jmp" | "ret" | "ud2" | "b" | "br" | "brk") {
            flow.add_edge(index, index + 1, ());
        }
        let is_arm_branch = mnemonic.starts_with("b.")
            || ["b", "br", "cbz", "cbnz", "tbz", "tbnz"].contains(mnemonic);
        if mnemonic.starts_with('j') || is_arm_branch {
            let target = operands.rsplit(' ').next().unwrap_or(operands);
            let labels = if target.starts_with(['r', 'x']) {
                &function.jump_table[..]
            } else {
                &[target]
            };
            for &target in labels.iter().filter_map(|label| function.labels.get(label)) {
                flow.add_edge(index, target, ());
            }
        }
    }
    flow
}

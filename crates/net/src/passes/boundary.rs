//! Converts the caller's tensors to channels last and the type that is computed in, and the results
//! back.

use conv_gemm::Layout;
use conv_pack::Format;

use super::program::{Program, Step, Work};
use crate::graph::node::{Nodes, Op};
use crate::graph::shapes::Shape;

/// Whether a tensor in this layout is other memory than channels last.
fn is_planar(shape: &Shape, layout: Layout) -> bool {
    layout == Layout::Nchw && shape.channels > 1 && shape.pixels() > 1
}

/// Makes the program's inputs and outputs those of the caller, whose elements have this format.
pub fn convert(program: &mut Program, graph: &Nodes, format: Format) {
    let readers = program.reader_counts();
    let mut imports = Vec::new();
    for index in 0..program.inputs.len() {
        let mut value = program.inputs[index];
        let Op::Input(layout) = graph.nodes[value].op else {
            unreachable!("an input is an input node")
        };
        let is_read = readers[value] > 0;
        // The steps that convert an input are found from the last to the first.
        if is_read && is_planar(&program.values[value].shape, layout) {
            let planes = program.add_twin(value);
            imports.push(Step::serving(Work::ToPixels, planes, value));
            value = planes;
        }
        if is_read && format != program.real {
            let narrow = program.add_twin(value);
            imports.push(Step::copy(narrow, value));
            value = narrow;
        }
        program.values[value].format = format;
        program.inputs[index] = value;
    }
    program.steps.splice(..0, imports.into_iter().rev());

    for (index, output) in graph.outputs.iter().enumerate() {
        let mut value = program.outputs[index];
        let has_own_memory =
            |step: &Step| step.result == value && !matches!(step.work, Work::Slice(_));
        // No step reads the caller's outputs.
        let mut is_private = readers[value] == 1 && program.steps.iter().any(has_own_memory);
        if is_planar(&program.values[value].shape, output.layout) {
            let planes = program.add_twin(value);
            program
                .steps
                .push(Step::serving(Work::ToPlanes, value, planes));
            value = planes;
            is_private = true;
        }
        if !is_private || format != program.real {
            let copy = program.add_twin(value);
            program.values[copy].format = format;
            program.steps.push(Step::copy(value, copy));
            value = copy;
        }
        program.outputs[index] = value;
    }
}

/// Lets a layer that is the whole program run channels first, which is quicker than turning its
/// tensors.
pub fn keep_planes(program: &mut Program) {
    let [
        Step {
            work: Work::ToPixels,
            operands: planes,
            ..
        },
        layer @ Step {
            work: Work::Layer { .. },
            ..
        },
        Step {
            work: Work::ToPlanes,
            operands: turned,
            result,
            nodes,
        },
    ] = &program.steps[..]
    else {
        return;
    };
    let is_chain = layer.operands == [program.steps[0].result]
        && *turned == [layer.result]
        && nodes.is_empty();
    if is_chain && planes.iter().all(|planes| program.inputs.contains(planes)) {
        let mut layer = Step {
            operands: planes.clone(),
            result: *result,
            ..layer.clone()
        };
        if let Work::Layer { form, .. } = &mut layer.work {
            form.layout = Layout::Nchw;
        }
        program.steps = vec![layer];
    }
}

//! Makes the operator of each step.

use conv_gemm::{Cancel, Result};
use conv_pack::Format;

use super::layers::{self, Tensors};
use super::places::Placed;
use crate::graph::node::Nodes;
use crate::ops::map::{Map, Stage};
use crate::ops::numbers::Real;
use crate::ops::shuffle::Shuffle;
use crate::ops::statistics::Statistics;
use crate::ops::transpose::Transpose;
use crate::ops::view::Operator;
use crate::ops::windows::Windows;
use crate::passes::program::{Step, Value, Work};

/// The operator of a step that is no guard. If it `overwrites`, an operand lies where its result
/// does.
pub fn operator(
    graph: &Nodes,
    placed: &Placed,
    step: &Step,
    overwrites: bool,
    cancel: &Cancel,
) -> Result<Box<dyn Operator>> {
    if let Work::Layer { layer, form } = &step.work {
        let input = step.operands[0];
        let tensors = Tensors {
            input: placed.view(input),
            output: placed.view(step.result),
            accumulates: overwrites,
        };
        return layers::plan(
            &graph.layers[*layer],
            form,
            &placed.program.values[input].shape.size,
            tensors,
            cancel,
        );
    }
    match placed.program.real {
        Format::F64 => between_layers::<f64>(placed, step, overwrites),
        _ => between_layers::<f32>(placed, step, overwrites),
    }
}

fn between_layers<R: Real>(
    placed: &Placed,
    step: &Step,
    overwrites: bool,
) -> Result<Box<dyn Operator>> {
    let operand = &placed.program.values[step.operands[0]];
    let result = &placed.program.values[step.result];
    let input = placed.view(step.operands[0]);
    let output = placed.view(step.result);
    let sizes = [&operand.shape.size[..], &result.shape.size];
    Ok(match (&step.work, &operand.scales) {
        (Work::Map(stages), _) => {
            let operands = step
                .operands
                .iter()
                .map(|&operand| placed.view(operand))
                .collect();
            Box::new(Map::<R>::new(
                &with_conversions(stages, operand, result),
                operands,
                output,
                overwrites,
            ))
        }
        (Work::Statistics(norm), None) => Box::new(Statistics::<R, R>::new(*norm, input)),
        (Work::Statistics(norm), Some(_)) => Box::new(Statistics::<u8, f32>::new(*norm, input)),
        (Work::Spatial(spatial), None) => {
            Box::new(Windows::<R, R>::new(spatial, sizes, input, output, 0.0)?)
        }
        (Work::Spatial(spatial), Some(scales)) => Box::new(Windows::<u8, f32>::new(
            spatial,
            sizes,
            input,
            output,
            scales.zero_point.into(),
        )?),
        (Work::PixelShuffle(factor), _) => {
            Box::new(Shuffle::<R>::new(*factor, sizes[0], input, output))
        }
        (Work::ToPixels, _) => Box::new(Transpose::<R>::to_pixels(input)),
        (Work::ToPlanes, _) => Box::new(Transpose::<R>::to_planes(input)),
        (Work::Layer { .. } | Work::Concat | Work::Slice(_) | Work::Guard(_), _) => {
            unreachable!("it is no operator between layers")
        }
    })
}

/// The stages of a map, with those that turn its operand's bytes into real values and its results
/// into bytes.
fn with_conversions(stages: &[Stage], operand: &Value, result: &Value) -> Vec<Stage> {
    if stages.is_empty() && operand.scales == result.scales {
        return Vec::new();
    }
    let decoding = operand
        .scales
        .iter()
        .map(|scales| Stage::Affine(scales.decoding()));
    let encoding = result
        .scales
        .iter()
        .map(|scales| Stage::Affine(scales.encoding()));
    decoding
        .chain(stages.iter().cloned())
        .chain(encoding)
        .collect()
}

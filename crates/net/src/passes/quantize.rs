//! Puts the layers that a calibration has chosen into int8, and keeps the tensors between them in
//! bytes where it can.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use conv_gemm::Result;
use conv_pack::{Format, ensure};

use super::fold::Int8;
use super::program::{Program, Step, Value, Work};
use super::scales::{self, Needs};
use crate::graph::node::{Nodes, Spatial};
use crate::int8::calibration::{Calibrated, Calibration};
use crate::int8::guard::Guard;
use crate::ops::map::Stage;

pub fn quantize(program: &mut Program, graph: &Nodes, calibration: &Calibration) -> Result<()> {
    let layers: Vec<Option<&Calibrated>> = (0..graph.layers.len())
        .map(|layer| calibration.layer(&graph.layer_name(layer)))
        .collect();
    let is_int8 = |step: &Step| matches!(step.work, Work::Layer { layer, .. } if layers[layer].is_some_and(Calibrated::is_int8));
    if !program.steps.iter().any(is_int8) {
        return Ok(());
    }
    for (index, layer) in layers.iter().enumerate() {
        let outline = graph.layers[index].outline()?;
        let fits =
            layer.is_none_or(|layer| layer.fits(outline.input_channels, outline.output_channels));
        ensure!(
            fits,
            "the calibration of {} is for a layer with other channels",
            graph.layer_name(index)
        );
    }

    let needs = scales::needs(program, graph, &layers);
    let follows_a_layer = values_after_layers(program);
    let is_bytes = choose_bytes(program, &is_int8, &needs, &follows_a_layer);
    scales::assign(program, graph, &is_bytes, &needs)?;

    let mut guarded = program
        .inputs
        .iter()
        .map(|&input| (input, Guard::FINITE))
        .collect::<HashMap<_, _>>();
    for step in &program.steps {
        if let Work::Layer { layer, .. } = step.work
            && let Some(layer) = layers[layer].filter(|_| !follows_a_layer[step.operands[0]])
        {
            guarded.insert(step.operands[0], Guard::around(&layer.input));
        }
    }

    // The floats that layers in int8 read, as bytes.
    let mut converted = HashMap::new();
    for mut step in std::mem::take(&mut program.steps) {
        for &operand in &step.operands {
            if let Some(guard) = guarded.remove(&operand) {
                let result = program.add_twin(operand);
                program
                    .steps
                    .push(Step::serving(Work::Guard(guard), operand, result));
            }
        }
        let operand = step.operands[0];
        if is_int8(&step) && !is_bytes[operand] {
            if let Entry::Vacant(entry) = converted.entry(operand) {
                let scales = scales::alone(
                    needs[operand]
                        .as_ref()
                        .expect("a calibrated layer reads it"),
                )?;
                let bytes = program.add_value(Value {
                    format: Format::U8,
                    scales: Some(scales),
                    ..program.values[operand].clone()
                });
                program.steps.push(Step::copy(operand, bytes));
                entry.insert(bytes);
            }
            step.operands[0] = converted[&operand];
        }
        let scales_of = |value: usize| program.values[value].scales.clone();
        let residual = step.residual().and_then(scales_of);
        match (&mut step.work, scales_of(step.operands[0])) {
            (Work::Layer { layer, form }, Some(input)) => {
                let input_means = layers[*layer]
                    .expect("only calibrated layers read bytes")
                    .input
                    .means(input.steps.len());
                form.int8 = Some(Int8 {
                    input,
                    input_means,
                    output: scales_of(step.result),
                    residual,
                });
            }
            (Work::Statistics(_), Some(scales)) => {
                let mean_of_bytes = program.add_twin(step.result);
                let decoding = Step::serving(
                    Work::Map(vec![Stage::Affine(scales.decoding())]),
                    mean_of_bytes,
                    step.result,
                );
                program.steps.push(Step {
                    result: mean_of_bytes,
                    ..step
                });
                step = decoding;
            }
            _ => (),
        }
        program.steps.push(step);
    }
    Ok(())
}

/// Which values depend on a layer. The others stay floats, so that a guard can look at them.
fn values_after_layers(program: &Program) -> Vec<bool> {
    let mut follows = vec![false; program.values.len()];
    for step in &program.steps {
        follows[step.result] = matches!(step.work, Work::Layer { .. })
            || step.operands.iter().any(|&operand| follows[operand]);
    }
    follows
}

/// Which values are bytes. It starts with all that could be, and takes them back until every step
/// agrees.
fn choose_bytes(
    program: &Program,
    is_int8: &dyn Fn(&Step) -> bool,
    needs: &[Option<Needs>],
    follows_a_layer: &[bool],
) -> Vec<bool> {
    let mut is_bytes = vec![false; program.values.len()];
    for step in &program.steps {
        let has_range = needs[step.result].is_some();
        let could_be = match &step.work {
            Work::Layer { form, .. } => is_int8(step) && has_range && form.is_homogeneous(),
            Work::Map(_) | Work::Concat => has_range,
            Work::Spatial(Spatial::Pad(pad)) => pad.value == 0.0,
            Work::Spatial(_) => true,
            _ => false,
        };
        is_bytes[step.result] = could_be && follows_a_layer[step.result];
    }
    program
        .outputs
        .iter()
        .for_each(|&output| is_bytes[output] = false);

    let readers = program.reader_counts();
    loop {
        let before = is_bytes.clone();
        for step in program.steps.iter().rev() {
            // The operand of a spatial operator, and the residual of a layer, must have the type of
            // the result.
            let twin = if matches!(step.work, Work::Spatial(_)) {
                Some(step.operands[0])
            } else {
                step.residual()
            };
            is_bytes[step.result] &= twin.is_none_or(|twin| is_bytes[twin]);
            for (position, &operand) in step.operands.iter().enumerate() {
                let gives_bytes = is_bytes[step.result];
                is_bytes[operand] &= match &step.work {
                    Work::Layer { .. } if position == 0 => is_int8(step),
                    Work::Layer { .. } | Work::Spatial(_) | Work::Concat => gives_bytes,
                    Work::Map(stages) => {
                        gives_bytes
                            && position == 0
                            && !stages
                                .iter()
                                .any(|stage| matches!(stage, Stage::LayerNorm(_)))
                    }
                    Work::Statistics(norm) => norm.is_none() && readers[operand] > 1,
                    _ => false,
                };
            }
        }
        if is_bytes == before {
            return is_bytes;
        }
    }
}

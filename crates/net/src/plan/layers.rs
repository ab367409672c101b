//! A layer of the engine as an operator.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use conv_gemm::{Cancel, Conv, Element, Plan, Result, Run, Workspace};

use crate::graph::layer::Layer;
use crate::ops::view::{Operator, Storages, View};
use crate::passes::fold::{Engine, Form};

/// A layer in one form. The [`Layer`] finds it again for as long as a plan holds it.
struct Built {
    form: Form,
    engine: Engine,
}

/// Where a layer's tensors lie.
#[derive(Clone, Copy)]
pub struct Tensors {
    pub input: View,
    pub output: View,
    /// Whether the residual, if there is one, lies where the output does.
    pub accumulates: bool,
}

struct Planned<X, Y> {
    plan: Plan<X, Y>,
    tensors: Tensors,
    built: Arc<Built>,
}

/// Plans a layer for an input of this spatial size.
pub fn plan(
    layer: &Layer,
    form: &Form,
    size: &[usize],
    tensors: Tensors,
    cancel: &Cancel,
) -> Result<Box<dyn Operator>> {
    fn typed<X: Element, Y: Element>(
        conv: &Conv<X, Y>,
        built: &Arc<Built>,
        size: &[usize],
        tensors: Tensors,
        cancel: &Cancel,
    ) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Planned {
            plan: conv.plan_unless(size, cancel)?,
            tensors,
            built: built.clone(),
        }))
    }
    cancel.check()?;
    let built = layer.find_or_make(
        |built: &Built| built.form == *form,
        || {
            Ok(Built {
                form: form.clone(),
                engine: form.engine(layer)?,
            })
        },
    )?;
    let line = [tensors.input.pixels];
    let size = if form.is_linear { &line } else { size };
    match &built.engine {
        Engine::Single(conv) => typed(conv, &built, size, tensors, cancel),
        Engine::Double(conv) => typed(conv, &built, size, tensors, cancel),
        Engine::BytesToFloats(conv) => typed(conv, &built, size, tensors, cancel),
        Engine::Bytes(conv) => typed(conv, &built, size, tensors, cancel),
    }
}

impl<X: Element, Y: Element> Operator for Planned<X, Y> {
    fn run(&self, storages: Storages<'_>, workspace: &mut Workspace) -> Result<()> {
        let Tensors {
            input,
            output,
            accumulates,
        } = self.tensors;
        let mut run = Run::new(
            cast_slice(storages.operands[0]),
            cast_slice_mut(storages.output),
        )
        .input_channels(input.first, input.pitch)
        .output_channels(output.first, output.pitch);
        if self.built.form.residual.is_some() {
            run = if accumulates {
                run.accumulate()
            } else {
                run.residual(cast_slice(storages.operands[1]))
            };
        }
        self.plan.run_with(run, workspace)
    }
}

//! The operators of a network in order, each with the memory of its tensors.

use std::ops::Range;

use conv_gemm::{Cancel, Precision, Result, Workspace};
use conv_pack::Format;

use super::arena::{Arena, Readable};
use super::operators::operator;
use super::places::Placed;
use crate::graph::node::Nodes;
use crate::int8::calibration::Calibration;
use crate::int8::guard::Guard;
use crate::ops::view::{Operator, Storages, View};
use crate::passes::program::{Program, Step, Work};
use crate::passes::{boundary, fuse, quantize};

/// All that decides a schedule, beside the graph and the shapes.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// The type of the caller's tensors.
    pub format: Format,
    pub fuses: bool,
    pub precision: Precision,
    pub calibration: Option<&'a Calibration>,
}

#[derive(Clone, Debug, PartialEq)]
enum Home {
    Input(usize),
    Output(usize),
    Arena(Range<usize>),
}

enum Action {
    Run(Box<dyn Operator>),
    Guard(Guard),
}

/// A step that is ready to run.
pub struct Entry {
    action: Action,
    /// An operand whose home is the output's gets overwritten.
    operands: Vec<Home>,
    output: Home,
    spare: Range<usize>,
    /// The views of the first operand and of the result.
    pub input_view: View,
    pub output_view: View,
    /// The graph's nodes that the step stands for, and its layer.
    pub nodes: Vec<usize>,
    pub layer: Option<usize>,
}

/// The caller's tensors, as bytes. Their lengths have been checked.
pub trait Tensors: Send {
    /// All the inputs by their numbers, and one output if a number is given.
    fn lend(&mut self, output: Option<usize>, borrower: &mut Borrower<'_>) -> Result<()>;
}

pub type Borrower<'b> =
    dyn for<'a> FnMut(&dyn Fn(usize) -> &'a [u8], &'a mut [u8]) -> Result<()> + 'b;

/// A function that is shown each entry once it has run, with the storages of its first operand and
/// of its result.
pub type Watcher<'a> = dyn FnMut(&Entry, &[u8], &[u8]) + Send + 'a;

/// How a run ended, if no error ended it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Done,
    /// A guard found an input unlike the calibration. The outputs are written in part.
    Unfamiliar,
}

pub struct Schedule {
    pub input_shapes: Vec<Vec<usize>>,
    pub output_shapes: Vec<Vec<usize>>,
    /// For each node, a bit for each axis of its result that has size 1.
    pub unit_axes: Vec<u8>,
    pub entries: Vec<Entry>,
    pub memory_bytes: usize,
}

impl Schedule {
    pub fn new(
        graph: &Nodes,
        settings: Settings<'_>,
        input_shapes: &[&[usize]],
        cancel: &Cancel,
    ) -> Result<Schedule> {
        let shapes = graph.shapes(input_shapes)?;
        let output_shapes = graph
            .outputs
            .iter()
            .map(|output| shapes[output.node].axes(output.layout))
            .collect();
        let unit_axes = shapes.iter().map(|shape| shape.unit_axes()).collect();
        let steps = fuse::steps(graph, Some(&shapes), settings.fuses);
        let real = if settings.format == Format::F64 {
            Format::F64
        } else {
            Format::F32
        };
        let mut program = Program::new(graph, shapes, steps, real);
        if let Some(calibration) = settings.calibration {
            quantize::quantize(&mut program, graph, calibration)?;
        }
        for step in &mut program.steps {
            if let Work::Layer { form, .. } = &mut step.work {
                form.is_fast = settings.precision == Precision::Fast && form.int8.is_none();
            }
        }
        boundary::convert(&mut program, graph, settings.format);
        if settings.fuses {
            boundary::keep_planes(&mut program);
        }
        let mut arena = Arena::default();
        let entries = entries(graph, &Placed::new(program), &mut arena, cancel)?;
        let input_shapes = input_shapes.iter().map(|shape| shape.to_vec()).collect();
        Ok(Schedule {
            input_shapes,
            output_shapes,
            unit_axes,
            entries,
            memory_bytes: arena.bytes,
        })
    }

    pub fn run(&self, tensors: &mut dyn Tensors, workspace: &mut Workspace) -> Result<Ending> {
        self.run_watched(tensors, workspace, &mut |_, _, _| ())
    }

    pub fn run_watched(
        &self,
        tensors: &mut dyn Tensors,
        workspace: &mut Workspace,
        watcher: &mut Watcher<'_>,
    ) -> Result<Ending> {
        workspace.with_memory(self.memory_bytes, |memory, workspace| {
            workspace.keeping_threads(|workspace| {
                for entry in &self.entries {
                    if entry.run(tensors, memory, workspace, watcher)? == Ending::Unfamiliar {
                        return Ok(Ending::Unfamiliar);
                    }
                }
                Ok(Ending::Done)
            })
        })?
    }
}

impl Entry {
    fn run(
        &self,
        tensors: &mut dyn Tensors,
        memory: &mut [u8],
        workspace: &mut Workspace,
        watcher: &mut Watcher<'_>,
    ) -> Result<Ending> {
        let in_arena = if let Home::Arena(room) = &self.output {
            room.clone()
        } else {
            0..0
        };
        let callers = if let Home::Output(index) = self.output {
            Some(index)
        } else {
            None
        };
        let mut ending = Ending::Done;
        tensors.lend(callers, &mut |input, callers_output| {
            let ([own_output, spare], readable) = Readable::split(memory, [&in_arena, &self.spare]);
            let output = if callers.is_some() {
                callers_output
            } else {
                own_output
            };
            let operands = std::array::from_fn(|index| match self.operands.get(index) {
                Some(Home::Input(index)) => input(*index),
                Some(home @ Home::Arena(room)) if *home != self.output => readable.get(room),
                _ => &[],
            });
            match &self.action {
                Action::Run(operator) => operator.run(
                    Storages {
                        operands,
                        output,
                        spare,
                    },
                    workspace,
                )?,
                Action::Guard(guard) if guard.admits(&self.input_view, operands[0]) => (),
                Action::Guard(_) => ending = Ending::Unfamiliar,
            }
            watcher(self, operands[0], output);
            Ok(())
        })?;
        Ok(ending)
    }
}

/// Plans each step, and gives each storage its memory from its first write to its last read.
fn entries(
    graph: &Nodes,
    placed: &Placed,
    arena: &mut Arena,
    cancel: &Cancel,
) -> Result<Vec<Entry>> {
    let program = &placed.program;
    let storage_of = |value: usize| placed.places[value].storage;
    let mut homes: Vec<Option<Home>> = vec![None; program.values.len()];
    program
        .inputs
        .iter()
        .enumerate()
        .for_each(|(index, &value)| homes[value] = Some(Home::Input(index)));
    program
        .outputs
        .iter()
        .enumerate()
        .for_each(|(index, &value)| homes[value] = Some(Home::Output(index)));
    let mut last_uses = vec![0; program.values.len()];
    for (index, step) in program.steps.iter().enumerate() {
        step.operands
            .iter()
            .chain([&step.result])
            .for_each(|&value| last_uses[storage_of(value)] = index);
    }

    let mut entries = Vec::with_capacity(program.steps.len());
    for (index, step) in program.steps.iter().enumerate() {
        let home_of = |&value: &usize| {
            homes[storage_of(value)]
                .clone()
                .expect("an operand has been written")
        };
        let operands: Vec<Home> = step.operands.iter().map(home_of).collect();
        let storage = storage_of(step.result);
        let dies_here = |&value: &usize| {
            last_uses[storage_of(value)] == index && matches!(home_of(&value), Home::Arena(_))
        };
        let overwritten = overwritable(placed, step)
            .filter(dies_here)
            .filter(|_| homes[storage].is_none());
        let action;
        let output;
        if let Work::Guard(guard) = step.work {
            action = Action::Guard(guard);
            output = Home::Arena(0..0);
        } else {
            if let Some(value) = overwritten {
                homes[storage] = homes[storage_of(value)].take();
            } else if homes[storage].is_none() {
                let whole = &program.values[storage];
                homes[storage] = Some(Home::Arena(
                    arena.take(whole.shape.len() * whole.format.bytes())?,
                ));
            }
            let node = graph
                .layer_node(&step.nodes)
                .unwrap_or(program.values[step.result].node);
            let operator = operator(graph, placed, step, overwritten.is_some(), cancel);
            action = Action::Run(operator.map_err(|error| graph.blame(node, error))?);
            output = homes[storage].clone().expect("it has just got one");
        }
        let spare = if let Action::Run(operator) = &action {
            arena.take(operator.spare_bytes())?
        } else {
            0..0
        };
        arena.free(&spare);
        for &value in step
            .operands
            .iter()
            .chain([&step.result])
            .filter(|&&value| last_uses[storage_of(value)] == index)
        {
            if let Some(Home::Arena(room)) = &homes[storage_of(value)] {
                arena.free(room);
            }
        }
        entries.push(Entry {
            action,
            operands,
            output,
            spare,
            input_view: placed.view(step.operands[0]),
            output_view: placed.view(step.result),
            nodes: step.nodes.clone(),
            layer: if let Work::Layer { layer, .. } = step.work {
                Some(layer)
            } else {
                None
            },
        });
    }
    // An empty batch has been checked and planned like any other, and has nothing to run.
    entries.retain(|entry| entry.output_view.batch > 0);
    Ok(entries)
}

/// The operand that a step could write its result over. That touches half the memory.
fn overwritable(placed: &Placed, step: &Step) -> Option<usize> {
    let operand = if matches!(step.work, Work::Map(_)) {
        step.operands[0]
    } else {
        step.residual()?
    };
    let storage = placed.places[operand].storage;
    let is_read_once = step
        .operands
        .iter()
        .filter(|&&other| placed.places[other].storage == storage)
        .count()
        == 1;
    let view = placed.view(operand);
    (is_read_once && view.is_dense() && view == placed.view(step.result)).then_some(operand)
}

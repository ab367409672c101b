//! Decides which values share a *storage*: a tensor without gaps, of which each has some channels.
//!
//! A slice lies in its operand. The parts of a concatenation are written straight into it where
//! their steps allow that, and are copied otherwise. A concatenation whose parts also stand side by
//! side in a later one lies within that, so a densely connected block copies nothing twice.

use std::collections::HashSet;

use crate::ops::view::View;
use crate::passes::fold::Scales;
use crate::passes::program::{Program, Step, Value, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    /// The value that fills the storage.
    pub storage: usize,
    pub first_channel: usize,
}

impl Place {
    fn own(value: usize) -> Place {
        Place {
            storage: value,
            first_channel: 0,
        }
    }

    fn moved(self, channels: usize) -> Place {
        Place {
            first_channel: self.first_channel + channels,
            ..self
        }
    }
}

/// A program without concatenations and slices, and the place of each value.
pub struct Placed {
    pub program: Program,
    pub places: Vec<Place>,
}

impl Placed {
    pub fn new(program: Program) -> Placed {
        let wishes = wishes(&program);
        let mut placed = Placed {
            places: (0..program.values.len()).map(Place::own).collect(),
            program,
        };
        // The parts that have been copied, and where to.
        let mut copied = HashSet::new();
        let residuals: HashSet<usize> = placed
            .program
            .steps
            .iter()
            .filter_map(Step::residual)
            .collect();
        for mut step in std::mem::take(&mut placed.program.steps) {
            let result = step.result;
            match step.work {
                Work::Slice(first) => {
                    placed.places[result] = placed.places[step.operands[0]].moved(first)
                }
                Work::Guard(_) => {
                    placed.places[result] = placed.places[step.operands[0]];
                    placed.program.steps.push(step);
                }
                Work::Concat => {
                    placed.places[result] = wishes[result].unwrap_or(Place::own(result));
                    for (part, place) in parts(&placed.program, &step, placed.places[result]) {
                        if placed.places[part] != place && copied.insert((part, place)) {
                            placed.copy_into(part, place);
                        }
                    }
                }
                _ => {
                    // The engine takes a residual only as a whole tensor.
                    if let Some(residual) = step
                        .residual()
                        .filter(|&residual| !placed.view(residual).is_dense())
                    {
                        step.operands[1] = placed.copy_out(residual);
                    }
                    let can_write_part = matches!(
                        step.work,
                        Work::Layer { .. }
                            | Work::Map(_)
                            | Work::Spatial(_)
                            | Work::PixelShuffle(_)
                    );
                    let reads = |storage| {
                        step.operands
                            .iter()
                            .any(|&operand| placed.places[operand].storage == storage)
                    };
                    let wish = wishes[result].filter(|wish| {
                        can_write_part && !reads(wish.storage) && !residuals.contains(&result)
                    });
                    placed.places[result] = wish.unwrap_or(Place::own(result));
                    placed.program.steps.push(step);
                }
            }
        }
        placed
    }

    pub fn view(&self, value: usize) -> View {
        let Value { shape, format, .. } = &self.program.values[value];
        let Place {
            storage,
            first_channel,
        } = self.places[value];
        let pitch = self.program.values[storage].shape.channels;
        View {
            format: *format,
            batch: shape.batch,
            pixels: shape.pixels(),
            channels: shape.channels,
            first: first_channel,
            pitch,
        }
    }

    /// A copy of a value in a storage of its own.
    fn copy_out(&mut self, value: usize) -> usize {
        let copy = self.program.add_twin(value);
        self.places.push(Place::own(copy));
        self.program.steps.push(Step::copy(value, copy));
        copy
    }

    fn copy_into(&mut self, mut value: usize, place: Place) {
        // No step reads the storage that it writes.
        if self.places[value].storage == place.storage {
            value = self.copy_out(value);
        }
        let copy = self.program.add_value(as_part(&self.program, value, place));
        self.places.push(place);
        self.program.steps.push(Step::copy(value, copy));
    }
}

/// What a value becomes at a place: it takes the type and the scales of the storage.
fn as_part(program: &Program, value: usize, place: Place) -> Value {
    let whole = &program.values[place.storage];
    let value = &program.values[value];
    let part = |whole: &Scales| Scales {
        steps: whole.steps[place.first_channel..][..value.shape.channels].to_vec(),
        ..*whole
    };
    Value {
        format: whole.format,
        scales: whole.scales.as_ref().map(part),
        ..value.clone()
    }
}

/// The parts of a concatenation at a place, each with its own place.
fn parts(program: &Program, concat: &Step, mut place: Place) -> Vec<(usize, Place)> {
    let with_place = |&part: &usize| {
        let own = place;
        place = place.moved(program.values[part].shape.channels);
        (part, own)
    };
    concat.operands.iter().map(with_place).collect()
}

/// For each value, a place in a later concatenation that it could have as it is.
fn wishes(program: &Program) -> Vec<Option<Place>> {
    let readers = program.reader_counts();
    let fits = |value: usize, place: Place| {
        // No step reads the caller's outputs.
        let is_readable = readers[value] == 1 || !program.outputs.contains(&place.storage);
        is_readable && as_part(program, value, place).scales == program.values[value].scales
    };
    let mut wishes: Vec<Option<Place>> = vec![None; program.values.len()];
    for step in program
        .steps
        .iter()
        .rev()
        .filter(|step| matches!(step.work, Work::Concat))
    {
        let has_all_parts = |&start: &Place| {
            parts(program, step, start)
                .iter()
                .all(|&(part, place)| wishes[part] == Some(place))
        };
        let within_later = wishes[step.operands[0]]
            .filter(has_all_parts)
            .filter(|&start| fits(step.result, start));
        wishes[step.result] = wishes[step.result].or(within_later);
        for (part, place) in parts(
            program,
            step,
            wishes[step.result].unwrap_or(Place::own(step.result)),
        ) {
            if wishes[part].is_none() && fits(part, place) {
                wishes[part] = Some(place);
            }
        }
    }
    wishes
}

//! Random graphs against plain loops.

use std::ops::Range;

use conv_net::{Input, Network, Number, Output, Precision, Tolerance, Workspace, bf16, f16};

use crate::random::{Case, case};

/// The seeds of the random graphs, which are the same on every run. `PROPTEST_RNG_SEED` picks
/// others, and `CASES_PERCENT` more or fewer.
fn seeds(count: u64) -> Range<u64> {
    let read =
        |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let first = read("PROPTEST_RNG_SEED", 1) * 1_000_000;
    first..first + (count * read("CASES_PERCENT", 100)).div_ceil(100)
}

/// A case's inputs in one type.
struct Inputs<T> {
    values: Vec<Vec<T>>,
    shapes: Vec<Vec<usize>>,
}

impl<T: Number> Inputs<T> {
    fn new(case: &Case, narrow: fn(f64) -> T) -> Self {
        let values = case
            .inputs
            .iter()
            .map(|input| input.values.iter().copied().map(narrow).collect())
            .collect();
        Inputs {
            values,
            shapes: case
                .inputs
                .iter()
                .map(|input| input.shape.clone())
                .collect(),
        }
    }

    fn all(&self) -> Vec<Input<'_, T>> {
        self.values
            .iter()
            .zip(&self.shapes)
            .map(|(values, shape)| Input::new(values, shape))
            .collect()
    }

    fn last_image(&self) -> Self {
        let batch = self.shapes[0][0];
        let values = self
            .values
            .iter()
            .map(|values| values[values.len() / batch * (batch - 1)..].to_vec())
            .collect();
        Inputs {
            values,
            shapes: self
                .shapes
                .iter()
                .map(|shape| [&[1], &shape[1..]].concat())
                .collect(),
        }
    }
}

/// The outputs, once they have shown the same bits under the cuts of many threads, and for an image
/// on its own.
fn steady_outputs<T: Number>(
    network: &Network<T>,
    inputs: &Inputs<T>,
    seed: u64,
) -> Vec<Output<T>> {
    let outputs = network
        .run(&inputs.all(), &mut Workspace::single_threaded())
        .unwrap();
    let workspace =
        &mut Workspace::cut_for([2, 3, 16, 64, 256][seed as usize % 5]).always_sharing();
    assert!(
        network.run(&inputs.all(), workspace).unwrap() == outputs,
        "threads change seed {seed}:\n{network}"
    );
    for (alone, whole) in network
        .run(&inputs.last_image().all(), workspace)
        .unwrap()
        .iter()
        .zip(&outputs)
    {
        assert!(
            whole.values.ends_with(&alone.values),
            "the batch changes seed {seed}:\n{network}"
        );
    }
    outputs
}

/// The largest error of any output, over the largest value in the case.
fn error<T: Number>(outputs: &[Output<T>], case: &Case) -> f64 {
    assert!(
        outputs
            .iter()
            .map(|output| &output.shape)
            .eq(case.outputs.iter().map(|output| &output.shape))
    );
    let pairs = outputs
        .iter()
        .zip(&case.outputs)
        .flat_map(|(got, wanted)| got.values.iter().zip(&wanted.values));
    pairs
        .map(|(&got, wanted)| (got.into() - wanted).abs() / case.scale)
        .max_by(f64::total_cmp)
        .unwrap()
}

fn check_floats<T: Number>(count: u64, narrow: fn(f64) -> T, precision: Precision, bound: f64) {
    for seed in seeds(count) {
        let case = case(seed, size_of::<T>() == 8);
        let fused = case.graph.build::<T>().unwrap().precision(precision);
        for network in [fused.unfused(), fused] {
            let error = error(
                &steady_outputs(&network, &Inputs::new(&case, narrow), seed),
                &case,
            );
            assert!(
                error <= bound,
                "seed {seed} is off by {error:e}:\n{network}"
            );
        }
    }
}

#[test]
fn any_graph_is_right_in_f32() {
    check_floats(400, |value| value as f32, Precision::Full, 5e-5);
}

#[test]
fn any_graph_is_right_in_f64() {
    check_floats(100, |value| value, Precision::Full, 1e-12);
}

#[test]
fn any_graph_is_right_in_half_precision() {
    check_floats(30, f16::from_f64_const, Precision::Full, 6e-4);
    check_floats(30, bf16::from_f64_const, Precision::Full, 4e-3);
}

#[test]
fn any_graph_is_near_in_the_fast_precision() {
    check_floats(40, |value| value as f32, Precision::Fast, 4e-3);
}

#[test]
fn any_graph_is_near_in_int8() {
    let mut errors = Vec::new();
    for seed in seeds(400) {
        let case = case(seed, false);
        let network: Network = case.graph.build().unwrap();
        if !network.to_string().contains("layer ") {
            continue;
        }
        let inputs = Inputs::new(&case, |value| value as f32);
        let small = network
            .calibrate(
                &[&inputs.all()],
                &Tolerance::new(f64::INFINITY),
                &mut Workspace::new(),
            )
            .unwrap();
        for network in [small.unfused(), small] {
            let error = error(&steady_outputs(&network, &inputs, seed), &case);
            assert!(error < 0.08, "seed {seed} is off by {error}:\n{network}");
            errors.push(error);
        }
    }
    let in_bytes = errors.iter().filter(|&&error| error > 1e-4).count();
    assert!(
        2 * in_bytes > errors.len(),
        "only {in_bytes} of {} runs have the errors of int8",
        errors.len()
    );
}

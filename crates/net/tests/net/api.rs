//! What is fused and shared, hard data, and what is refused.

use std::sync::Arc;

use conv_gemm::{Cancel, Pool};
use conv_net::{
    Activation, BatchNorm, Conv, Error, Graph, Input, Interpolation, Layer, Layout, Network,
    PaddingMode, Tensor, Window, Workspace,
};

use crate::plain::Plain;

pub fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// A layer of 3x3 that keeps the size.
pub fn conv(channels: usize, filters: usize) -> Conv {
    let gain = (1.5 / channels as f32).sqrt();
    let weights: Vec<f32> = noise(filters * channels * 9, 7)
        .iter()
        .map(|weight| weight * gain)
        .collect();
    Conv::new(&weights, &[filters, channels, 3, 3]).padding(1)
}

/// The network of one input and one output, both channels last.
pub fn network(
    body: impl for<'g> Fn(&'g Graph, Tensor<'g>) -> Tensor<'g>,
) -> Result<Network, Error> {
    let graph = Graph::new();
    graph.output(body(&graph, graph.input(Layout::Nhwc)), Layout::Nhwc);
    graph.build()
}

pub fn run(network: &Network, values: &[f32], shape: &[usize]) -> Vec<f32> {
    network
        .run(&[Input::new(values, shape)], &mut Workspace::new())
        .unwrap()
        .remove(0)
        .values
}

/// How many passes over memory a network takes.
pub fn passes(network: &Network, values: &[f32], shape: &[usize]) -> usize {
    let plan = network.plan(&[shape]).unwrap();
    let mut output = vec![0.0; plan.output_shapes()[0].iter().product()];
    plan.profile(&[values], &mut [&mut output], &mut Workspace::new())
        .unwrap()
        .len()
}

#[test]
fn printing_shows_what_is_fused() {
    let norm = BatchNorm {
        mean: &[0.0; 4],
        variance: &[1.0; 4],
        weight: &[1.0; 4],
        bias: &[0.0; 4],
        epsilon: 1e-5,
    };
    let network = network(|_, x| {
        let y = x
            .pad(&[1; 4], PaddingMode::Reflect)
            .conv(conv(4, 4).padding(0))
            .batch_norm(norm)
            .activation(Activation::Silu)
            + x;
        let y = y
            .group_norm(2, 1e-5)
            .named("norm")
            .affine(&[2.0], &[1.0])
            .relu();
        y * y
            .global_avg_pool()
            .named("squeeze")
            .conv(Layer::named("excite", conv(4, 4)))
            .activation(Activation::HardSigmoid)
    });
    let lines = [
        "layer 0: pad + conv2d + batch_norm + silu + add",
        "norm: group_norm + affine + relu",
        "squeeze: global_avg_pool",
        "excite: conv2d + hardsigmoid",
        "node 12: mul",
    ];
    assert_eq!(network.unwrap().to_string(), lines.join("\n"));
}

#[test]
fn a_nearest_resize_becomes_part_of_the_layer_after_it() {
    let values = noise(2 * 5 * 6 * 3, 1);
    let layers = [
        conv(3, 4),
        conv(3, 4).padding([0, 2, 1, 0]),
        Conv::new(&noise(24, 2), &[4, 3, 2, 1]).padding(conv_gemm::Padding::SameLower),
    ];
    for (layer, size) in layers
        .iter()
        .flat_map(|layer| [[10, 12], [20, 6]].map(|size| (layer, size)))
    {
        let fused = network(|_, x| {
            x.resize_to(size, Interpolation::Nearest)
                .conv(layer.clone())
        })
        .unwrap();
        assert_eq!(passes(&fused, &values, &[2, 5, 6, 3]), 1);
        let [got, wanted] =
            [&fused, &fused.unfused()].map(|network| run(network, &values, &[2, 5, 6, 3]));
        assert!(
            got.len() == wanted.len()
                && got
                    .iter()
                    .zip(wanted)
                    .all(|(got, wanted)| (got - wanted).abs() < 1e-5)
        );
    }
}

#[test]
fn a_long_chain_shares_its_buffers() {
    let layer = Layer::from(conv(8, 8));
    let chain =
        network(|_, x| (0..50).fold(x, |x, _| (x.conv(&layer).relu().conv(&layer) + x).relu()))
            .unwrap();
    assert_eq!(
        chain.plan(&[&[1, 16, 16, 8]]).unwrap().memory_bytes(),
        2 * 16 * 16 * 8 * 4
    );
}

#[test]
fn a_dense_block_copies_only_its_input() {
    let block = network(|graph, x| {
        let mut parts = vec![x];
        for count in 1..=4 {
            parts.push(graph.concat(&parts).relu().conv(conv(4 * count, 4)));
        }
        graph.concat(&parts).conv(conv(20, 4))
    });
    assert_eq!(
        passes(&block.unwrap(), &[0.0; 100], &[1, 5, 5, 4]),
        1 + 4 * 2 + 1
    );
}

#[test]
fn norms_keep_their_digits_where_the_mean_is_far_above_the_spread() {
    let mut rng = fastrand::Rng::with_seed(1);
    let page = Plain::from_fn(1, 40, [1, 90, 70], |_, _, _| {
        f64::from(1000.0 + 3.5 * rng.f32())
    });
    let values: Vec<f32> = page
        .in_layout(Layout::Nhwc)
        .iter()
        .map(|&value| value as f32)
        .collect();
    let norms = [
        (
            network(|_, x| x.group_norm(4, 1e-5)),
            page.normalized(10, true, 1e-5),
        ),
        (
            network(|_, x| x.instance_norm(1e-5)),
            page.normalized(1, true, 1e-5),
        ),
        (
            network(|_, x| x.layer_norm(1e-5)),
            page.normalized(40, false, 1e-5),
        ),
    ];
    for (network, wanted) in norms {
        let got = run(&network.unwrap(), &values, &[1, 90, 70, 40]);
        assert!(
            got.iter()
                .zip(wanted.in_layout(Layout::Nhwc))
                .all(|(&got, wanted)| (f64::from(got) - wanted).abs() < 1e-4)
        );
    }
}

#[test]
fn a_nan_is_the_maximum_wherever_it_lies() {
    let pool = network(|_, x| x.max_pool(Window::new(3))).unwrap();
    for position in 0..3 * 41 {
        let mut values = noise(3 * 41, 1);
        values[position] = f32::NAN;
        let nans: Vec<bool> = run(&pool, &values, &[1, 3, 41])
            .iter()
            .map(|value| value.is_nan())
            .collect();
        assert_eq!(
            nans,
            Vec::from_iter((0..41).map(|channel| channel == position % 41))
        );
    }
}

#[test]
fn vectors_tokens_and_an_empty_batch_run() {
    let sum = network(|_, x| x.linear(Conv::new(&[1.0_f32, 10.0], &[1, 2, 1]))).unwrap();
    assert_eq!(run(&sum, &[1.0, 2.0, 3.0, 4.0], &[2, 2]), [21.0, 43.0]);
    assert_eq!(run(&sum, &[1.0, 2.0, 3.0, 4.0], &[1, 2, 2]), [21.0, 43.0]);
    assert!(run(&sum, &[], &[0, 5, 2]).is_empty());
    let tokens = network(|_, x| x.reshape_pixels(&[4]).max_pool(Window::new(4))).unwrap();
    assert_eq!(run(&tokens, &[1.0, 2.0, 4.0, 3.0], &[1, 2, 2, 1]), [4.0]);
}

#[test]
fn a_fault_names_its_node() {
    type Body = for<'g> fn(&'g Graph, Tensor<'g>) -> Tensor<'g>;
    let faults: [(Body, &str); 17] = [
        (
            |_, x| x.conv(conv(3, 4)),
            "4 channels, but its weights are for 3",
        ),
        (
            |_, x| x.conv(conv(4, 4).dilation(9)),
            "the filter reaches over 19",
        ),
        (
            |_, x| x.conv(Conv::new(&[1.0_f32], &[4, 4, 1, 1])),
            "16 elements",
        ),
        (
            |_, x| x.conv(Conv::from_f64(&[1.0; 4], &[1, 4, 1, 1])),
            "f64",
        ),
        (|_, x| x.linear(conv(4, 4)), "[outputs, inputs, 1]"),
        (
            |_, x| x.linear(Conv::new(&[1.0_f32; 16], &[4, 4, 1]).stride(2).padding(1)),
            "no stride or padding",
        ),
        (
            |_, x| x + x.max_pool(Window::new(2)),
            "[6, 6] and 4 of [3, 3]",
        ),
        (
            |graph, x| graph.concat(&[x, x.global_max_pool()]),
            "[6, 6] and [1, 1]",
        ),
        (|graph, _| graph.concat(&[]), "0 operands"),
        (|_, x| x.slice(2..5), "2..5"),
        (
            |_, x| x.affine(&[1.0; 3], &[0.0]),
            "3 numbers for 4 channels",
        ),
        (|_, x| x.group_norm(3, 1e-5), "3 groups"),
        (|_, x| x.max_pool(Window::new(7)), "7 positions"),
        (|_, x| x.avg_pool(Window::new(2).stride(0)), "at least 1"),
        (
            |_, x| x.resize_by(&[f64::NAN], Interpolation::Linear),
            "at least 1",
        ),
        (
            |_, x| x.resize_to(usize::MAX, Interpolation::Linear),
            "too large",
        ),
        (
            |_, x| x.pad(&[isize::MIN, 0, 0, 0], PaddingMode::Zeros),
            "at least 1",
        ),
    ];
    for (body, words) in faults {
        let planned = network(|graph, x| body(graph, x).named("culprit"))
            .and_then(|network| network.plan(&[&[1, 6, 6, 4]]));
        let message = planned.unwrap_err().to_string();
        assert!(
            message.starts_with("culprit (") && message.contains(words),
            "{message}"
        );
    }
}

#[test]
fn wrong_tensors_are_refused() {
    let network = network(|_, x| x.relu()).unwrap();
    let plan = network.plan(&[&[1, 2]]).unwrap();
    let workspace = &mut Workspace::new();
    let other = Graph::new();
    other.output(Graph::new().input(Layout::Nchw), Layout::Nchw);
    let errors = [
        (network.plan(&[]).unwrap_err(), "1 inputs"),
        (network.plan(&[&[2]]).unwrap_err(), "needs a batch"),
        (
            plan.run_into(&[&[0.0; 3]], &mut [&mut [0.0; 2]], workspace)
                .unwrap_err(),
            "input 0 has 3 elements",
        ),
        (
            plan.run_into(&[&[0.0; 2]], &mut [], workspace).unwrap_err(),
            "1 outputs",
        ),
        (Graph::new().build::<f32>().unwrap_err(), "no output"),
        (other.build::<f32>().unwrap_err(), "another graph"),
    ];
    errors
        .iter()
        .for_each(|(error, words)| assert!(error.to_string().contains(words), "{error}"));
}

#[test]
fn a_run_can_be_cancelled() {
    let mut workspace = Workspace::new();
    workspace.set_cancel(Arc::new(Cancel::when(|| true)));
    let pool = network(|_, x| x.max_pool(Window::new(2))).unwrap();
    assert_eq!(
        pool.run(&[Input::new(&[0.0; 2], &[1, 2, 1])], &mut workspace),
        Err(Error::Cancelled)
    );
}

/// A pool that starts its indices from the last, on threads of their own or one after another.
struct Backwards {
    has_threads: bool,
}

impl Pool for Backwards {
    fn threads(&self) -> usize {
        5
    }

    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        std::thread::scope(|scope| {
            (0..count).rev().for_each(|index| {
                if self.has_threads {
                    drop(scope.spawn(move || work(index)))
                } else {
                    work(index)
                }
            })
        });
    }
}

#[test]
fn threads_share_a_network_on_any_pool() {
    let network = network(|_, x| {
        x.conv(conv(16, 16))
            .instance_norm(1e-5)
            .conv(conv(16, 16))
            .global_avg_pool()
    })
    .unwrap();
    std::thread::scope(|scope| {
        for has_threads in [true, false] {
            let network = &network;
            scope.spawn(move || {
                let workspace = &mut Workspace::on(Arc::new(Backwards { has_threads }));
                for side in 40..50 {
                    let values = noise(side * side * 16, 1);
                    let shape = [1, side, side, 16];
                    assert_eq!(
                        network
                            .run(&[Input::new(&values, &shape)], workspace)
                            .unwrap()[0]
                            .values,
                        run(network, &values, &shape)
                    );
                }
            });
        }
    });
}

#[test]
fn a_pool_with_few_outputs_is_divided_by_its_channels() {
    let network = network(|_, x| x.adaptive_max_pool([2, 1])).unwrap();
    let input: Vec<f32> = (0..2 * 4 * 3 * 96)
        .map(|index| (index * 37 % 101) as f32)
        .collect();
    let outputs = network
        .run(
            &[Input::new(&input, &[2, 4, 3, 96])],
            &mut Workspace::cut_for(64),
        )
        .unwrap();
    let largest = |window: &[f32], channel: usize| {
        window[channel..]
            .iter()
            .step_by(96)
            .copied()
            .fold(0.0, f32::max)
    };
    let wanted = input
        .chunks(6 * 96)
        .flat_map(|window| (0..96).map(move |channel| largest(window, channel)));
    assert_eq!(outputs[0].values, wanted.collect::<Vec<_>>());
}

#[test]
fn a_tensor_has_no_example_shape_unless_examples_lead_to_one() {
    let graph = Graph::new();
    let known = graph.input_like(&[1, 3, 8, 8], Layout::Nchw);
    let unknown = graph.input(Layout::Nchw);
    let shapeless = [
        known + unknown,
        known.conv(conv(4, 4)).relu(),
        graph.concat(&[]),
        graph.input_like(&[1], Layout::Nhwc),
        graph
            .input_like(&[1, usize::MAX, 2], Layout::Nchw)
            .flatten(),
    ];
    for tensor in shapeless {
        assert_eq!(tensor.example_shape(Layout::Nchw), None);
    }
    let last = known.conv(conv(3, 4));
    assert_eq!(last.example_shape(Layout::Nhwc), Some(vec![1, 8, 8, 4]));
    assert!(graph.tensor(last.number() + 1).is_none());
}

//! A layer with its batch, and the reference loop.

use std::sync::LazyLock;

use conv_gemm::{
    Algorithm, Conv, Element, Isa, Layout, PaddingMode, Plan, Precision, Run, Workspace,
};
use proptest::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::common::Guarded;

#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub input: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
    pub output_padding: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    None,
    Other,
    Output,
}

/// Which of a layer's plans to test.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    Forced(Algorithm),
    Named(&'static str),
    /// Any that the engine has, by a number that wraps.
    Numbered(usize),
    /// The same among those of the fast precision that multiply scaled words.
    Fast(usize),
}

impl From<Algorithm> for Way {
    fn from(algorithm: Algorithm) -> Way {
        Way::Forced(algorithm)
    }
}

/// Tensors that belong to a case are channels-first. [`Case::run`] converts them.
#[derive(Clone, Debug)]
pub struct Case {
    pub batch: usize,
    pub groups: usize,
    pub channels: usize,
    pub filters: usize,
    pub axes: Vec<Axis>,
    pub transposed: bool,
    pub padding_mode: PaddingMode,
    pub layout: Layout,
    pub weight_layout: Layout,
    pub residual: Residual,
    /// Foreign channels before and after the layer's own, in the input and the output.
    pub margins: [usize; 2],
    pub threads: usize,
    /// The threads that the work is cut for, whatever its size. Without it, the engine decides.
    pub cut_for: Option<usize>,
    /// Whether those threads share the blocks of a transform, even where that is slower.
    pub shares: bool,
    pub seed: u64,
}

/// More threads than any algorithm has tasks for, which gives its finest cut.
pub const FINEST: usize = 1 << 30;

pub fn cuts() -> impl Strategy<Value = Option<usize>> {
    prop_oneof![
        Just(None),
        (2..=16_usize).prop_map(Some),
        (17..=256_usize).prop_map(Some),
        Just(Some(FINEST))
    ]
}

pub fn pool(threads: usize) -> &'static ThreadPool {
    static POOLS: LazyLock<Vec<ThreadPool>> = LazyLock::new(|| {
        (1..=7)
            .map(|threads| {
                ThreadPoolBuilder::new()
                    .num_threads(threads)
                    .build()
                    .unwrap()
            })
            .collect()
    });
    &POOLS[threads - 1]
}

impl Case {
    /// A plain layer with the same filter size and pad on every axis.
    pub fn plain(
        channels: usize,
        filters: usize,
        size: &[usize],
        kernel: usize,
        pad: usize,
    ) -> Case {
        let axis = |&input| Axis {
            input,
            kernel,
            stride: 1,
            dilation: 1,
            pads: [pad; 2],
            output_padding: 0,
        };
        Case {
            batch: 1,
            groups: 1,
            channels,
            filters,
            axes: size.iter().map(axis).collect(),
            transposed: false,
            padding_mode: PaddingMode::Zeros,
            layout: Layout::Nhwc,
            weight_layout: Layout::Nchw,
            residual: Residual::None,
            margins: [0; 2],
            threads: 2,
            cut_for: None,
            shares: false,
            seed: 1,
        }
    }

    pub fn with_axes(mut self, change: impl Fn(&mut Axis)) -> Case {
        self.axes.iter_mut().for_each(change);
        self
    }

    pub fn layouts(&self) -> [Case; 2] {
        [Layout::Nchw, Layout::Nhwc].map(|layout| Case {
            layout,
            ..self.clone()
        })
    }

    pub fn along(&self, value: impl Fn(&Axis) -> usize) -> Vec<usize> {
        self.axes.iter().map(value).collect()
    }

    /// 0 where nothing is left.
    pub fn output_size(&self) -> Vec<usize> {
        self.along(|axis| {
            let (reach, pads) = (
                (axis.kernel - 1) * axis.dilation + 1,
                axis.pads[0] + axis.pads[1],
            );
            match self.transposed {
                true => ((axis.input - 1) * axis.stride + reach + axis.output_padding)
                    .saturating_sub(pads),
                false => (axis.input + pads)
                    .checked_sub(reach)
                    .map_or(0, |room| room / axis.stride + 1),
            }
        })
    }

    pub fn taps(&self) -> usize {
        self.along(|axis| axis.kernel).iter().product()
    }

    pub fn input_pixels(&self) -> usize {
        self.along(|axis| axis.input).iter().product()
    }

    pub fn output_pixels(&self) -> usize {
        self.output_size().iter().product()
    }

    pub fn output_channels(&self) -> usize {
        self.groups * self.filters
    }

    pub fn input_len(&self) -> usize {
        self.batch * self.groups * self.channels * self.input_pixels()
    }

    pub fn output_len(&self) -> usize {
        self.batch * self.output_channels() * self.output_pixels()
    }

    pub fn weights_len(&self) -> usize {
        self.output_channels() * self.channels * self.taps()
    }

    pub fn channel_of_output(&self, index: usize) -> usize {
        index / self.output_pixels() % self.output_channels()
    }

    pub fn channel_of_weight(&self, index: usize) -> usize {
        let row = index / self.taps();
        if self.transposed {
            row / self.filters / self.channels * self.filters + row % self.filters
        } else {
            row / self.channels
        }
    }

    pub fn conv<W: conv_gemm::Weight>(&self, weights: &[W]) -> Conv<W::Input, W::Output> {
        self.conv_by(weights, Conv::new)
    }

    pub fn conv_by<W: Element, X: Element, Y: Element>(
        &self,
        weights: &[W],
        new: fn(&[W], &[usize]) -> Conv<X, Y>,
    ) -> Conv<X, Y> {
        let [outer, inner] = if self.transposed {
            [self.channels, self.filters]
        } else {
            [self.filters, self.channels]
        };
        let shape =
            self.weight_layout
                .shape(self.groups * outer, inner, &self.along(|axis| axis.kernel));
        let conv = new(
            &arranged(
                weights,
                self.weight_layout,
                [inner, self.taps()],
                [0; 2],
                W::zeroed(),
            ),
            &shape,
        )
        .weight_layout(self.weight_layout)
        .layout(self.layout)
        .padding_mode(self.padding_mode)
        .groups(self.groups)
        .stride(self.along(|axis| axis.stride))
        .dilation(self.along(|axis| axis.dilation))
        .padding(
            [
                self.along(|axis| axis.pads[0]),
                self.along(|axis| axis.pads[1]),
            ]
            .concat(),
        );
        if self.transposed {
            conv.transposed()
                .output_padding(self.along(|axis| axis.output_padding))
        } else {
            conv
        }
    }

    pub fn plan<X: Element, Y: Element>(&self, conv: &Conv<X, Y>) -> Plan<X, Y> {
        conv.plan(&self.along(|axis| axis.input)).unwrap()
    }

    /// Plans in that way, and asserts that it is the plan that was asked for.
    pub fn plan_as<X: Element, Y: Element>(
        &self,
        conv: &Conv<X, Y>,
        way: impl Into<Way>,
        isa: Isa,
    ) -> Plan<X, Y> {
        let (conv, size) = (conv.clone().isa(isa), self.along(|axis| axis.input));
        let way = way.into();
        let is_fast =
            matches!(way, Way::Fast(_)) || matches!(way, Way::Named(name) if name.contains("fast"));
        let conv = if is_fast {
            conv.precision(Precision::Fast)
        } else {
            conv
        };
        let name = match way {
            Way::Forced(algorithm) => {
                let plan = self.plan(&conv.algorithm(algorithm));
                assert!(
                    [Algorithm::Auto, plan.algorithm()].contains(&algorithm) && plan.isa() == isa
                );
                return plan;
            }
            Way::Named(name) => name.to_owned(),
            Way::Numbered(number) | Way::Fast(number) => {
                let mut names = conv.variants(&size).unwrap();
                names.retain(|name| {
                    !is_fast || name.contains("fast") && !name.starts_with("direct")
                });
                names.swap_remove(number % names.len())
            }
        };
        let plan = conv
            .plan_variant(&size, &name)
            .unwrap_or_else(|error| panic!("{name} on {isa}: {error}"));
        assert_eq!((plan.name(), plan.isa()), (&*name, isa));
        plan
    }

    /// Runs between guard pages, with all ones (a NaN) in the output and in the foreign channels.
    pub fn run<X: Element, Y: Element>(
        &self,
        plan: &Plan<X, Y>,
        input: &[X],
        residual: &[Y],
    ) -> Vec<Y> {
        fn ones<T: Element>() -> T {
            bytemuck::pod_read_unaligned(&[0xff; 8][..size_of::<T>()])
        }
        let (from, to) = (
            [self.groups * self.channels, self.input_pixels()],
            [self.output_channels(), self.output_pixels()],
        );
        let (at_end, [before, after]) = (!self.seed.is_multiple_of(4), self.margins);
        let input = Guarded::new(
            &arranged(input, self.layout, from, self.margins, ones()),
            at_end,
        );
        let start = if self.residual == Residual::Output {
            residual.to_vec()
        } else {
            vec![ones(); self.output_len()]
        };
        let mut output = Guarded::new(
            &arranged(&start, self.layout, to, self.margins, ones()),
            at_end,
        );
        let residual = Guarded::new(&arranged(residual, self.layout, to, [0; 2], ones()), at_end);

        let run = Run::new(&input, &mut output);
        let run = run
            .input_channels(before, before + from[0] + after)
            .output_channels(before, before + to[0] + after);
        let run = match self.residual {
            Residual::None => run,
            Residual::Other => run.residual(&residual),
            Residual::Output => run.accumulate(),
        };
        pool(self.threads).install(|| {
            let workspace = self.cut_for.map_or_else(Workspace::new, Workspace::cut_for);
            let mut workspace = if self.shares {
                workspace.always_sharing()
            } else {
                workspace
            };
            plan.run_with(run, &mut workspace).unwrap();
            // A single thread that plays many has the memory of two.
            let threads = if self.cut_for.is_some() {
                self.threads.max(2)
            } else {
                self.threads
            };
            assert!(workspace.bytes() <= pool(threads).install(|| plan.workspace_bytes()));
        });

        let own: Vec<Y> = (0..self.output_len())
            .map(|index| output[place(index, self.layout, to, self.margins)])
            .collect();
        let untouched = arranged(&own, self.layout, to, self.margins, ones());
        assert!(
            bytemuck::cast_slice::<_, u8>(&untouched) == bytemuck::cast_slice::<_, u8>(&output),
            "foreign channels changed"
        );
        own
    }

    /// For each output, the sum of its products, the sum of their magnitudes, and the largest
    /// magnitude in its window.
    pub fn reference(&self, input: &[f64], weights: &[f64]) -> Vec<[f64; 3]> {
        let (inputs, outputs, taps, sizes) = (
            self.input_pixels(),
            self.output_pixels(),
            self.taps(),
            self.output_size(),
        );
        let mut sums = vec![[0.0; 3]; self.output_len()];
        for tap in 0..taps {
            let (mut pairs, mut rest) = (vec![(0, 0)], taps);
            for (axis, &size) in self.axes.iter().zip(&sizes) {
                rest /= axis.kernel;
                let [coarse, fine] = if self.transposed {
                    [axis.input, size]
                } else {
                    [size, axis.input]
                };
                let met = (0..coarse).filter_map(|at| {
                    let other = (at * axis.stride + tap / rest % axis.kernel * axis.dilation)
                        as isize
                        - axis.pads[0] as isize;
                    let other =
                        usize::try_from(shown(self.padding_mode, other, fine as isize)).ok()?;
                    (other < fine).then_some(if self.transposed {
                        (at, other)
                    } else {
                        (other, at)
                    })
                });
                pairs = pairs
                    .iter()
                    .flat_map(|&(i, o)| {
                        met.clone()
                            .map(move |(x, y)| (i * axis.input + x, o * size + y))
                    })
                    .collect();
            }
            for (plane, sums) in sums.chunks_mut(outputs).enumerate() {
                let (image_group, filter) = (plane / self.filters, plane % self.filters);
                for channel in 0..self.channels {
                    let within = if self.transposed {
                        channel * self.filters + filter
                    } else {
                        filter * self.channels + channel
                    };
                    let weight =
                        weights[(image_group % self.groups * self.filters * self.channels
                            + within)
                            * taps
                            + tap];
                    let input = &input[(image_group * self.channels + channel) * inputs..];
                    for &(from, to) in &pairs {
                        let term = input[from] * weight;
                        sums[to] = [
                            sums[to][0] + term,
                            sums[to][1] + term.abs(),
                            sums[to][2].max(input[from].abs()),
                        ];
                    }
                }
            }
        }
        sums
    }
}

/// The position that padding shows, by one mirroring or shift after another.
fn shown(mode: PaddingMode, at: isize, size: isize) -> isize {
    let next = match mode {
        _ if (0..size).contains(&at) => return at,
        PaddingMode::Reflect if size > 1 => {
            if at < 0 {
                -at
            } else {
                2 * (size - 1) - at
            }
        }
        PaddingMode::Symmetric => {
            if at < 0 {
                -1 - at
            } else {
                2 * size - 1 - at
            }
        }
        PaddingMode::Circular => at - at.signum() * size,
        PaddingMode::Reflect | PaddingMode::Replicate => at.clamp(0, size - 1),
        _ => return at,
    };
    shown(mode, next, size)
}

fn place(
    index: usize,
    layout: Layout,
    [channels, pixels]: [usize; 2],
    [before, after]: [usize; 2],
) -> usize {
    let (image, channel, pixel) = (
        index / pixels / channels,
        before + index / pixels % channels,
        index % pixels,
    );
    let total = before + channels + after;
    if layout == Layout::Nhwc {
        (image * pixels + pixel) * total + channel
    } else {
        (image * total + channel) * pixels + pixel
    }
}

fn arranged<T: Copy>(
    values: &[T],
    layout: Layout,
    shape: [usize; 2],
    margins: [usize; 2],
    filler: T,
) -> Vec<T> {
    let mut arranged = vec![filler; values.len() / shape[0] * (shape[0] + margins[0] + margins[1])];
    values
        .iter()
        .enumerate()
        .for_each(|(index, &value)| arranged[place(index, layout, shape, margins)] = value);
    arranged
}

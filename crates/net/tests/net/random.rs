//! Draws graphs, and computes each of their tensors by plain loops as it goes.

use std::array::from_fn;

use conv_net::{
    Activation, BatchNorm, Conv, Graph, Interpolation, Layer, Layout, PaddingMode, Tensor, Window,
};
use fastrand::Rng;

use crate::plain::{Plain, positions};

/// A large epsilon keeps a norm of nearly equal values from blowing their rounding up.
const EPSILON: f64 = 0.1;

/// A graph, with the values of its inputs and outputs in their layouts.
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Array>,
    pub outputs: Vec<Array>,
    /// The largest magnitude in any of its tensors.
    pub scale: f64,
}

pub struct Array {
    pub values: Vec<f64>,
    pub shape: Vec<usize>,
}

#[derive(Clone)]
struct Both<'g> {
    tensor: Tensor<'g>,
    plain: Plain,
}

struct Drawing<'g> {
    graph: &'g Graph,
    rng: Rng,
    axes: usize,
    in_f64: bool,
    all: Vec<Both<'g>>,
}

pub fn case(seed: u64, in_f64: bool) -> Case {
    let graph = Graph::new();
    let mut rng = Rng::with_seed(seed);
    let axes = rng.usize(1..=3);
    let batch = rng.usize(1..=3);
    let longest = [0, 700, 26, 8][axes];
    let size = from_fn(|axis| {
        if axis < 3 - axes {
            1
        } else {
            rng.usize(2..=longest)
        }
    });
    let mut drawing = Drawing {
        graph: &graph,
        rng,
        axes,
        in_f64,
        all: Vec::new(),
    };
    let mut inputs = Vec::new();
    for _ in 0..drawing.rng.usize(1..=2) {
        let layout = drawing.layout();
        // Every type of floats holds these values exactly.
        let plain = Plain::from_fn(batch, drawing.channels(), size, |_, _, _| {
            f64::from(drawing.rng.i32(-64..=64)) / 64.0
        });
        inputs.push(Array {
            values: plain.in_layout(layout),
            shape: plain.shape(axes, layout),
        });
        drawing.all.push(Both {
            tensor: graph.input_like(&plain.shape(axes, layout), layout),
            plain,
        });
    }
    for _ in 0..drawing.rng.usize(1..=14) {
        let next = drawing.operator();
        let found = graph.tensor(next.tensor.number()).unwrap();
        let layout = [Layout::Nchw, Layout::Nhwc][drawing.all.len() % 2];
        assert_eq!(
            found.example_shape(layout),
            Some(next.plain.shape(axes, layout))
        );
        drawing.all.push(next);
    }
    let mut outputs = Vec::new();
    for index in 0..drawing.rng.usize(1..=3) {
        let Both { tensor, plain } = if index == 0 {
            drawing.all.last().unwrap().clone()
        } else {
            drawing.any()
        };
        let layout = drawing.layout();
        if drawing.rng.usize(..6) == 0 {
            graph.output(tensor.flatten(), layout);
            outputs.push(Array {
                shape: vec![batch, plain.values.len() / batch],
                values: plain.values,
            });
        } else {
            graph.output(tensor, layout);
            outputs.push(Array {
                values: plain.in_layout(layout),
                shape: plain.shape(axes, layout),
            });
        }
    }
    let scale = drawing
        .all
        .iter()
        .map(|both| both.plain.largest())
        .fold(1.0, f64::max);
    Case {
        graph,
        inputs,
        outputs,
        scale,
    }
}

impl<'g> Drawing<'g> {
    fn layout(&mut self) -> Layout {
        if self.rng.bool() {
            Layout::Nchw
        } else {
            Layout::Nhwc
        }
    }

    fn channels(&mut self) -> usize {
        [1, 3, 8, 8, 8, 12, 16, 43][self.rng.usize(..8)]
    }

    /// Numbers from `low` to `low + 1` that f32 holds exactly.
    fn numbers(&mut self, count: usize, low: f32) -> Vec<f64> {
        (0..count)
            .map(|_| f64::from(low + self.rng.f32()))
            .collect()
    }

    /// A number for each of three axes, which is `unused` for those that the tensors lack.
    fn per_axis(
        &mut self,
        unused: usize,
        mut draw: impl FnMut(&mut Rng, usize) -> usize,
    ) -> [usize; 3] {
        from_fn(|axis| {
            if axis < 3 - self.axes {
                unused
            } else {
                draw(&mut self.rng, axis)
            }
        })
    }

    fn used<T: Clone>(&self, numbers: [T; 3]) -> Vec<T> {
        numbers[3 - self.axes..].to_vec()
    }

    fn any(&mut self) -> Both<'g> {
        self.all[self.rng.usize(..self.all.len())].clone()
    }

    /// Any tensor that `fits`. The operand itself is among those.
    fn partner(&mut self, fits: impl Fn(&Plain) -> bool) -> Both<'g> {
        let fitting: Vec<_> = self.all.iter().filter(|both| fits(&both.plain)).collect();
        fitting[self.rng.usize(..fitting.len())].clone()
    }

    fn operator(&mut self) -> Both<'g> {
        let Both { tensor, plain: x } = if self.rng.usize(..4) > 0 {
            self.all.last().unwrap().clone()
        } else {
            self.any()
        };
        let channels = x.channels;
        let (tensor, plain) = match self.rng.usize(..20) {
            0..=4 => self.layer(tensor, &x),
            5 => {
                let [mean, variance, weight, bias] =
                    [-0.5, 0.5, 0.3, -0.5].map(|low| self.numbers(channels, low));
                let norm = BatchNorm {
                    mean: &mean,
                    variance: &variance,
                    weight: &weight,
                    bias: &bias,
                    epsilon: EPSILON,
                };
                (
                    tensor.batch_norm(norm),
                    x.map(|x, c| {
                        (x - mean[c]) / (variance[c] + EPSILON).sqrt() * weight[c] + bias[c]
                    }),
                )
            }
            6 | 7 => self.curve(tensor, &x),
            8..=10 => {
                let fits = |other: &Plain| {
                    let sizes_fit = other.size == x.size || other.pixels() == 1 || x.pixels() == 1;
                    sizes_fit
                        && (other.channels == channels || other.channels == 1 || channels == 1)
                };
                let other = self.partner(fits);
                match self.rng.usize(..5) {
                    0 => (tensor * other.tensor, x.zip(&other.plain, |a, b| a * b)),
                    1 => (other.tensor - tensor, other.plain.zip(&x, |a, b| a - b)),
                    _ => (tensor + other.tensor, x.zip(&other.plain, |a, b| a + b)),
                }
            }
            11 | 12 if channels < 60 => self.concat(tensor, x),
            13 => {
                let first = self.rng.usize(..channels);
                let end = self.rng.usize(first..channels) + 1;
                (
                    tensor.slice(first..end),
                    Plain::from_fn(x.batch, end - first, x.size, |image, c, at| {
                        x.at(image, first + c, at)
                    }),
                )
            }
            14 => {
                let mean = |image, c, _| {
                    positions(x.size).map(|at| x.at(image, c, at)).sum::<f64>() / x.pixels() as f64
                };
                (tensor.global_avg_pool(), x.resized([1; 3], mean))
            }
            15 => match self.rng.usize(..3) {
                0 => (
                    tensor.layer_norm(EPSILON),
                    x.normalized(channels, false, EPSILON),
                ),
                1 if channels % 4 == 0 => (
                    tensor.group_norm(4, EPSILON),
                    x.normalized(channels / 4, true, EPSILON),
                ),
                _ => (
                    tensor.instance_norm(EPSILON),
                    x.normalized(1, true, EPSILON),
                ),
            },
            16 => self.pool(tensor, &x),
            17 => self.pad(tensor, &x),
            18 if channels % (1 << self.axes) == 0 && x.pixels() < 800 => {
                let block = self.per_axis(1, |_, _| 2);
                let value = |image, channel, at: [usize; 3]| {
                    let source = (0..3).fold(channel, |source, axis| {
                        source * block[axis] + at[axis] % block[axis]
                    });
                    x.at(image, source, from_fn(|axis| at[axis] / block[axis]))
                };
                (
                    tensor.pixel_shuffle(2),
                    Plain::from_fn(
                        x.batch,
                        channels >> self.axes,
                        from_fn(|axis| x.size[axis] * block[axis]),
                        value,
                    ),
                )
            }
            _ => self.resize(tensor, &x),
        };
        Both { tensor, plain }
    }

    fn layer(&mut self, tensor: Tensor<'g>, x: &Plain) -> (Tensor<'g>, Plain) {
        let kind = self.rng.usize(..5);
        let is_linear = kind == 0;
        let is_transposed = kind == 1;
        let groups = if kind == 2 { x.channels } else { 1 };
        let filters = if groups > 1 || self.rng.bool() {
            x.channels
        } else {
            self.channels()
        };
        let depth = x.channels / groups;
        let kernel = self.per_axis(1, |rng, _| {
            if is_linear || rng.usize(..3) == 0 {
                1
            } else {
                3
            }
        });
        let taps: usize = kernel.iter().product();
        let gain = 3.0 / ((depth * taps) as f64).sqrt();
        let weights: Vec<f64> = self
            .numbers(filters * depth * taps, -0.5)
            .iter()
            .map(|&weight| f64::from((weight * gain) as f32))
            .collect();
        let bias = self.numbers(filters, -0.5);
        let has_relu = self.rng.usize(..6) == 0;

        let plain = Plain::from_fn(x.batch, filters, x.size, |image, filter, at| {
            let mut sum = bias[filter];
            for (tap, offset) in positions(kernel).enumerate() {
                let sign = if is_transposed { -1 } else { 1 };
                let source = from_fn(|axis| {
                    at[axis] as isize + sign * (offset[axis] as isize - kernel[axis] as isize / 2)
                });
                for channel in 0..depth {
                    let row = if is_transposed {
                        channel * filters + filter
                    } else {
                        filter * depth + channel
                    };
                    sum += weights[row * taps + tap]
                        * x.get(image, if groups > 1 { filter } else { channel }, source)
                            .unwrap_or(0.0);
                }
            }
            if has_relu { sum.max(0.0) } else { sum }
        });

        let sides = if is_transposed {
            [depth, filters]
        } else {
            [filters, depth]
        };
        let shape = [
            &sides[..],
            &if is_linear {
                vec![1]
            } else {
                self.used(kernel)
            },
        ]
        .concat();
        let padding: Vec<usize> = shape[2..].iter().map(|size| size / 2).collect();
        macro_rules! configured {
            ($conv:expr) => {{
                let conv = $conv.groups(groups).padding(padding);
                let conv = if is_transposed {
                    conv.transposed()
                } else {
                    conv
                };
                Layer::from(if has_relu { conv.relu() } else { conv })
            }};
        }
        let singles = |numbers: &[f64]| {
            numbers
                .iter()
                .map(|&number| number as f32)
                .collect::<Vec<_>>()
        };
        let layer = match self.in_f64 {
            true => configured!(Conv::from_f64(&weights, &shape).bias_f64(&bias)),
            false => configured!(Conv::new(&singles(&weights), &shape).bias(&singles(&bias))),
        };
        (
            if is_linear {
                tensor.linear(layer)
            } else {
                tensor.conv(layer)
            },
            plain,
        )
    }

    fn curve(&mut self, tensor: Tensor<'g>, x: &Plain) -> (Tensor<'g>, Plain) {
        match self.rng.usize(..7) {
            0 => (
                tensor.activation(Activation::Silu),
                x.map(|x, _| x / (1.0 + (-x).exp())),
            ),
            1 => (tensor.activation(Activation::Tanh), x.map(|x, _| x.tanh())),
            2 => (
                tensor.activation(Activation::LeakyRelu(0.1)),
                x.map(|x, _| x.max(0.1 * x)),
            ),
            3 => {
                let slopes = self.numbers(x.channels, -0.5);
                (
                    tensor.prelu(&slopes),
                    x.map(|x, channel| if x < 0.0 { x * slopes[channel] } else { x }),
                )
            }
            4 => (tensor.clamp(0.0, 0.7), x.map(|x, _| x.clamp(0.0, 0.7))),
            5 => (tensor * 0.7 - 0.1, x.map(|x, _| x * 0.7 - 0.1)),
            _ => (tensor.relu(), x.map(|x, _| x.max(0.0))),
        }
    }

    fn concat(&mut self, tensor: Tensor<'g>, x: Plain) -> (Tensor<'g>, Plain) {
        let mut parts: Vec<Both<'g>> = (0..self.rng.usize(1..=2))
            .map(|_| self.partner(|other| other.size == x.size))
            .collect();
        let (batch, size) = (x.batch, x.size);
        parts.push(Both { tensor, plain: x });
        let channels: Vec<(&Plain, usize)> = parts
            .iter()
            .flat_map(|part| (0..part.plain.channels).map(|channel| (&part.plain, channel)))
            .collect();
        let plain = Plain::from_fn(batch, channels.len(), size, |image, channel, at| {
            channels[channel].0.at(image, channels[channel].1, at)
        });
        (
            self.graph
                .concat(&parts.iter().map(|part| part.tensor).collect::<Vec<_>>()),
            plain,
        )
    }

    fn pool(&mut self, tensor: Tensor<'g>, x: &Plain) -> (Tensor<'g>, Plain) {
        let kernel = self.per_axis(1, |rng, _| rng.usize(1..=3));
        let stride = self.per_axis(1, |rng, _| rng.usize(1..=2));
        let pads = kernel.map(|size| size / 2);
        let window = Window::new(self.used(kernel))
            .stride(self.used(stride))
            .padding(self.used(pads));
        let is_maximum = self.rng.bool();
        let size =
            from_fn(|axis| (x.size[axis] + 2 * pads[axis] - kernel[axis]) / stride[axis] + 1);
        let plain = x.resized(size, |image, channel, at| {
            let source = |tap: [usize; 3]| {
                from_fn(|axis| (at[axis] * stride[axis] + tap[axis]) as isize - pads[axis] as isize)
            };
            let values = positions(kernel).filter_map(|tap| x.get(image, channel, source(tap)));
            if is_maximum {
                values.fold(f64::MIN, f64::max)
            } else {
                values.sum::<f64>() / positions(kernel).count() as f64
            }
        });
        (
            if is_maximum {
                tensor.max_pool(window)
            } else {
                tensor.avg_pool(window)
            },
            plain,
        )
    }

    fn pad(&mut self, tensor: Tensor<'g>, x: &Plain) -> (Tensor<'g>, Plain) {
        let [before, after] = [(); 2].map(|()| self.per_axis(0, |rng, _| rng.usize(..3)));
        let amounts: Vec<isize> = [before, after]
            .iter()
            .flat_map(|side| self.used(side.map(|amount| amount as isize)))
            .collect();
        let mode = if self.rng.bool() {
            PaddingMode::Zeros
        } else {
            PaddingMode::Circular
        };
        let plain = x.resized(
            from_fn(|axis| before[axis] + x.size[axis] + after[axis]),
            |image, channel, at| {
                let source: [isize; 3] = from_fn(|axis| at[axis] as isize - before[axis] as isize);
                let wrapped = from_fn(|axis| source[axis].rem_euclid(x.size[axis] as isize));
                x.get(
                    image,
                    channel,
                    if mode == PaddingMode::Zeros {
                        source
                    } else {
                        wrapped
                    },
                )
                .unwrap_or(0.0)
            },
        );
        (tensor.pad(&amounts, mode), plain)
    }

    fn resize(&mut self, tensor: Tensor<'g>, x: &Plain) -> (Tensor<'g>, Plain) {
        if self.rng.bool() && x.pixels() < 200 {
            let factors = self.per_axis(1, |_, _| 2);
            let plain = x.resized(
                from_fn(|axis| x.size[axis] * factors[axis]),
                |image, c, at| x.at(image, c, from_fn(|axis| at[axis] / factors[axis])),
            );
            return (tensor.resize_by(&[2.0], Interpolation::Nearest), plain);
        }
        let size = self.any().plain.size;
        let plain = x.resized(size, |image, channel, at| {
            let centre = |axis: usize| {
                ((at[axis] as f64 + 0.5) * x.size[axis] as f64 / size[axis] as f64 - 0.5)
                    .clamp(0.0, x.size[axis] as f64 - 1.0)
            };
            let term = |corner: [usize; 3]| {
                let source: [usize; 3] = from_fn(|axis| centre(axis) as usize + corner[axis]);
                let weight: f64 = (0..3)
                    .map(|axis| 1.0 - (source[axis] as f64 - centre(axis)).abs())
                    .product();
                weight * x.at(image, channel, source)
            };
            positions([2; 3]).map(term).sum()
        });
        (
            tensor.resize_to(self.used(size), Interpolation::Linear),
            plain,
        )
    }
}

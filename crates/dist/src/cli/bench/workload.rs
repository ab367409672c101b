//! The operands and the layer that each element type is timed with.

use anyhow::{Result, ensure};
use conv_gemm::{Conv, Float, Layout, Quantization, bf16, f16};

use super::data::{Sample, Seed, random};
use super::flags::Dtype;
use super::measure::{Bench, Measurement};
use super::reference::{Epilogue, Reference, Requantization};
use crate::aligned::Aligned;
use crate::cli::engine::{Factor, Job, Packing};
use crate::cli::memory::ensure_room;
use crate::cli::run::Stored;
use crate::suite::Problem;

impl<'a> Bench<'a> {
    /// Measures the problem in the type that the flags ask for.
    pub fn workload(&self) -> Result<Measurement> {
        match (self.flags.dtype, self.flags.gemm.is_some()) {
            (Dtype::F32, false) => self.float_layer::<f32>(),
            (Dtype::F64, false) => self.double_layer(),
            (Dtype::F16, false) => self.float_layer::<f16>(),
            (Dtype::Bf16, false) => self.float_layer::<bf16>(),
            (Dtype::Int8, false) => self.quantized_layer(),
            (Dtype::F32, true) => self.product::<f32>(),
            (Dtype::F64, true) => self.product::<f64>(),
            (Dtype::F16, true) => self.product::<f16>(),
            (Dtype::Bf16, true) => self.product::<bf16>(),
            (Dtype::Int8, true) => self.product::<i8>(),
        }
    }

    /// Layers of a suite have a bias and a ReLU, as in a network.
    fn fused(&self) -> bool {
        self.flags.suite.is_some()
    }

    fn relu(&self) -> bool {
        self.fused() && self.flags.shared.activation.is_none()
    }

    fn epilogue<T: Sample>(&self, bias: &[T], requantize: Option<Requantization>) -> Epilogue {
        let bias = bias.iter().map(|&value| value.widen()).collect();
        Epilogue {
            bias,
            relu: self.relu(),
            activation: self.flags.shared.activation,
            requantize,
        }
    }

    fn bias<T: Sample>(&self) -> Result<Aligned<T>> {
        random(
            if self.fused() {
                self.problem.filters
            } else {
                0
            },
            Seed::Bias,
        )
    }

    /// Draws the weights, once the whole problem is known to fit in memory.
    fn weights<X, W: Sample, Y>(&self) -> Result<Aligned<W>> {
        let problem = self.problem;
        let Problem {
            channels,
            filters,
            groups,
            ..
        } = *problem;
        ensure!(
            channels % groups == 0 && filters % groups == 0,
            "{groups} groups must divide both the {channels} input channels and the {filters} \
             output channels"
        );
        let bytes = [
            problem.input_len().saturating_mul(size_of::<X>()),
            problem.output_len().saturating_mul(size_of::<Y>()),
            // The weights are held three times: here, in the layer, and packed.
            problem.weight_len().saturating_mul(3 * size_of::<W>()),
        ];
        ensure_room("the input, weights and output", &bytes)?;
        random(problem.weight_len(), Seed::Weights)
    }

    fn configure<X: Stored, Y: Stored>(&self, conv: Conv<X, Y>) -> Conv<X, Y> {
        let conv = self
            .flags
            .shared
            .configure(self.problem.shape(conv), self.problem.batch);
        if self.relu() { conv.relu() } else { conv }
    }

    fn plan<X: Stored, Y: Stored>(&self, conv: Conv<X, Y>) -> Result<Job<'a, X, Y>> {
        Ok(self.engine.plan(&conv, &self.problem.input_size())?.1)
    }

    fn reference<'r, W>(&'r self, weights: &'r [W], epilogue: Epilogue) -> Reference<'r, W> {
        let layout = if self.flags.gemm.is_some() {
            Layout::Nhwc
        } else {
            self.flags.shared.layout
        };
        Reference {
            problem: self.problem,
            layout,
            pad_mode: self.flags.shared.pad_mode,
            weights,
            zero_points: self.flags.zero_points(),
            epilogue,
        }
    }

    fn float_layer<T: Float<Input = T, Output = T> + Sample + Stored>(
        &self,
    ) -> Result<Measurement> {
        let weights = self.weights::<T, T, T>()?;
        let bias = self.bias::<f32>()?;
        let epilogue = self.epilogue(&bias, None);
        self.measure(&self.reference(&weights, epilogue), || {
            let conv = Conv::new(&weights[..], &self.problem.weight_shape());
            self.plan(self.configure(if self.fused() { conv.bias(&bias) } else { conv }))
        })
    }

    fn double_layer(&self) -> Result<Measurement> {
        let weights = self.weights::<f64, f64, f64>()?;
        let bias = self.bias::<f64>()?;
        self.measure(
            &self.reference(&weights, self.epilogue(&bias, None)),
            || {
                let conv = self.configure(Conv::from_f64(&weights, &self.problem.weight_shape()));
                self.plan(self.flags.shared.refine(if self.fused() {
                    conv.bias_f64(&bias)
                } else {
                    conv
                }))
            },
        )
    }

    fn quantized_layer(&self) -> Result<Measurement> {
        let weights = self.weights::<u8, i8, u8>()?;
        let bias = self.bias::<i32>()?;
        let [input_zero, weight_zero] = self.flags.zero_points();
        let input = Quantization::new(0.02, input_zero);
        let weight_scales: Vec<f32> = (0..self.problem.filters)
            .map(|filter| 0.004 + 0.0002 * (filter % 11) as f32)
            .collect();
        let output_scale = input.scale * 0.005 * self.typical_sum() / 50.0;
        let output = Quantization::new(output_scale, if self.relu() { 0 } else { 128 });

        let multipliers = weight_scales
            .iter()
            .map(|scale| input.scale * scale / output.scale)
            .collect();
        let epilogue = self.epilogue(
            &bias,
            Some(Requantization {
                multipliers,
                output,
            }),
        );
        self.measure(&self.reference(&weights, epilogue), || {
            let conv = Conv::new(&weights[..], &self.problem.weight_shape())
                .input_quantization(input)
                .weight_scales(&weight_scales)
                .weight_zero_points(&[weight_zero])
                .requantize(output);
            self.plan(self.configure(if self.fused() {
                conv.integer_bias(&bias)
            } else {
                conv
            }))
        })
    }

    /// The root mean square of an integer sum. Outputs scaled by it seldom saturate, which would
    /// hide errors.
    fn typical_sum(&self) -> f32 {
        const VARIANCE_OF_A_BYTE: f32 = 256.0 * 256.0 / 12.0;
        let [input_zero, weight_zero] = self.flags.zero_points();
        let means = [127.5 - input_zero as f32, -0.5 - weight_zero as f32];
        let mean_square: f32 = means
            .iter()
            .map(|mean| VARIANCE_OF_A_BYTE + mean * mean)
            .product();
        let depth = self.problem.depth().max(1) as f32;
        (depth * mean_square)
            .sqrt()
            .hypot(depth * means[0] * means[1])
    }

    fn product<W: Factor<Input: Sample, Output: Sample> + Sample>(&self) -> Result<Measurement> {
        let b = self.weights::<W::Input, W, W::Output>()?;
        let shape = [self.problem.channels, self.problem.filters];
        let packing = Packing {
            zero_points: self.flags.zero_points(),
            precision: self.flags.shared.precision,
        };
        self.measure(&self.reference(&b, Epilogue::default()), || {
            self.engine.pack(&b, shape, packing, self.flags.shared.isa)
        })
    }
}

//! EfficientNet-B0 with timm's names for its weights, on either kind of convolution.

use std::time::{Duration, Instant};

use candle_core::{Module, Result, Tensor};
use candle_nn::{Activation, BatchNorm, Conv2dConfig, Linear, VarBuilder};

/// The kernel, stride, output channels and blocks of each stage.
const STAGES: [[usize; 4]; 7] = [
    [3, 1, 16, 1],
    [3, 2, 24, 2],
    [5, 2, 40, 2],
    [3, 2, 80, 3],
    [5, 1, 112, 3],
    [5, 2, 192, 4],
    [3, 1, 320, 1],
];

/// A convolution with what follows it.
type Layer = Box<dyn Module + Send + Sync>;

/// Makes a layer of a weight, a bias, a config, a batch norm and an activation.
pub type Maker = fn(
    Tensor,
    Option<Tensor>,
    Conv2dConfig,
    Option<BatchNorm>,
    Option<Activation>,
) -> Result<Layer>;

pub const CANDLE_NN: Maker = |weight, bias, config, norm, activation| {
    let conv = norm.iter().try_fold(
        candle_nn::Conv2d::new(weight, bias, config),
        |conv, norm| conv.absorb_bn(norm),
    )?;
    // It would otherwise record gradients for the norm's statistics.
    let conv = candle_nn::Conv2d::new(
        conv.weight().detach(),
        conv.bias().map(Tensor::detach),
        config,
    );
    Ok(Box::new(move |input: &Tensor| {
        activation.as_ref().forward(&conv.forward(input)?)
    }))
};

pub const CONV_CANDLE: Maker = |weight, bias, config, norm, activation| {
    let conv = norm.iter().try_fold(
        conv_candle::Conv2d::new(weight, bias, config),
        |conv, norm| conv.absorb_bn(norm),
    )?;
    Ok(Box::new(
        activation.into_iter().fold(conv, conv_candle::Conv2d::fuse),
    ))
};

struct Block {
    /// The first stage lacks the expansion before the depthwise layer.
    widen: Vec<Layer>,
    gate: [Layer; 2],
    project: Layer,
}

pub struct Network {
    stem: Layer,
    blocks: Vec<Block>,
    head: Layer,
    classifier: Linear,
}

impl Network {
    pub fn new(make: Maker, weights: &VarBuilder) -> Result<Network> {
        let silu = Some(Activation::Silu);
        let normed = |weights: &VarBuilder,
                      [conv, norm]: [&str; 2],
                      [from, to, kernel, stride, groups]: [usize; 5],
                      activation| {
            let config = Conv2dConfig {
                padding: kernel / 2,
                stride,
                groups,
                ..Default::default()
            };
            let weight = weights
                .pp(conv)
                .get((to, from / groups, kernel, kernel), "weight")?;
            make(
                weight,
                None,
                config,
                Some(candle_nn::batch_norm(to, 1e-5, weights.pp(norm))?),
                activation,
            )
        };
        let biased = |weights: VarBuilder, from: usize, to: usize, activation| {
            make(
                weights.get((to, from, 1, 1), "weight")?,
                Some(weights.get(to, "bias")?),
                Default::default(),
                None,
                activation,
            )
        };
        let mut blocks = Vec::new();
        let mut from = 32;
        for (stage, [kernel, stride, to, count]) in STAGES.into_iter().enumerate() {
            for index in 0..count {
                let own = weights.pp(format!("blocks.{stage}.{index}"));
                let mut widen = Vec::new();
                let (wide, norm, last) = match stage {
                    0 => (from, "bn1", ["conv_pw", "bn2"]),
                    _ => (6 * from, "bn2", ["conv_pwl", "bn3"]),
                };
                if stage > 0 {
                    widen.push(normed(
                        &own,
                        ["conv_pw", "bn1"],
                        [from, wide, 1, 1, 1],
                        silu,
                    )?);
                }
                widen.push(normed(
                    &own,
                    ["conv_dw", norm],
                    [
                        wide,
                        wide,
                        kernel,
                        if index == 0 { stride } else { 1 },
                        wide,
                    ],
                    silu,
                )?);
                let gate = [
                    biased(own.pp("se.conv_reduce"), wide, from / 4, silu)?,
                    biased(
                        own.pp("se.conv_expand"),
                        from / 4,
                        wide,
                        Some(Activation::Sigmoid),
                    )?,
                ];
                blocks.push(Block {
                    widen,
                    gate,
                    project: normed(&own, last, [wide, to, 1, 1, 1], None)?,
                });
                from = to;
            }
        }
        Ok(Network {
            stem: normed(weights, ["conv_stem", "bn1"], [3, 32, 3, 2, 1], silu)?,
            blocks,
            head: normed(weights, ["conv_head", "bn2"], [from, 1280, 1, 1, 1], silu)?,
            classifier: candle_nn::linear(1280, 1000, weights.pp("classifier"))?,
        })
    }

    /// The logits of one image, and the time that its convolutions took with their activations.
    pub fn logits(&self, image: &Tensor) -> Result<(Vec<f32>, Duration)> {
        let mut spent = Duration::ZERO;
        let mut apply = |input: Tensor, layer: &Layer| {
            let start = Instant::now();
            let output = layer.forward(&input);
            spent += start.elapsed();
            output
        };
        let mean = |planes: &Tensor| planes.flatten_from(2)?.mean(2);
        let mut features = apply(image.clone(), &self.stem)?;
        for Block {
            widen,
            gate,
            project,
        } in &self.blocks
        {
            let wide = widen.iter().try_fold(features.clone(), &mut apply)?;
            let gate = gate
                .iter()
                .try_fold(mean(&wide)?.reshape((1, (), 1, 1))?, &mut apply)?;
            let narrow = apply(wide.broadcast_mul(&gate)?, project)?;
            features = if narrow.dims() == features.dims() {
                (narrow + features)?
            } else {
                narrow
            };
        }
        let logits = self
            .classifier
            .forward(&mean(&apply(features, &self.head)?)?)?;
        Ok((logits.squeeze(0)?.to_vec1()?, spent))
    }
}

//! Reads the calls that the engine computes. Each function takes the parameters of PyTorch's in
//! their order. It runs before PyTorch has checked them, but need not refuse what PyTorch does.

use conv_net::{Activation, BatchNorm, Interpolation, PaddingMode, Window};
use pyo3::prelude::*;

use super::node::Handle;
use super::parameters::{Number, Read, Several, UNKNOWN_OPTIONS, left};
use super::reader::Reader;
use super::tensor::Tensor;
use super::weights::Geometry;
use crate::errors::{Lost, exception};

pub type Operator = fn(&mut Reader<'_, '_>) -> Read<Handle>;

/// The default `eps` of PyTorch's norms.
const EPSILON: f64 = 1e-5;
/// The engine multiplies by the inverse of a divisor, which has to be finite in f32.
const LEAST_DIVISOR: f64 = 1e-30;

/// The reader of a function or a method, by its name without the underscore of its form in place.
pub fn operator(name: &str) -> Option<Operator> {
    let without_rank = ["1d", "2d", "3d"]
        .iter()
        .find_map(|rank| name.strip_suffix(rank));
    Some(match without_rank.unwrap_or(name) {
        "conv" => conv,
        "conv_transpose" => conv_transpose,
        "linear" => linear,
        "batch_norm" | "instance_norm" => batch_or_instance_norm,
        "group_norm" => group_norm,
        "layer_norm" => layer_norm,
        "add" => |reader| arithmetic(reader, Arithmetic::Add),
        "sub" => |reader| arithmetic(reader, Arithmetic::Subtract),
        "mul" => |reader| arithmetic(reader, Arithmetic::Multiply),
        "div" => |reader| arithmetic(reader, Arithmetic::Divide),
        "__rsub__" => |reader| arithmetic(reader, Arithmetic::SubtractFrom),
        "neg" => negate,
        "square" => square,
        "pow" => power,
        "relu" => |reader| fixed_clamp(reader, f64::INFINITY),
        "relu6" => |reader| fixed_clamp(reader, 6.0),
        "clamp" | "clip" | "clamp_min" => |reader| clamp(reader, ["min", "max"], f64::INFINITY),
        "hardtanh" => |reader| clamp(reader, ["min_val", "max_val"], 1.0),
        "sigmoid" => |reader| curve(reader, Activation::Sigmoid),
        "tanh" => |reader| curve(reader, Activation::Tanh),
        "silu" => |reader| curve(reader, Activation::Silu),
        "mish" => |reader| curve(reader, Activation::Mish),
        "hardswish" => |reader| curve(reader, Activation::HardSwish),
        "hardsigmoid" => |reader| curve(reader, Activation::HardSigmoid),
        "leaky_relu" => |reader| curve_with(reader, Activation::LeakyRelu, "negative_slope", 0.01),
        "elu" => |reader| curve_with(reader, Activation::Elu, "alpha", 1.0),
        "gelu" => gelu,
        "prelu" => prelu,
        "pad" => pad,
        "cat" | "concat" | "concatenate" => concatenate,
        "max_pool" => max_pool,
        "avg_pool" => avg_pool,
        "adaptive_max_pool" => adaptive_max_pool,
        "adaptive_avg_pool" => adaptive_avg_pool,
        "mean" => mean,
        "interpolate" => interpolate,
        "pixel_shuffle" => pixel_shuffle,
        _ => return None,
    })
}

/// The input of a function such as `conv2d`, whose name tells the spatial axes.
fn image_by_name<'py>(reader: &mut Reader<'_, 'py>, input: &Tensor<'py>) -> Read<Handle> {
    let digit = reader.call.name.chars().find_map(|it| it.to_digit(10));
    reader.image_of(input, digit.unwrap_or(0) as usize)
}

/// Reads a convolution. `rest` takes the parameters after the padding, whose order differs.
fn convolution(
    reader: &mut Reader<'_, '_>,
    rest: fn(&mut Reader<'_, '_>, &mut Geometry) -> Read<()>,
) -> Read<Handle> {
    #[derive(FromPyObject)]
    enum Padding {
        Sizes(Several<usize>),
        Word(String),
    }
    let input = reader.input()?;
    let weight = reader.parameters.required("weight")?;
    let bias = reader.parameters.optional("bias")?;
    let mut geometry = Geometry::point();
    geometry.stride = reader.parameters.sizes("stride", &[1])?;
    match reader.parameters.optional("padding")? {
        Some(Padding::Sizes(Several(sizes))) => geometry.padding = Some(sizes),
        Some(Padding::Word(word)) if word == "same" => geometry.padding = None,
        Some(Padding::Word(word)) if word != "valid" => return left(UNKNOWN_OPTIONS),
        _ => (),
    }
    rest(reader, &mut geometry)?;
    let layer = reader.layer(&weight, bias.as_ref(), geometry)?;
    let x = image_by_name(reader, &input)?;
    Ok(reader.add(x, move |x| x.conv(layer.clone())))
}

fn conv(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    convolution(reader, |reader, geometry| {
        geometry.dilation = reader.parameters.sizes("dilation", &[1])?;
        geometry.groups = reader.parameters.optional("groups")?.unwrap_or(1);
        Ok(())
    })
}

fn conv_transpose(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    convolution(reader, |reader, geometry| {
        geometry.output_padding = Some(reader.parameters.sizes("output_padding", &[0])?);
        geometry.groups = reader.parameters.optional("groups")?.unwrap_or(1);
        geometry.dilation = reader.parameters.sizes("dilation", &[1])?;
        Ok(())
    })
}

fn linear(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let weight: Tensor<'_> = reader.parameters.required("weight")?;
    let bias = reader.parameters.optional("bias")?;
    if weight.shape()?.len() != 2 {
        return left("its weights are no matrix");
    }
    let layer = reader.layer(&weight, bias.as_ref(), Geometry::point())?;
    let x = reader.rows(&input)?;
    Ok(reader.add(x, move |x| x.linear(layer.clone())))
}

/// The parameters `weight` and `bias` of a norm.
struct Weights {
    gain: Option<Vec<f64>>,
    shift: Option<Vec<f64>>,
}

impl Weights {
    fn read(reader: &mut Reader<'_, '_>) -> Read<Weights> {
        Ok(Weights {
            gain: reader.optional_numbers("weight")?,
            shift: reader.optional_numbers("bias")?,
        })
    }

    fn after(self, reader: &mut Reader<'_, '_>, x: Handle) -> Handle {
        if self.gain.is_none() && self.shift.is_none() {
            return x;
        }
        let gain = self.gain.unwrap_or(vec![1.0]);
        reader.affine(x, gain, self.shift.unwrap_or(vec![0.0]))
    }
}

/// With stored statistics the two norms are the same.
fn batch_or_instance_norm(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    // The functions in `torch.nn.functional` pass this by name. Those in `torch` have the same
    // names, but their parameters in another order.
    let Some(Number(epsilon)) = reader.parameters.keyword("eps")? else {
        return left(UNKNOWN_OPTIONS);
    };
    let input = reader.input()?;
    let mean: Option<Bound<'_, PyAny>> = reader.parameters.optional("running_mean")?;
    let variance: Option<Bound<'_, PyAny>> = reader.parameters.optional("running_var")?;
    let takes_batch = reader.parameters.keyword("training")?.unwrap_or(false);
    let takes_image = reader
        .parameters
        .keyword("use_input_stats")?
        .unwrap_or(false);
    reader.parameters.keyword::<Bound<'_, PyAny>>("momentum")?;
    if (takes_batch || takes_image) && mean.is_some() {
        return Err(Lost::new_err("it updates a norm's statistics").into());
    }
    if takes_batch {
        return left("it takes the statistics of the batch");
    }
    let weights = Weights::read(reader)?;
    let (Some(mean), Some(variance)) = (mean, variance) else {
        if !takes_image {
            return left(UNKNOWN_OPTIONS);
        }
        let x = reader.image(&input)?;
        let x = reader.add(x, move |x| x.instance_norm(epsilon));
        return Ok(weights.after(reader, x));
    };

    let mean = reader.numbers(&mean)?;
    let variance = reader.numbers(&variance)?;
    let weight = weights.gain.unwrap_or_else(|| vec![1.0; mean.len()]);
    let bias = weights.shift.unwrap_or_else(|| vec![0.0; mean.len()]);
    let factor = |(gain, variance): (&f64, &f64)| gain / (variance + epsilon).sqrt();
    let scale = weight.iter().zip(&variance).map(factor).collect();
    let x = reader.image(&input)?;
    let y = reader.add(x, move |x| {
        x.batch_norm(BatchNorm {
            mean: &mean,
            variance: &variance,
            weight: &weight,
            bias: &bias,
            epsilon,
        })
    });
    reader.call.scale = Some(scale);
    Ok(y)
}

fn group_norm(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let groups = reader.parameters.required("num_groups")?;
    let weights = Weights::read(reader)?;
    let epsilon = reader.parameters.number("eps", EPSILON)?;
    let x = reader.image(&input)?;
    let x = reader.add(x, move |x| x.group_norm(groups, epsilon));
    Ok(weights.after(reader, x))
}

fn layer_norm(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let [channels] = reader.parameters.sizes("normalized_shape", &[])?[..] else {
        return left("it takes several axes");
    };
    if input.shape()?.last() != Some(&channels) {
        return left(UNKNOWN_OPTIONS);
    }
    let mut weights = Weights::read(reader)?;
    // With a gain for each channel, the engine refuses another number of them, as PyTorch does.
    weights.gain.get_or_insert_with(|| vec![1.0; channels]);
    let epsilon = reader.parameters.number("eps", EPSILON)?;
    let x = reader.rows(&input)?;
    let x = reader.add(x, move |x| x.layer_norm(epsilon));
    Ok(weights.after(reader, x))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Arithmetic {
    Add,
    Subtract,
    /// The second operand less the first.
    SubtractFrom,
    Multiply,
    Divide,
}

fn arithmetic(reader: &mut Reader<'_, '_>, kind: Arithmetic) -> Read<Handle> {
    let first = reader.parameters.required("input")?;
    let second = reader.parameters.required("other")?;
    let alpha = reader.parameters.keyword("alpha")?;
    let alpha = alpha.map_or(1.0, |Number(alpha)| alpha);
    let variables = [reader.variable(&first)?, reader.variable(&second)?];
    match (variables, kind) {
        _ if !alpha.is_finite() => left(UNKNOWN_OPTIONS),
        ([Some(x), Some(y)], Arithmetic::Add) => sum(reader, [x, y], alpha),
        ([Some(x), Some(y)], Arithmetic::Subtract) => sum(reader, [x, y], -alpha),
        ([Some(x), Some(y)], Arithmetic::SubtractFrom) => sum(reader, [y, x], -alpha),
        ([Some(x), Some(y)], Arithmetic::Multiply) => {
            let operands = reader.alike(&[x, y], true)?;
            Ok(reader.join(&operands, |_, nodes| nodes[0] * nodes[1]))
        }
        _ if alpha != 1.0 => left(UNKNOWN_OPTIONS),
        ([Some(x), None], _) => with_constant(reader, &x, kind, &second),
        ([None, Some(x)], Arithmetic::Add | Arithmetic::Multiply) => {
            with_constant(reader, &x, kind, &first)
        }
        ([None, Some(x)], Arithmetic::Subtract) => {
            with_constant(reader, &x, Arithmetic::SubtractFrom, &first)
        }
        _ => left("the engine lacks it"),
    }
}

/// The first tensor plus `factor` times the second.
fn sum<'py>(reader: &mut Reader<'_, 'py>, terms: [Tensor<'py>; 2], factor: f64) -> Read<Handle> {
    let mut operands = reader.alike(&terms, true)?;
    if factor != 1.0 {
        operands[1] = reader.affine(operands[1].clone(), vec![factor], vec![0.0]);
    }
    Ok(reader.join(&operands, |_, nodes| nodes[0] + nodes[1]))
}

/// Arithmetic whose second operand has one number for all channels, or one for each.
fn with_constant<'py>(
    reader: &mut Reader<'_, 'py>,
    variable: &Tensor<'py>,
    kind: Arithmetic,
    constant: &Bound<'py, PyAny>,
) -> Read<Handle> {
    let x = reader.pending(variable)?;
    if let Some(constant) = Tensor::of(constant)? {
        let channels = variable.shape()?[x.channel_axis()];
        let shape = constant.shape()?;
        // Broadcasting aligns the last axes.
        let fits = |(&size, axis): (&usize, usize)| {
            size == 1 || (axis == x.channel_axis() && size == channels)
        };
        if shape.len() > x.rank() || !shape.iter().rev().zip((0..x.rank()).rev()).all(fits) {
            return left("its constant varies over the pixels");
        }
    }
    let numbers = reader.numbers(constant)?;
    let each = |function: fn(f64) -> f64| Vec::from_iter(numbers.iter().copied().map(function));
    Ok(match kind {
        Arithmetic::Add => reader.affine(x, vec![1.0], numbers),
        Arithmetic::Subtract => reader.affine(x, vec![1.0], each(|number| -number)),
        Arithmetic::SubtractFrom => reader.affine(x, vec![-1.0], numbers),
        Arithmetic::Multiply => reader.affine(x, numbers, vec![0.0]),
        Arithmetic::Divide if numbers.iter().any(|it| it.abs() <= LEAST_DIVISOR) => {
            return left("it divides by 0");
        }
        Arithmetic::Divide => reader.affine(x, each(f64::recip), vec![0.0]),
    })
}

/// The input of an operator that is too light to open a stretch.
fn pending_input(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    reader.pending(&input)
}

fn negate(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let x = pending_input(reader)?;
    Ok(reader.affine(x, vec![-1.0], vec![0.0]))
}

fn square(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let x = pending_input(reader)?;
    Ok(reader.add(x, |x| x * x))
}

fn power(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let x = pending_input(reader)?;
    let Number(exponent) = reader.parameters.required("exponent")?;
    if exponent != 2.0 {
        return left("the engine lacks other powers than the square");
    }
    Ok(reader.add(x, |x| x * x))
}

fn fixed_clamp(reader: &mut Reader<'_, '_>, high: f64) -> Read<Handle> {
    let x = pending_input(reader)?;
    Ok(reader.add(x, move |x| x.clamp(0.0, high)))
}

/// A clamp whose bounds have these names. By default they are `-reach` and `reach`.
fn clamp(reader: &mut Reader<'_, '_>, names: [&str; 2], reach: f64) -> Read<Handle> {
    let x = pending_input(reader)?;
    let low = reader.parameters.number(names[0], -reach)?;
    let high = reader.parameters.number(names[1], reach)?;
    if low <= high {
        Ok(reader.add(x, move |x| x.clamp(low, high)))
    } else {
        left("its range is empty")
    }
}

fn curve(reader: &mut Reader<'_, '_>, activation: Activation) -> Read<Handle> {
    let x = pending_input(reader)?;
    Ok(reader.add(x, move |x| x.activation(activation)))
}

/// An activation with one parameter.
fn curve_with(
    reader: &mut Reader<'_, '_>,
    activation: fn(f32) -> Activation,
    name: &str,
    default: f64,
) -> Read<Handle> {
    let x = pending_input(reader)?;
    let value = reader.parameters.number(name, default)?;
    Ok(reader.add(x, move |x| {
        x.activation_f64(activation(value as f32), value)
    }))
}

fn gelu(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    match reader
        .parameters
        .keyword::<String>("approximate")?
        .as_deref()
    {
        Some("tanh") => curve(reader, Activation::GeluTanh),
        _ => curve(reader, Activation::Gelu),
    }
}

fn prelu(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let weight = reader.parameters.required("weight")?;
    let slopes = reader.numbers(&weight)?;
    let x = if slopes.len() > 1 {
        reader.image(&input)?
    } else {
        reader.pending(&input)?
    };
    Ok(reader.add(x, move |x| x.prelu(&slopes)))
}

fn concatenate(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let Several(tensors) = reader.parameters.required("tensors")?;
    let axis: isize = reader.parameters.optional("dim")?.unwrap_or(0);
    let parts = reader.alike(&tensors, false)?;
    if axis.rem_euclid(parts[0].rank() as isize) as usize != parts[0].channel_axis() {
        return left("it joins pixels");
    }
    Ok(reader.join(&parts, |graph, parts| graph.concat(parts)))
}

fn pad(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let Several::<isize>(mut amounts) = reader.parameters.required("pad")?;
    let mode: Option<String> = reader.parameters.optional("mode")?;
    let mode = mode.filter(|mode| mode != "constant");
    let value = reader.parameters.number("value", 0.0)?;
    let shape = input.shape()?;
    let axes = shape.len().saturating_sub(2);
    let cuts = amounts.iter().any(|&amount| amount < 0);
    if axes == 0 || amounts.len() > 2 * axes || (cuts && mode.is_some()) {
        return left("it pads more than pixels");
    }
    // PyTorch lists both sides of each axis, from the last.
    amounts.resize(2 * axes, 0);
    let side = |side: usize| amounts.rchunks(2).map(move |sides| sides[side]);
    let sides: Vec<isize> = side(0).chain(side(1)).collect();
    let mode = mode
        .map(|mode| mode.parse().map_err(exception))
        .transpose()?;
    let is_too_wide = |(&side, &size): (&isize, &usize)| match mode {
        Some(PaddingMode::Reflect) => side as usize >= size,
        Some(PaddingMode::Circular) => side as usize > size,
        _ => false,
    };
    if sides.iter().zip(shape[2..].iter().cycle()).any(is_too_wide) {
        return left("it is wider than the image");
    }
    let x = reader.image(&input)?;
    if sides.iter().all(|&side| side == 0) {
        return Ok(x);
    }
    Ok(reader.add(x, move |x| match mode {
        Some(mode) => x.pad(&sides, mode),
        None => x.pad_with(&sides, value),
    }))
}

/// The parameters that both kinds of pool have after their input.
fn window(reader: &mut Reader<'_, '_>) -> Read<Window> {
    let size = reader.parameters.sizes("kernel_size", &[])?;
    let stride = reader.parameters.sizes("stride", &size)?;
    let padding = reader.parameters.sizes("padding", &[0])?;
    Ok(Window::new(size).stride(stride).padding(padding))
}

fn max_pool(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let window = window(reader)?
        .dilation(reader.parameters.sizes("dilation", &[1])?)
        .ceil_mode(reader.parameters.flag("ceil_mode", false)?);
    // With indices, the function that arrives has another name.
    reader.parameters.flag("return_indices", false)?;
    let x = image_by_name(reader, &input)?;
    Ok(reader.add(x, move |x| x.max_pool(window.clone())))
}

fn avg_pool(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let window = window(reader)?
        .ceil_mode(reader.parameters.flag("ceil_mode", false)?)
        .count_include_pad(reader.parameters.flag("count_include_pad", true)?);
    if reader.parameters.flag("divisor_override", false)? {
        return left("it has a divisor of its own");
    }
    let x = image_by_name(reader, &input)?;
    Ok(reader.add(x, move |x| x.avg_pool(window.clone())))
}

fn adaptive_max_pool(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let size = reader.parameters.sizes("output_size", &[])?;
    reader.parameters.flag("return_indices", false)?;
    let x = image_by_name(reader, &input)?;
    Ok(reader.add(x, move |x| x.adaptive_max_pool(size.clone())))
}

fn adaptive_avg_pool(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let size = reader.parameters.sizes("output_size", &[])?;
    let x = image_by_name(reader, &input)?;
    if size.iter().all(|&side| side == 1) {
        return Ok(reader.add(x, |x| x.global_avg_pool()));
    }
    Ok(reader.add(x, move |x| x.adaptive_avg_pool(size.clone())))
}

fn mean(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let x = pending_input(reader)?;
    let Several::<isize>(axes) = reader.parameters.required("dim")?;
    let keeps_axes = reader.parameters.flag("keepdim", false)?;
    let rank = x.rank() as isize;
    let axes: Vec<usize> = axes.iter().map(|it| it.rem_euclid(rank) as usize).collect();
    let has_all_pixels = x.pixel_axes().iter().all(|axis| axes.contains(axis));
    if axes.is_empty() || axes.len() != x.pixel_axes().len() || !has_all_pixels {
        return left("it is no mean over the pixels");
    }
    let x = reader.add(x, |x| x.global_avg_pool());
    if keeps_axes {
        return Ok(x);
    }
    Ok(reader.add(x, |x| x.reshape_pixels(&[])).with_axes(vec![1]))
}

fn interpolate(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let mut size = reader.parameters.sizes("size", &[])?;
    let factors: Option<Several<Number>> = reader.parameters.optional("scale_factor")?;
    let mode: String = reader.parameters.required("mode")?;
    let aligns_corners = reader.parameters.flag("align_corners", false)?;
    let recomputes_factors = reader.parameters.flag("recompute_scale_factor", false)?;
    if reader.parameters.flag("antialias", false)? {
        return left(format!(
            "the engine lacks {mode} resizing with antialiasing"
        ));
    }
    let interpolation = match &mode[..] {
        "nearest" => Interpolation::Nearest,
        "nearest-exact" => Interpolation::NearestExact,
        "linear" | "bilinear" | "trilinear" if aligns_corners => Interpolation::LinearAlignCorners,
        "linear" | "bilinear" | "trilinear" => Interpolation::Linear,
        _ => return left(format!("the engine lacks {mode} resizing")),
    };
    if let Some(Several(factors)) = factors {
        let factors: Vec<f64> = factors.iter().map(|factor| factor.0).collect();
        if !recomputes_factors {
            let is_awkward = |&it: &f64| (1.0 < it && it < 1.5) || (2.0 < it && it < 2.5);
            if mode == "nearest" && factors.iter().any(is_awkward) {
                return left("PyTorch picks other pixels in each layout at such a factor");
            }
            let x = reader.image(&input)?;
            return Ok(reader.add(x, move |x| x.resize_by(&factors, interpolation)));
        }
        reader.ask_sizes()?;
        let sides = input.shape()?.into_iter().skip(2);
        let scaled = |(side, factor): (usize, &f64)| (side as f64 * factor) as usize;
        size = sides.zip(factors.iter().cycle()).map(scaled).collect();
    }
    let x = reader.image(&input)?;
    Ok(reader.add(x, move |x| x.resize_to(size.clone(), interpolation)))
}

fn pixel_shuffle(reader: &mut Reader<'_, '_>) -> Read<Handle> {
    let input = reader.input()?;
    let factor = reader.parameters.required("upscale_factor")?;
    let x = reader.image_of(&input, 2)?;
    Ok(reader.add(x, move |x| x.pixel_shuffle(factor)))
}

//! Reads the calls that only show a tensor in another way. The engine looks through them, and
//! PyTorch repeats one only if it needs the result itself. So aliases and strides stay its own.
//!
//! A reader learns what its call does by trying it on an empty tensor, and gives a handle for each
//! result.

use conv_net::Interpolation;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::nested::tensors_in;
use super::node::Handle;
use super::parameters::{Read, UNKNOWN_OPTIONS, left};
use super::reader::Reader;
use super::tensor::{Tensor, ask};

pub type View = for<'py> fn(&mut Reader<'_, 'py>, &Tensor<'py>, Handle) -> Read<Vec<Handle>>;

/// The reader of a function or a method, by its name. It takes the input and its handle.
pub fn view(name: &str) -> Option<View> {
    Some(match name {
        "contiguous" | "clone" | "detach" | "permute" | "transpose" | "movedim" => permute,
        "view" | "reshape" | "squeeze" | "unsqueeze" => reshape,
        "flatten" => flatten,
        "expand" | "expand_as" => expand,
        "chunk" | "split" | "__getitem__" => cut,
        _ => return None,
    })
}

/// The call, made on a contiguous tensor without contents.
struct Trial<'py> {
    input: Tensor<'py>,
    results: Vec<Tensor<'py>>,
}

impl<'py> Trial<'py> {
    fn of(reader: &Reader<'_, 'py>, like: &Tensor<'py>, shape: &[usize]) -> Read<Self> {
        let py = like.0.py();
        let input = Tensor(ask!(like.0, new_empty)?.call1((shape,))?);
        let mut args: Vec<_> = reader.parameters.args.iter().collect();
        let Some(first) = args.first_mut() else {
            return left(UNKNOWN_OPTIONS);
        };
        *first = input.0.clone();
        let function = reader.call.function.bind(py);
        let result = function.call(PyTuple::new(py, args)?, Some(&reader.parameters.kwargs))?;
        let results = tensors_in(&result)?;
        if results.is_empty() {
            return left(UNKNOWN_OPTIONS);
        }
        Ok(Trial { input, results })
    }
}

fn permute<'py>(reader: &mut Reader<'_, 'py>, input: &Tensor<'py>, x: Handle) -> Read<Vec<Handle>> {
    // Each axis of the trial is known by its size.
    let sizes = Vec::from_iter(1..=x.rank());
    let shape = Trial::of(reader, input, &sizes)?.results[0].shape()?;
    let new_place = |&axis: &usize| shape.iter().position(|&size| size == sizes[axis]);
    match x.axes.iter().map(new_place).collect() {
        Some(axes) if shape[0] == sizes[0] => Ok(vec![x.with_axes(axes)]),
        _ => left("it moves the batch"),
    }
}

/// A reshape is read from the two shapes alone, and so holds for these sizes only.
fn reshape<'py>(reader: &mut Reader<'_, 'py>, input: &Tensor<'py>, x: Handle) -> Read<Vec<Handle>> {
    let old = input.shape()?;
    let result = Trial::of(reader, input, &old)?.results.remove(0);
    let new = result.shape()?;
    let channels = old[x.channel_axis()];
    let is_first = x.channel_axis() == 1;
    let image: usize = old[1..].iter().product();

    let keeps_order = x.pixel_axes().is_sorted() && (is_first || x.channel_axis() == old.len() - 1);
    let keeps_images = (2..=5).contains(&new.len())
        && new[0] == old[0]
        && new[1..].iter().product::<usize>() == image
        && result.float()? == input.float()?;
    if !(keeps_order && keeps_images) {
        return left("it mixes axes");
    }

    let is_single_pixel = image == channels;
    let stays_first = (is_first || is_single_pixel) && new[1] == channels;
    let channel_axis = if stays_first { 1 } else { new.len() - 1 };
    let pixel_axes = (1..new.len()).filter(|&axis| axis != channel_axis);
    let keeps_side = is_single_pixel || (channel_axis == 1) == is_first;
    let y = if new.len() == 2 && is_first {
        reader.add(x, |x| x.flatten())
    } else if new[channel_axis] == channels && keeps_side {
        let size: Vec<usize> = pixel_axes.clone().map(|axis| new[axis]).collect();
        reader.add(x, move |x| x.reshape_pixels(&size))
    } else {
        return left("it mixes axes");
    };
    reader.ask_sizes()?;
    let axes = [channel_axis].into_iter().chain(pixel_axes).collect();
    Ok(vec![y.with_axes(axes)])
}

/// Flattening whole images holds for all sizes.
fn flatten<'py>(reader: &mut Reader<'_, 'py>, input: &Tensor<'py>, x: Handle) -> Read<Vec<Handle>> {
    let start: Option<isize> = reader.parameters.optional("start_dim")?;
    let end: isize = reader.parameters.optional("end_dim")?.unwrap_or(-1);
    if start == Some(1) && end == -1 && x.axes.is_sorted() {
        return Ok(vec![reader.add(x, |x| x.flatten()).with_axes(vec![1])]);
    }
    reshape(reader, input, x)
}

/// Repeating the only pixel of an axis is a resize.
fn expand<'py>(reader: &mut Reader<'_, 'py>, input: &Tensor<'py>, x: Handle) -> Read<Vec<Handle>> {
    let old = input.shape()?;
    let new = Trial::of(reader, input, &old)?.results[0].shape()?;
    let keeps = |axis: usize| new[axis] == old[axis];
    if new.len() != old.len() || new.contains(&0) || !keeps(0) || !keeps(x.channel_axis()) {
        return left("it repeats more than pixels");
    }
    reader.ask_sizes()?;
    if new == old {
        return Ok(vec![x]);
    }
    let size: Vec<usize> = x.pixel_axes().iter().map(|&axis| new[axis]).collect();
    let y = reader.add(x, move |x| {
        x.resize_to(size.clone(), Interpolation::Nearest)
    });
    Ok(vec![y])
}

/// Each result is a box of the input, whose corner its offset tells.
fn cut<'py>(reader: &mut Reader<'_, 'py>, input: &Tensor<'py>, x: Handle) -> Read<Vec<Handle>> {
    let trial = Trial::of(reader, input, &input.shape()?)?;
    let whole = trial.input.strided()?;
    let mut handles = Vec::new();
    for result in &trial.results {
        let part = result.strided()?;
        if !result.shares_memory_with(&trial.input)? || part.elements() == 0 {
            return left("it picks elements");
        }
        if part.shape.len() > whole.shape.len() {
            return reshape(reader, input, x);
        }
        if part.strides != whole.strides || part.shape[0] != whole.shape[0] {
            return left("it skips elements");
        }
        let offset: usize = ask!(result.0, storage_offset())?.extract()?;
        let start = |axis: usize| offset / whole.strides[axis] % whole.shape[axis];
        let end = |axis: usize| start(axis) + part.shape[axis];

        let mut y = x.clone();
        let channels = start(x.channel_axis())..end(x.channel_axis());
        if channels.len() != whole.shape[x.channel_axis()] {
            y = reader.add(y, move |y| y.slice(channels.clone()));
        }
        let before = x.pixel_axes().iter().map(|&axis| start(axis));
        let after = x.pixel_axes().iter().map(|&it| whole.shape[it] - end(it));
        let pads: Vec<isize> = before.chain(after).map(|cut| -(cut as isize)).collect();
        if pads.iter().any(|&pad| pad != 0) {
            y = reader.add(y, move |y| y.pad_with(&pads, 0.0));
        }
        handles.push(y);
    }
    reader.ask_sizes()?;
    Ok(handles)
}

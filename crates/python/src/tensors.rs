//! Lends the memory of NumPy's arrays and PyTorch's tensors to a run.
//!
//! The `numpy` crate keeps a table of the arrays that are borrowed. A child that is forked during
//! another thread's run would find that run's arrays in it forever. So the borrows only serve as a
//! check, and end before the GIL is released. The crate's table compares only arrays of one base,
//! so overlaps are found here, by the addresses.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::Pod;
use numpy::{Element, PyArrayDyn, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The arrays of a run, in any shapes.
pub struct Arrays<'py> {
    pub input: Bound<'py, PyAny>,
    pub output: Bound<'py, PyAny>,
    pub residual: Option<Bound<'py, PyAny>>,
}

pub struct Tensors<'a, X, Y> {
    pub input: &'a [X],
    pub output: &'a mut [Y],
    pub residual: Option<&'a [Y]>,
}

/// Where the tensors of a network's run start. PyTorch's tensors are passed so, since lending one
/// to NumPy would fix its size for good.
pub struct Addresses {
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

impl Addresses {
    /// Lends `work` the inputs and the outputs, which have these shapes.
    pub fn lend<T: Pod, R>(
        &self,
        input_shapes: &[Vec<usize>],
        output_shapes: &[Vec<usize>],
        work: impl FnOnce(&[&[T]], &mut [&mut [T]]) -> PyResult<R>,
    ) -> PyResult<R> {
        let Addresses { inputs, outputs } = self;
        let starts = || inputs.iter().chain(outputs);
        let are_aligned =
            starts().all(|&start| start != 0 && start.is_multiple_of(align_of::<T>()));
        if inputs.len() != input_shapes.len()
            || outputs.len() != output_shapes.len()
            || !are_aligned
        {
            return Err(PyValueError::new_err(
                "the tensors are not the network's, or one is not aligned",
            ));
        }
        let bytes = |(&start, shape): (&usize, &Vec<usize>)| {
            start..start + shape.iter().product::<usize>() * size_of::<T>()
        };
        let places: Vec<_> = starts()
            .zip(input_shapes.iter().chain(output_shapes))
            .map(bytes)
            .collect();
        (inputs.len()..places.len())
            .try_for_each(|written| check_apart(&places[written], &places[..written]))?;
        let mut slices = places.iter().map(|place| {
            std::ptr::slice_from_raw_parts_mut(
                std::ptr::with_exposed_provenance_mut::<T>(place.start),
                place.len() / size_of::<T>(),
            )
        });
        // SAFETY: `torch::network` alone passes addresses: those of tensors on the CPU without
        // gaps, of this type and these shapes, which it keeps alive. They are aligned, and the
        // outputs overlap nothing.
        unsafe {
            let inputs: Vec<&[T]> = slices
                .by_ref()
                .take(inputs.len())
                .map(|slice| &*slice)
                .collect();
            work(
                &inputs,
                &mut slices.map(|slice| &mut *slice).collect::<Vec<_>>(),
            )
        }
    }
}

fn typed<'a, 'py, T: Element>(
    array: &'a Bound<'py, PyAny>,
) -> PyResult<&'a Bound<'py, PyArrayDyn<T>>> {
    let array = array.cast::<PyArrayDyn<T>>()?;
    if array.is_c_contiguous() {
        Ok(array)
    } else {
        Err(PyValueError::new_err("an array is not in C order"))
    }
}

/// The bytes of an array in C order.
fn addresses<T: Element>(array: &Bound<'_, PyArrayDyn<T>>) -> Range<usize> {
    let start = array.data().addr();
    start..start + array.len() * size_of::<T>()
}

fn check_apart(written: &Range<usize>, others: &[Range<usize>]) -> PyResult<()> {
    let overlaps =
        |other: &Range<usize>| written.start.max(other.start) < written.end.min(other.end);
    if others.iter().any(overlaps) {
        Err(PyValueError::new_err("an output overlaps another array"))
    } else {
        Ok(())
    }
}

impl Arrays<'_> {
    pub fn tensors<X: Element, Y: Element>(&mut self) -> PyResult<Tensors<'_, X, Y>> {
        let input = typed::<X>(&self.input)?;
        let output = typed::<Y>(&self.output)?;
        let residual = self.residual.as_ref().map(typed::<Y>).transpose()?;
        check_apart(
            &addresses(output),
            &[addresses(input), residual.map_or(0..0, addresses)],
        )?;
        let _borrows = (
            input.try_readonly()?,
            output.try_readwrite()?,
            residual.map(|array| array.try_readonly()).transpose()?,
        );
        // SAFETY: the output is writable, as its borrow shows, and overlaps no other array. `self`
        // keeps all alive. As with any function of NumPy that releases the GIL, it is the caller
        // who keeps other threads away from them.
        unsafe {
            let residual = residual.map(|array| array.as_slice()).transpose()?;
            Ok(Tensors {
                input: input.as_slice()?,
                output: output.as_slice_mut()?,
                residual,
            })
        }
    }
}

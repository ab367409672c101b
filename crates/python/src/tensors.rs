//! Lends the memory of NumPy's arrays to a run.
//!
//! The `numpy` crate keeps a table of the arrays that are borrowed. A child that is forked during another thread's run
//! would find that run's arrays in it forever. So the borrows only serve as a check, and end before the GIL is released.
//! That table compares only arrays of one base, so overlaps are found here, by the addresses.
#![allow(unsafe_code)]

use std::ops::Range;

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

/// The tensors of a layer in a chain.
pub struct LayerBytes<'a> {
    pub tensors: Tensors<'a, u8, u8>,
    /// Whether the output is its own residual.
    pub accumulates: bool,
    /// The layer's first channel in the input and in the output, and all the channels that each has.
    pub channels: [(usize, usize); 2],
}

/// An array of a chain, unless a step is writing to it.
#[derive(Default)]
pub enum Memory<'a> {
    Readable(&'a [u8]),
    Writable(&'a mut [u8]),
    #[default]
    Taken,
}

/// The bytes of some arrays, of which the first `inputs` are only read.
pub fn memories<'a>(arrays: &'a mut [Bound<'_, PyAny>], inputs: usize) -> PyResult<Vec<Memory<'a>>> {
    let arrays = arrays.iter().map(typed::<u8>).collect::<PyResult<Vec<_>>>()?;
    let _readers = arrays.iter().take(inputs).map(|array| array.try_readonly()).collect::<Result<Vec<_>, _>>()?;
    let _writers = arrays.iter().skip(inputs).map(|array| array.try_readwrite()).collect::<Result<Vec<_>, _>>()?;
    let places: Vec<_> = arrays.iter().map(|array| addresses(array)).collect();
    (inputs..places.len()).try_for_each(|written| check_apart(&places[written], &places[..written]))?;
    // SAFETY: as in `Arrays::tensors`.
    let lend = |(index, array): (usize, &&'a Bound<'_, PyArrayDyn<u8>>)| unsafe {
        Ok(if index < inputs { Memory::Readable(array.as_slice()?) } else { Memory::Writable(array.as_slice_mut()?) })
    };
    arrays.iter().enumerate().map(lend).collect()
}

fn typed<'a, 'py, T: Element>(array: &'a Bound<'py, PyAny>) -> PyResult<&'a Bound<'py, PyArrayDyn<T>>> {
    let array = array.cast::<PyArrayDyn<T>>()?;
    if array.is_c_contiguous() { Ok(array) } else { Err(PyValueError::new_err("an array is not in C order")) }
}

/// The bytes of an array in C order.
fn addresses<T: Element>(array: &Bound<'_, PyArrayDyn<T>>) -> Range<usize> {
    let start = array.data().addr();
    start..start + array.len() * size_of::<T>()
}

fn check_apart(written: &Range<usize>, others: &[Range<usize>]) -> PyResult<()> {
    let overlaps = |other: &Range<usize>| written.start.max(other.start) < written.end.min(other.end);
    if others.iter().any(overlaps) { Err(PyValueError::new_err("an output overlaps another array")) } else { Ok(()) }
}

impl Arrays<'_> {
    pub fn tensors<X: Element, Y: Element>(&mut self) -> PyResult<Tensors<'_, X, Y>> {
        let input = typed::<X>(&self.input)?;
        let output = typed::<Y>(&self.output)?;
        let residual = self.residual.as_ref().map(typed::<Y>).transpose()?;
        check_apart(&addresses(output), &[addresses(input), residual.map_or(0..0, addresses)])?;
        let _borrows =
            (input.try_readonly()?, output.try_readwrite()?, residual.map(|array| array.try_readonly()).transpose()?);
        // SAFETY: the output is writable, as its borrow shows, and overlaps no other array. `self` keeps all alive.
        // As with any function of NumPy that releases the GIL, it is the caller who keeps other threads away from them.
        unsafe {
            let residual = residual.map(|array| array.as_slice()).transpose()?;
            Ok(Tensors { input: input.as_slice()?, output: output.as_slice_mut()?, residual })
        }
    }
}

//! PyTorch's own threads as a pool, through the stable C interface that it has since 2.10.
#![allow(unsafe_code)]

use std::ffi::c_void;

use conv_gemm::Pool;
use pyo3::prelude::*;

// As in `torch/csrc/stable/c/shim.h`. Both give 0 on success.
type Body = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);
type ParallelFor =
    unsafe extern "C" fn(begin: i64, end: i64, grain: i64, body: Body, context: *mut c_void) -> i32;
type GetNumThreads = unsafe extern "C" fn(threads: *mut u32) -> i32;

#[pyclass(frozen, from_py_object)]
#[derive(Clone, Copy)]
pub struct TorchPool {
    parallel_for: ParallelFor,
    get_num_threads: GetNumThreads,
}

#[pymethods]
impl TorchPool {
    /// From the addresses of `torch_parallel_for` and `torch_get_num_threads`.
    #[new]
    fn new(parallel_for: std::num::NonZeroUsize, get_num_threads: std::num::NonZeroUsize) -> Self {
        let [parallel_for, get_num_threads] =
            [parallel_for, get_num_threads].map(|address| address.get() as *const ());
        // SAFETY: the package alone calls this, with those two functions of a library that is never
        // unloaded.
        unsafe {
            TorchPool {
                parallel_for: std::mem::transmute::<*const (), ParallelFor>(parallel_for),
                get_num_threads: std::mem::transmute::<*const (), GetNumThreads>(get_num_threads),
            }
        }
    }
}

impl Pool for TorchPool {
    fn threads(&self) -> usize {
        let mut threads = 1;
        // SAFETY: it only writes the number, or on a failure nothing.
        unsafe { (self.get_num_threads)(&mut threads) };
        threads as usize
    }

    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        unsafe extern "C" fn body(begin: i64, end: i64, context: *mut c_void) {
            // SAFETY: the context is `work`, which outlives the loop.
            let work = unsafe { *context.cast::<&(dyn Fn(usize) + Sync)>() };
            (begin as usize..end as usize).for_each(work)
        }
        // SAFETY: it waits for all its calls of the body. If it fails, the caller does what is
        // left.
        unsafe {
            (self.parallel_for)(
                0,
                count as i64,
                1,
                body,
                (&raw const work).cast_mut().cast(),
            )
        };
    }
}

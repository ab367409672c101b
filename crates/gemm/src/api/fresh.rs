//! Runs into memory that has never been written.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use conv_pack::{Element, Error, Result, checked_product};

use super::plan::Plan;
use super::run::RunBytes;
use crate::exec::workspace::Workspace;
use crate::kernel::finish::{OutputBytes, Residual};

impl<X: Element, Y: Element> Plan<X, Y> {
    /// Convolves any number of whole images into a new vector.
    ///
    /// # Errors
    /// The slice is not a whole number of images, or memory cannot be allocated.
    pub fn run(&self, images: &[X]) -> Result<Vec<Y>> {
        self.run_new(images, &mut Workspace::new())
    }

    pub(super) fn run_new(&self, images: &[X], workspace: &mut Workspace) -> Result<Vec<Y>> {
        let len = checked_product("the output", &self.output_shape(self.batch(images)?))?;
        let mut output = Vec::new();
        output.try_reserve_exact(len).map_err(|_| {
            Error::TooLarge(format!(
                "cannot allocate memory for an output of {len} elements"
            ))
        })?;
        self.run_uninit(images, &mut output.spare_capacity_mut()[..len], workspace)?;
        // SAFETY: the run has written them.
        unsafe { output.set_len(len) };
        Ok(output)
    }

    /// [`run_into`](Self::run_into) for memory that need not be zeroed first. It gives the output
    /// back, written in full.
    ///
    /// # Errors
    /// It fails where [`run_into`](Self::run_into) does.
    pub fn run_uninit<'a>(
        &self,
        images: &[X],
        output: &'a mut [MaybeUninit<Y>],
        workspace: &mut Workspace,
    ) -> Result<&'a mut [Y]> {
        // SAFETY: these are the same bytes, which need no value either.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(output.as_mut_ptr().cast(), size_of_val(output))
        };
        let run = RunBytes {
            input: bytemuck::cast_slice(images),
            output: OutputBytes::Fresh(bytes),
            residual: Residual::None,
            input_channels: None,
            output_channels: None,
        };
        self.ready.run(&self.numbers, run, workspace)?;
        // SAFETY: a run without foreign channels has written all of its output.
        Ok(unsafe { &mut *(std::ptr::from_mut(output) as *mut [Y]) })
    }
}

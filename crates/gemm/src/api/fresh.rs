//! Runs into memory that has never been written.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use conv_pack::{Element, Error, Result, checked_product};

use super::plan::Plan;
use crate::exec::workspace::Workspace;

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
        output
            .try_reserve_exact(len)
            .map_err(|_| Error::TooLarge(format!("cannot allocate memory for an output of {len} elements")))?;
        self.run_uninit(images, &mut output.spare_capacity_mut()[..len], workspace)?;
        // SAFETY: the run has written them.
        unsafe { output.set_len(len) };
        Ok(output)
    }

    /// [`run_into`](Self::run_into) for memory that need not be zeroed first. It gives the output back, written in full.
    ///
    /// # Errors
    /// Those of [`run_into`](Self::run_into).
    pub fn run_uninit<'a>(
        &self,
        images: &[X],
        output: &'a mut [MaybeUninit<Y>],
        workspace: &mut Workspace,
    ) -> Result<&'a mut [Y]> {
        // SAFETY: a run without a residual or foreign channels reads no output, and writes all of it unless it fails. Only
        // then is the slice handed on. This relies on a reference being valid whatever it points at, as long as nothing is
        // read. The compiler treats it so, but the language has not promised it yet.
        let output = unsafe { &mut *(std::ptr::from_mut(output) as *mut [Y]) };
        self.run_into(images, output, workspace)?;
        Ok(output)
    }
}

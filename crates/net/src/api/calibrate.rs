//! Calibrating a single network.

use conv_gemm::{Result, Workspace};

use super::network::{Input, Network, Output};
use super::plan::Number;
use crate::int8::calibration::Calibration;
use crate::int8::deviation::Deviation;
use crate::int8::observations::{Observations, Sample, Tolerance};

/// The harm of a single layer is measured on the first batches that have this many images together.
const FEW_IMAGES: usize = 4;

impl<T: Number> Network<T> {
    /// A copy of this network with as many layers in int8 as the tolerance allows. It still takes
    /// and gives floats.
    ///
    /// Each batch lists the network's inputs. A few dozen real images are enough, and noise is of
    /// no use. The network is run in floats and in int8, and layers go back to floats until its
    /// outputs hold the tolerance.
    ///
    /// # Errors
    /// It fails where [`run`](Self::run) or [`Observations::choose`] does, or if the network is in
    /// f64, or a layer meets a value that is not finite.
    pub fn calibrate(
        &self,
        batches: &[&[Input<'_, T>]],
        tolerance: &Tolerance,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let in_floats = self.with(|core| core.calibration = None);
        let reference = batches
            .iter()
            .map(|inputs| in_floats.run(inputs, workspace))
            .collect::<Result<Vec<_>>>()?;
        let observations = in_floats
            .unfused()
            .observations(batches, &reference, workspace)?;

        // The network that was measured last keeps alive what the next one would pack again.
        let mut latest = in_floats.clone();
        let calibration = observations.choose(tolerance, |calibration: &Calibration, sample| {
            let network = self.with_calibration(calibration)?;
            let mut deviation = Deviation::new();
            let mut images = 0;
            for (inputs, reference) in batches.iter().zip(&reference) {
                for (index, output) in network.run(inputs, workspace)?.iter().enumerate() {
                    let layout = self.core.graph.outputs[index].layout;
                    deviation.add(
                        index,
                        &output.values,
                        &reference[index].values,
                        &output.shape,
                        layout,
                    )?;
                }
                images += inputs[0].shape[0];
                if sample == Sample::Few && images >= FEW_IMAGES {
                    break;
                }
            }
            latest = network;
            Ok(deviation.worst())
        })?;
        self.with_calibration(&calibration)
    }

    /// `like` has outputs of the reference lengths for each batch.
    fn observations(
        &self,
        batches: &[&[Input<'_, T>]],
        like: &[Vec<Output<T>>],
        workspace: &mut Workspace,
    ) -> Result<Observations> {
        let mut observations = Observations::new();
        for (inputs, like) in batches.iter().zip(like) {
            let plan = self.plan(&inputs.iter().map(|input| input.shape).collect::<Vec<_>>())?;
            let inputs: Vec<&[T]> = inputs.iter().map(|input| input.values).collect();
            let mut outputs = like.clone();
            let mut outputs: Vec<&mut [T]> = outputs
                .iter_mut()
                .map(|output| &mut output.values[..])
                .collect();
            plan.observe(&inputs, &mut outputs, &mut observations, workspace)?;
        }
        Ok(observations)
    }
}

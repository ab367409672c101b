//! A convolution whose batch is sharded.

use conv_gemm::{Conv, Element, Plan, Run, Workspace};

use super::pipeline::{Addend, Work, without_unwinding};
use super::{Cluster, Error, Local};

/// A convolution planned on every rank of a [`Cluster`].
///
/// A run scatters the root's batch, convolves it and gathers the output, with the transfers hidden behind the
/// compute. Runs are *collective*, but only the root's slices are used: the other ranks pass empty ones. After an
/// error the output's contents are unspecified.
#[derive(Debug)]
pub struct ShardedPlan<'c, X: Element = f32, Y: Element = X> {
    cluster: &'c Cluster,
    plan: Plan<X, Y>,
}

impl Cluster {
    /// Sends the root's layer to every rank, once, and plans it there for images of the root's spatial `size`.
    /// The other ranks pass `None`. *Collective.*
    pub fn plan<X: Element, Y: Element>(
        &self,
        conv: Option<&Conv<X, Y>>,
        size: &[usize],
    ) -> Result<ShardedPlan<'_, X, Y>, Error> {
        self.agree_on_types::<(X, Y)>()?;
        let conv = self.of_root(conv, "a layer")?;
        let encoded = self.channel.publish(conv.map(|conv| (conv, size)))?;
        let (shared, own) = (&self.shared_isas, &self.own_isas);
        // The root too plans what it sent, so that all ranks start from the same description.
        let plan = self.install(|| {
            without_unwinding(|| {
                let (conv, size): (Conv<X, Y>, Vec<usize>) = encoded.decode()?;
                Ok(conv.isa_among(shared, own).plan(&size)?)
            })
        });
        Ok(ShardedPlan { cluster: self, plan: self.agree(plan)? })
    }
}

impl<X: Element, Y: Element> ShardedPlan<'_, X, Y> {
    /// This rank's plan. It tells the shapes, and gives the same bits as a sharded run on images that already lie on
    /// this rank; run it inside [`Cluster::install`].
    pub fn local(&self) -> &Plan<X, Y> {
        &self.plan
    }

    /// Convolves the root's images into a new vector, which is empty on the other ranks.
    pub fn run(&self, images: &[X]) -> Result<Vec<Y>, Error> {
        let batch = if self.cluster.is_root() { images.len() / self.plan.input_len() } else { 0 };
        let len = batch.saturating_mul(self.plan.output_len());
        let mut output = Vec::new();
        self.cluster.agree(
            output.try_reserve_exact(len).map_err(|_| format!("too large for memory: an output of {len} elements")),
        )?;
        output.resize(len, Y::zeroed());
        self.run_into(images, &mut output)?;
        Ok(output)
    }

    /// Convolves the root's images into its `output`.
    pub fn run_into(&self, images: &[X], output: &mut [Y]) -> Result<(), Error> {
        self.cluster.pipeline(&self.plan, images, Addend::Nothing, output)
    }

    /// Adds `residual`, which has the output's shape, as [`Run::residual`] does.
    pub fn run_with_residual(&self, images: &[X], residual: &[Y], output: &mut [Y]) -> Result<(), Error> {
        self.cluster.pipeline(&self.plan, images, Addend::Residual(residual), output)
    }

    /// Takes `output` as its own residual: `y += conv(x)`.
    pub fn accumulate(&self, images: &[X], output: &mut [Y]) -> Result<(), Error> {
        self.cluster.pipeline(&self.plan, images, Addend::Output, output)
    }
}

impl<X: Element, Y: Element> Work<X, Y> for Plan<X, Y> {
    const ITEM: &str = "image";

    fn item_lens(&self) -> [usize; 2] {
        [self.input_len(), self.output_len()]
    }

    fn weight_bytes(&self) -> usize {
        Plan::weight_bytes(self)
    }

    fn compute(&self, input: &[X], addend: Addend<Y>, output: &mut [Y], workspace: &mut Workspace) -> Local<()> {
        let run = Run::new(input, output);
        let run = match addend {
            Addend::Nothing => run,
            Addend::Residual(residual) => run.residual(residual),
            Addend::Output => run.accumulate(),
        };
        Ok(self.run_with(run, workspace)?)
    }
}

//! A convolution whose images, whole or cut, are sharded.

use conv_gemm::{Conv, Element, Plan, Slab, Workspace};

use super::call::{Account, Addend, Call, ItemSize, Tensors, Work, without_unwinding};
use super::{Cluster, Error, Local};

/// Above this many images for each rank, an uneven division costs less than cutting the images left
/// over into slabs.
const MANY_IMAGES: usize = 16;

/// A convolution planned on every rank of a [`Cluster`].
///
/// A run divides the root's batch evenly, and cuts images where it does not divide. Ranks of the
/// root's host work in place on tensors that lie in a [`SharedBuffer`](crate::SharedBuffer). All
/// else travels, hidden behind the compute.
///
/// Runs are *collective*, but only the root's slices are used: the other ranks pass empty ones.
/// After an error the output's contents are unspecified.
#[derive(Debug)]
pub struct ShardedPlan<'c, X: Element = f32, Y: Element = X> {
    cluster: &'c Cluster,
    plan: Plan<X, Y>,
}

impl Cluster {
    /// Sends the root's layer to every rank, once, and plans it there for images of the root's
    /// spatial `size`. The other ranks pass `None`. *Collective.*
    pub fn plan<X: Element, Y: Element>(
        &self,
        conv: Option<&Conv<X, Y>>,
        size: &[usize],
    ) -> Result<ShardedPlan<'_, X, Y>, Error> {
        self.agree_on_types::<(X, Y)>()?;
        let conv = self.of_root(conv, "a layer")?;
        let encoded = self.channel.publish(conv.map(|conv| (conv, size)))?;
        let shared_isas = &self.shared_isas;
        let own_isas = &self.own_isas;
        // The root too plans what it sent, so that all ranks start from the same description.
        let plan = self.install(|| {
            without_unwinding(|| {
                let (conv, size): (Conv<X, Y>, Vec<usize>) = encoded.decode()?;
                Ok(conv.isa_among(shared_isas, own_isas).plan(&size)?)
            })
        });
        Ok(ShardedPlan {
            cluster: self,
            plan: self.agree(plan)?,
        })
    }
}

impl<X: Element, Y: Element> ShardedPlan<'_, X, Y> {
    /// This rank's plan. It tells the shapes, and gives the same bits as a sharded run on images
    /// that already lie on this rank; run it inside [`Cluster::install`].
    pub fn local(&self) -> &Plan<X, Y> {
        &self.plan
    }

    /// Convolves the root's images into a new vector, which is empty on the other ranks.
    pub fn run(&self, images: &[X]) -> Result<Vec<Y>, Error> {
        let batch = if self.cluster.is_root() {
            images.len() / self.plan.input_len()
        } else {
            0
        };
        let len = batch.saturating_mul(self.plan.output_len());
        let mut output = Vec::new();
        self.cluster.agree(
            output
                .try_reserve_exact(len)
                .map_err(|_| format!("too large for memory: an output of {len} elements")),
        )?;
        output.resize(len, Y::zeroed());
        self.run_into(images, &mut output)?;
        Ok(output)
    }

    /// Convolves the root's images into its `output`.
    pub fn run_into(&self, images: &[X], output: &mut [Y]) -> Result<(), Error> {
        self.convolve(Tensors {
            input: images,
            addend: Addend::Nothing,
            output,
        })
    }

    /// Adds `residual`, which has the output's shape, as
    /// [`Run::residual`](conv_gemm::Run::residual) does.
    pub fn run_with_residual(
        &self,
        images: &[X],
        residual: &[Y],
        output: &mut [Y],
    ) -> Result<(), Error> {
        self.convolve(Tensors {
            input: images,
            addend: Addend::Residual(residual),
            output,
        })
    }

    /// Takes `output` as its own residual: `y += conv(x)`.
    pub fn accumulate(&self, images: &[X], output: &mut [Y]) -> Result<(), Error> {
        self.convolve(Tensors {
            input: images,
            addend: Addend::Output,
            output,
        })
    }

    /// The sharded plan of a [region](Plan::region), which every rank names. *Collective.*
    #[cfg(feature = "cli")]
    pub(crate) fn region(&self, outputs: &[std::ops::Range<usize>]) -> Result<Self, Error> {
        let region = self.cluster.agree(self.plan.region(outputs))?;
        Ok(ShardedPlan {
            cluster: self.cluster,
            plan: region.plan().clone(),
        })
    }

    fn convolve(&self, tensors: Tensors<X, Y>) -> Result<(), Error> {
        let ShardedPlan { cluster, plan } = self;
        let call = cluster.announce(plan, tensors)?;
        if !call.addresses_tensors.contains(&false) {
            return self.convolve_in_place(call);
        }
        let left_over = call.items % cluster.ranks();
        let is_uncuttable = plan.bands() == 1;
        if left_over == 0 || call.items > MANY_IMAGES * cluster.ranks() || is_uncuttable {
            return cluster.pipeline(plan, call);
        }
        let whole = call.items - left_over;
        // A rank that does not address the root's tensors has empty ones.
        let held = if call.addresses_tensors[cluster.rank()] {
            whole
        } else {
            0
        };
        let (first, last) = call.tensors.split_at(held, plan.item_lens());
        cluster.pipeline(
            plan,
            Call {
                items: whole,
                tensors: first,
                addresses_tensors: call.addresses_tensors.clone(),
                ..call
            },
        )?;
        cluster.in_slabs(
            plan,
            Call {
                items: left_over,
                tensors: last,
                ..call
            },
        )
    }

    /// Every rank addresses the tensors, so nothing travels, not even a halo.
    fn convolve_in_place(
        &self,
        Call {
            items, mut tensors, ..
        }: Call<X, Y>,
    ) -> Result<(), Error> {
        let ShardedPlan { cluster, plan } = self;
        let share = crate::share(plan, items, cluster.rank(), cluster.ranks());
        let workspace = &mut cluster.scratch.borrow_mut().workspace;
        let compute = |slab: Slab| {
            let run = tensors
                .select(slab.images.clone(), plan.item_lens())
                .into_run();
            match slab == plan.whole_images(slab.images.clone()) {
                true => plan.run_with(run, workspace),
                false => plan.run_slab(slab.outputs[0].clone(), run, workspace),
            }
        };
        let mut account = Account::new();
        cluster.install(|| account.record(|| Ok(share.into_iter().try_for_each(compute)?)));
        cluster.settle(account)
    }
}

impl<X: Element, Y: Element> Work<X, Y> for Plan<X, Y> {
    const ITEM: &str = "image";

    fn item_lens(&self) -> ItemSize {
        ItemSize {
            input: self.input_len(),
            output: self.output_len(),
        }
    }

    fn weight_bytes(&self) -> usize {
        Plan::weight_bytes(self)
    }

    fn compute(&self, _: usize, tensors: Tensors<X, Y>, workspace: &mut Workspace) -> Local<()> {
        Ok(self.run_with(tensors.into_run(), workspace)?)
    }
}

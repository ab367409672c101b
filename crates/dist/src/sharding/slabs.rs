//! Images that are cut among ranks which do not all address them.
//!
//! The root copies each slab, with the halo that it reads, into a *slot* of a staging buffer. All
//! slots have one size, so they go through the pipeline as images do.

use bytemuck::cast_slice_mut;
use conv_gemm::{Element, Plan, Workspace};

use super::call::{Addend, Call, ItemSize, Tensors, Work};
use super::{Cluster, Error, Local};
use crate::aligned::CACHE_LINE;
use crate::excerpts::Cutout;

/// A rank gets up to so many slabs of an image, so that one can travel while another is computed.
const MOST_SLABS_EACH: usize = 4;
/// A slab of fewer bands is not worth its halo and the empty end of its slot.
const LEAST_BANDS: usize = 4;
/// A slab with fewer elements of input and output is not worth them either.
const LEAST_ELEMENTS: usize = 1 << 18;

struct Slabs<X, Y> {
    of_an_image: Vec<Cutout>,
    /// The plan of each of those slabs.
    plans: Vec<Plan<X, Y>>,
    slot_lens: ItemSize,
}

impl<X: Element, Y: Element> Slabs<X, Y> {
    fn new(plan: &Plan<X, Y>, ranks: usize) -> conv_gemm::Result<Self> {
        let bands = plan.bands();
        let worthwhile =
            (bands / LEAST_BANDS).min((plan.input_len() + plan.output_len()) / LEAST_ELEMENTS);
        let count = bands.min(ranks * (worthwhile / ranks).clamp(1, MOST_SLABS_EACH));
        let mut of_an_image = Vec::new();
        let mut plans = Vec::new();
        for slab in (0..count).flat_map(|index| crate::share(plan, 1, index, count)) {
            let cutout = Cutout::new(plan, &slab)?;
            plans.push(match &cutout.region {
                Some(outputs) => plan.region(outputs)?.plan().clone(),
                None => plan.clone(),
            });
            of_an_image.push(cutout);
        }
        let longest = |len: fn(&Cutout) -> usize| {
            of_an_image
                .iter()
                .map(len)
                .max()
                .unwrap_or(1)
                .next_multiple_of(CACHE_LINE)
        };
        let slot_lens = ItemSize {
            input: longest(|slab| slab.input.len()),
            output: longest(|slab| slab.output.len()),
        };
        Ok(Slabs {
            of_an_image,
            plans,
            slot_lens,
        })
    }

    /// Calls `copy` with each slab, its image and its slot.
    fn for_each(
        &self,
        plan: &Plan<X, Y>,
        images: &mut Tensors<X, Y>,
        inputs: &mut [X],
        outputs: &mut [Y],
        copy: impl Fn(&Cutout, Tensors<X, Y>, &mut [X], &mut [Y]),
    ) {
        let slots = inputs
            .chunks_mut(self.slot_lens.input)
            .zip(outputs.chunks_mut(self.slot_lens.output));
        for (index, (slab, (input, output))) in
            self.of_an_image.iter().cycle().zip(slots).enumerate()
        {
            let image = index / self.of_an_image.len();
            copy(
                slab,
                images.select(image..image + 1, plan.item_lens()),
                input,
                output,
            );
        }
    }
}

impl<X: Element, Y: Element> Work<X, Y> for Slabs<X, Y> {
    const ITEM: &str = "slab";

    fn item_lens(&self) -> ItemSize {
        self.slot_lens
    }

    fn weight_bytes(&self) -> usize {
        self.plans[0].weight_bytes()
    }

    fn compute(
        &self,
        first: usize,
        mut slots: Tensors<X, Y>,
        workspace: &mut Workspace,
    ) -> Local<()> {
        for index in 0..slots.input.len() / self.slot_lens.input {
            let plan = &self.plans[(first + index) % self.plans.len()];
            let mut slot = slots.select(index..index + 1, self.slot_lens);
            plan.run_with(slot.select(0..1, plan.item_lens()).into_run(), workspace)?;
        }
        Ok(())
    }
}

impl Cluster {
    /// Cuts each image of the call among all the ranks.
    pub(super) fn in_slabs<X: Element, Y: Element>(
        &self,
        plan: &Plan<X, Y>,
        mut call: Call<X, Y>,
    ) -> Result<(), Error> {
        let slabs = self.agree(Slabs::new(plan, self.ranks()))?;
        let slots = call.items * slabs.of_an_image.len();
        let input_bytes = slots * slabs.slot_lens.input * size_of::<X>();
        let bytes = input_bytes + slots * slabs.slot_lens.output * size_of::<Y>();
        let kept = self
            .scratch
            .borrow_mut()
            .staging
            .take()
            .filter(|kept| !self.is_root() || kept.len() >= bytes);
        let is_lacking = self.channel.any(kept.is_none());
        let mut staging = kept
            .filter(|_| !is_lacking)
            .map_or_else(|| self.buffer(bytes), Ok)?;

        let (inputs, outputs): (&mut [X], &mut [Y]) = if self.is_root() {
            let (inputs, outputs) = staging[..bytes].split_at_mut(input_bytes);
            (cast_slice_mut(inputs), cast_slice_mut(outputs))
        } else {
            (&mut [], &mut [])
        };
        slabs.for_each(
            plan,
            &mut call.tensors,
            inputs,
            outputs,
            |slab, image, input, output| {
                slab.input.stretches().for_each(|at| {
                    input[at.in_excerpt].copy_from_slice(&image.input[at.in_tensor])
                });
                let addend = match image.addend {
                    Addend::Nothing => return,
                    Addend::Residual(residual) => residual,
                    Addend::Output => image.output,
                };
                slab.output
                    .stretches()
                    .for_each(|at| output[at.in_excerpt].copy_from_slice(&addend[at.in_tensor]));
            },
        );
        let addend = if call.adds {
            Addend::Output
        } else {
            Addend::Nothing
        };
        let earlier = self.compute_time.get();
        self.pipeline(
            &slabs,
            self.announce(
                &slabs,
                Tensors {
                    input: inputs,
                    addend,
                    output: outputs,
                },
            )?,
        )?;
        self.compute_time.set(earlier + self.compute_time.get());
        slabs.for_each(
            plan,
            &mut call.tensors,
            inputs,
            outputs,
            |slab, image, _, output| {
                slab.output.stretches().for_each(|at| {
                    image.output[at.in_tensor].copy_from_slice(&output[at.in_excerpt])
                });
            },
        );
        self.scratch.borrow_mut().staging = Some(staging);
        Ok(())
    }
}

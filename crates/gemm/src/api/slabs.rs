//! Cuts a batch into slabs: to fit a budget of memory, or to share it evenly.

use std::ops::Range;

use conv_pack::{Element, Error, Result};

use super::plan::Plan;
use super::ready::Ready;

/// Cutting a later axis scatters a slab over the tensors. It must save this share of the halos to
/// be worth it.
const PRICE_OF_SCATTERING: f64 = 0.15;
/// A box is halved only if the bytes for each of its outputs grow by less than this factor.
const MOST_GROWTH: f64 = 1.5;
/// A longer list would take more memory than the slabs that it is meant to save.
const MOST_SLABS: usize = 1 << 24;

/// Some images of a batch, and a box of their outputs with all the channels. [`Plan::region`]
/// computes such a box.
///
/// ```
/// let plan = conv_gemm::Conv::new(&[1.0_f32; 9], &[1, 1, 3, 3])
///     .padding(1)
///     .plan(&[4000, 4000])?;
/// for slab in plan.slabs_within(&plan.whole_images(0..2), 1 << 20)? {
///     let region = plan.region(&slab.outputs)?;
///     let elements = slab.images.len() * (region.plan().input_len() + region.plan().output_len());
///     assert!(4 * elements <= 1 << 20);
/// }
/// # Ok::<(), conv_gemm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slab {
    /// The images, counted from the first of the batch.
    pub images: Range<usize>,
    /// The positions of the output along each spatial axis.
    pub outputs: Vec<Range<usize>>,
}

impl<X: Element, Y: Element> Plan<X, Y> {
    /// The slab that has all outputs of these images.
    pub fn whole_images(&self, images: Range<usize>) -> Slab {
        self.ready.whole_images(images)
    }

    /// Cuts a slab into smaller ones, in C order, whose input and output together take at most
    /// `bytes`.
    ///
    /// Images are cut only if one is too large, and then at the [cheap places](Self::cut_steps). A
    /// slab takes more than `bytes` where a smaller one would split a transform's tile, or would be
    /// mostly the input that its neighbours read too.
    ///
    /// # Errors
    /// The slab's box is no [region](Self::region), or there would be more than 2^24 slabs.
    pub fn slabs_within(&self, slab: &Slab, bytes: usize) -> Result<Vec<Slab>> {
        self.ready.slabs_within(slab, bytes)
    }

    /// The *bands* of an image: the stretches of its first spatial axis between two [cheap
    /// cuts](Self::cut_steps).
    pub fn bands(&self) -> usize {
        self.ready.bands()
    }

    /// The slabs that make up some [bands](Self::bands), which are counted on through the batch.
    /// They are at most three: the end of an image, whole images, and the start of another. Equal
    /// numbers of bands are about equal shares of the work.
    pub fn slabs_of_bands(&self, bands: Range<usize>) -> Vec<Slab> {
        self.ready.slabs_of_bands(bands)
    }
}

/// The size of a box of one image.
struct Load {
    /// The bytes of its input and its output.
    bytes: usize,
    outputs: usize,
}

impl Load {
    fn bytes_of_an_output(&self) -> f64 {
        self.bytes as f64 / self.outputs as f64
    }
}

impl Ready {
    fn whole_images(&self, images: Range<usize>) -> Slab {
        Slab {
            images,
            outputs: self.output.size.iter().map(|&size| 0..size).collect(),
        }
    }

    fn bands(&self) -> usize {
        self.output.size[0].div_ceil(self.cut_steps()[0])
    }

    fn slabs_of_bands(&self, mut bands: Range<usize>) -> Vec<Slab> {
        let of_an_image = self.bands();
        let step = self.cut_steps()[0];
        let mut slabs = Vec::new();
        while !bands.is_empty() {
            let image = bands.start / of_an_image;
            let first = bands.start % of_an_image;
            let end = of_an_image.min(first + bands.len());
            let images = if first == 0 {
                (bands.len() / of_an_image).max(1)
            } else {
                1
            };
            let mut slab = self.whole_images(image..image + images);
            slab.outputs[0] = first * step..self.output.size[0].min(end * step);
            slabs.push(slab);
            bands.start += images * (end - first);
        }
        slabs
    }

    fn slabs_within(&self, slab: &Slab, bytes: usize) -> Result<Vec<Slab>> {
        self.check_box(&slab.outputs)?;
        let images_together = (bytes / self.load(&self.input.size, &self.output.size).bytes).max(1);
        let extent = self.box_within(bytes)?;
        let mut count = slab.images.len().div_ceil(images_together);
        for (range, &longest) in slab.outputs.iter().zip(&extent) {
            count = count.saturating_mul(range.end.div_ceil(longest) - range.start / longest);
        }
        if count > MOST_SLABS {
            return Err(Error::TooLarge(format!(
                "a budget of {bytes} bytes would make {count} slabs; the limit is {MOST_SLABS}"
            )));
        }
        if count == 0 {
            return Ok(Vec::new());
        }
        let boxes = boxes(&slab.outputs, &extent);
        let mut slabs = Vec::new();
        for first in slab.images.clone().step_by(images_together) {
            let images = first..slab.images.end.min(first.saturating_add(images_together));
            for outputs in &boxes {
                slabs.push(Slab {
                    images: images.clone(),
                    outputs: outputs.clone(),
                });
            }
        }
        Ok(slabs)
    }

    /// The extent of the boxes of an image. It is halved along one axis after another until it
    /// fits.
    fn box_within(&self, bytes: usize) -> Result<Vec<usize>> {
        let steps = self.cut_steps();
        let mut extent = self.output.size.clone();
        let mut load = self.load(&self.input.size, &extent);
        while load.bytes > bytes {
            let mut best = None;
            let mut least_price = f64::INFINITY;
            for axis in (0..extent.len()).filter(|&axis| extent[axis] > steps[axis]) {
                let mut halved = extent.clone();
                halved[axis] = extent[axis].div_ceil(steps[axis]).div_ceil(2) * steps[axis];
                let halved_load = self.largest_load(&halved)?;
                // Where the halo is most of a box, a smaller one saves little memory and reads the
                // input many times over.
                let growth = halved_load.bytes_of_an_output() / load.bytes_of_an_output();
                let price = growth + PRICE_OF_SCATTERING * axis as f64;
                if growth < MOST_GROWTH && price < least_price {
                    best = Some((halved, halved_load));
                    least_price = price;
                }
            }
            let Some(halved) = best else { break };
            (extent, load) = halved;
        }
        Ok(extent)
    }

    /// A bound on the load of the boxes of this extent. Padding spares some of them their halo, so
    /// each axis counts with the longest input among its first, middle and last box.
    fn largest_load(&self, extent: &[usize]) -> Result<Load> {
        let mut longest_inputs = vec![0; extent.len()];
        for halves in 0..=2 {
            let mut outputs = Vec::new();
            for (&size, &extent) in self.output.size.iter().zip(extent) {
                let start = (size - 1) / extent * halves / 2 * extent;
                outputs.push(start..size.min(start + extent));
            }
            for (longest, input) in longest_inputs.iter_mut().zip(self.region(&outputs)?.inputs) {
                *longest = input.len().max(*longest);
            }
        }
        Ok(self.load(&longest_inputs, extent))
    }

    /// The load of a box with these sizes of its input and its output.
    fn load(&self, input_size: &[usize], output_size: &[usize]) -> Load {
        let inputs = self.input.channels * input_size.iter().product::<usize>();
        let outputs = self.output.channels * output_size.iter().product::<usize>();
        let input_bytes = inputs.saturating_mul(self.formats.input.bytes());
        let output_bytes = outputs.saturating_mul(self.formats.output.bytes());
        Load {
            bytes: input_bytes.saturating_add(output_bytes),
            outputs,
        }
    }
}

/// Cuts a box at the multiples of `extent`, and lists the parts in C order.
fn boxes(outputs: &[Range<usize>], extent: &[usize]) -> Vec<Vec<Range<usize>>> {
    let mut boxes = vec![Vec::new()];
    for (range, &longest) in outputs.iter().zip(extent) {
        let mut with_this_axis = Vec::new();
        for outer_axes in &boxes {
            with_this_axis
                .extend(spans(range, longest).map(|span| [&outer_axes[..], &[span]].concat()));
        }
        boxes = with_this_axis;
    }
    boxes
}

/// Cuts a range at the multiples of `step`.
fn spans(range: &Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    let Range { start, end } = *range;
    (start / step..end.div_ceil(step))
        .map(move |index| start.max(index * step)..end.min((index + 1) * step))
}

//! The outputs of a tile that no pass serves.

use std::ops::Range;

use super::labels::{Labels, PLAIN, Verdict};
use super::product::{MAX_BOXES, PlainBox, PlainJob, PlainProduct, ProductBuffers};
use super::{Guard, GuardBuffers, PlainBuffers, PlainSums, Subject};
use crate::algo::pixels::{BLOCK_FILTERS, Block, PixelBuffers, Pixels};
use crate::exec::output::Output;
use crate::exec::output_box::parts;
use crate::kernel::bounds::offset;
use crate::kernel::finish::Sums;

fn narrowed<'a>(output: Output<'a>, [zs, ys, xs]: [Range<usize>; 3]) -> Output<'a> {
    output.along(0, zs).along(1, ys).along(2, xs)
}

impl Guard {
    /// Writes the outputs that are labelled as plain or as infinite. `windows` is the memory that a
    /// [product](Guard::product) needs, if there is one.
    pub fn sum_plainly(
        &self,
        subject: &Subject<'_>,
        verdict: &Verdict,
        labels: Labels<'_>,
        windows: &mut [u8],
        buffers: &mut GuardBuffers<'_>,
    ) {
        if verdict.has_infinite() {
            let infinities = self.infinities(subject.tensor, subject.tile, subject.group);
            infinities.set(
                labels,
                subject.filters.clone(),
                subject.output,
                &mut buffers.survey,
                subject.cancel,
            );
        }
        match (&self.plain, &mut buffers.plain) {
            _ if !verdict.has_plain() => (),
            (PlainSums::Product(product), PlainBuffers::Product(buffers)) => {
                self.sum_by_product(product, subject, labels, windows, buffers)
            }
            (PlainSums::Pixels(pixels), PlainBuffers::Pixels(buffers)) => {
                self.sum_by_pixels(pixels, subject, labels, buffers)
            }
            _ => unreachable!("the buffers are the guard's own"),
        }
    }

    /// Finishes the plain outputs of a box from sums for all of it.
    fn finish_plain(&self, labels: Labels<'_>, output: Output<'_>, sums: Sums<'_>) {
        labels.boxes(PLAIN, &mut |z, ys, xs| {
            let first =
                offset([0, z, ys.start, xs.start], sums.steps) * self.problem.cpu.word_bytes;
            narrowed(output, [z..z + 1, ys, xs]).finish(Sums {
                words: &sums.words[first..],
                ..sums
            });
        });
    }

    fn sum_by_product(
        &self,
        product: &PlainProduct,
        subject: &Subject<'_>,
        labels: Labels<'_>,
        windows: &mut [u8],
        buffers: &mut ProductBuffers<'_>,
    ) {
        let Subject {
            tensor,
            tile,
            group,
            cancel,
            ref filters,
            ..
        } = *subject;
        let mut wanted = parts(labels.extent, product.extent())
            .filter(|part| labels.part(part).count(PLAIN) > 0)
            .peekable();
        let mut batch = [PlainBox { run: *tile, labels }; MAX_BOXES];
        let mut outputs = [subject.output; MAX_BOXES];
        while wanted.peek().is_some() {
            let mut count = 0;
            for part in wanted.by_ref().take(product.boxes) {
                batch[count] = PlainBox {
                    run: tile.part(&part),
                    labels: labels.part(&part),
                };
                outputs[count] = narrowed(subject.output, part);
                count += 1;
            }
            for columns in product.chunks(filters.clone()) {
                let own = columns.start - filters.start..columns.end - filters.start;
                let job = PlainJob {
                    tensor,
                    group,
                    columns,
                    cancel,
                };
                if !product.multiply(&job, &batch[..count], windows, buffers) {
                    return;
                }
                for index in 0..count {
                    let sums = product.sums(index, &job.columns, buffers);
                    self.finish_plain(
                        batch[index].labels,
                        outputs[index].columns(own.clone()),
                        sums,
                    );
                }
            }
        }
    }

    /// Pixels in the lanes cannot skip outputs. So this computes boxes that are mostly plain, and
    /// drops what else they hold.
    fn sum_by_pixels(
        &self,
        pixels: &Pixels,
        subject: &Subject<'_>,
        labels: Labels<'_>,
        buffers: &mut PixelBuffers<'_>,
    ) {
        let Subject {
            tensor,
            tile,
            group,
            cancel,
            ref filters,
            ..
        } = *subject;
        let [_, _, height, width] = pixels.extent();
        for block in parts(labels.extent, [1, height, width]) {
            labels.cover(block, pixels.least_box(), &mut |part| {
                let start = tile.part(&part).outputs.map(|span| span.first as usize);
                let labels = labels.part(&part);
                let output = narrowed(subject.output, part);
                for first in filters.clone().step_by(BLOCK_FILTERS) {
                    let own = first..filters.end.min(first + BLOCK_FILTERS);
                    let output = output.columns(own.start - filters.start..own.end - filters.start);
                    let count = own.len();
                    let block = Block {
                        image: tile.image,
                        start,
                        group,
                        filters: own,
                    };
                    if !pixels.add_up(tensor, block, &output, buffers, cancel) {
                        return;
                    }
                    for filter in 0..count {
                        self.finish_plain(
                            labels,
                            output.columns(filter..filter + 1),
                            pixels.sums(filter, buffers),
                        );
                    }
                }
            });
        }
    }
}

//! The last stage: the transform back, and the finishing, with plain sums for the outputs that the
//! guard has taken away.

use conv_pack::cpu::LINE;

use super::engine::{STAGED_BYTES, Winograd};
use super::verdicts::{Mending, Verdicts};
use crate::algo::guard::{MAX_BOXES, PlainBox, PlainJob};
use crate::exec::division::Task;
use crate::exec::input::Reader;
use crate::exec::output::Output;
use crate::kernel::winograd::{Planes, SumRows};

/// The products of a task's tiles and columns.
#[derive(Clone, Copy)]
pub struct Products<'a> {
    pub words: &'a [u8],
    pub planes: Planes,
}

impl Winograd {
    /// Finishes a task from products that have been through
    /// [`begin_inverse`](crate::kernel::winograd::Transforms::begin_inverse).
    pub fn finish(
        &self,
        task: &Task<'_>,
        products: Products<'_>,
        verdicts: &mut Verdicts<'_>,
        reader: &mut Reader<'_>,
    ) {
        for (run, output) in task.tiles(self.tiles.run_tiles) {
            let slot = task.slot_of(&run);
            if !verdicts.found.is_surveyed(slot) {
                self.transform_back(self.products_from(products, slot, 0), output, None, reader);
            }
        }
        if verdicts.found.any_surveyed() {
            self.finish_surveyed(task, products, verdicts, reader);
        }
    }

    fn products_from<'a>(
        &self,
        products: Products<'a>,
        slot: usize,
        column: usize,
    ) -> Products<'a> {
        Products {
            words: &products.words[self.tiles.bytes(slot * products.planes.tile + column)..],
            ..products
        }
    }

    /// With `mending`, the tile is a single one.
    fn transform_back(
        &self,
        products: Products<'_>,
        output: Output<'_>,
        mending: Option<Mending<'_>>,
        reader: &mut Reader<'_>,
    ) {
        let [_, depth, height, width] = output.extent();
        let lines = self.transforms.inverse_lines();
        let staged = STAGED_BYTES / self.tiles.bytes(1);
        let pitch = (STAGED_BYTES + LINE) / self.tiles.bytes(1);
        for (z, y) in (0..depth).flat_map(|z| (0..height).step_by(lines).map(move |y| (z, y))) {
            let ys = y..height.min(y + lines);
            let output = output.along(0, z..z + 1).along(1, ys.clone());
            if let Some(area) = output
                .area()
                .filter(|area| mending.is_none() && self.transforms.can_finish(area))
            {
                self.transforms
                    .inverse_into(products.words, products.planes, [z, y], &area);
                continue;
            }
            let staging = reader.buffer();
            for first in (0..output.column_count()).step_by(staged) {
                let count = staged.min(output.column_count() - first);
                if !mending.is_some_and(|mending| mending.verdict.skips_first()) {
                    let from = &products.words[self.tiles.bytes(first)..];
                    let to = SumRows {
                        words: staging,
                        pitch,
                        outputs: [ys.len(), width],
                        channels: count,
                    };
                    self.transforms.inverse(from, products.planes, [z, y], to);
                }
                if let Some(mending) = mending {
                    for (y, line) in ys
                        .clone()
                        .zip(staging.chunks_mut(self.tiles.bytes(width * pitch)))
                    {
                        match self.tiles.problem.cpu.has_doubles() {
                            true => mending.mend::<f64>([z, y], first..first + count, line, pitch),
                            false => mending.mend::<f32>([z, y], first..first + count, line, pitch),
                        }
                    }
                }
                output
                    .columns(first..first + count)
                    .finish_rows(staging, pitch);
            }
        }
    }

    /// Finishes the surveyed tiles one by one. Those with plain outputs wait until they make a
    /// batch for the product.
    #[cold]
    fn finish_surveyed(
        &self,
        task: &Task<'_>,
        products: Products<'_>,
        verdicts: &mut Verdicts<'_>,
        reader: &mut Reader<'_>,
    ) {
        let Verdicts {
            guard: Some((guard, scratch)),
            found,
            ..
        } = verdicts
        else {
            return;
        };
        let (product, scratch) = guard.product(scratch).expect("the lanes hold filters");
        let products = |slot: usize, column: usize| self.products_from(products, slot, column);
        let tiles = task.tiles(self.tiles.run_tiles).flat_map(|(run, output)| {
            (0..run.tiles)
                .map(move |index| index..index + 1)
                .map(move |tile| {
                    (
                        self.tiles.some_tiles(&run, tile.clone()),
                        output.along(2, self.tiles.outputs_of(&run, &tile)),
                    )
                })
        });
        let surveyed = tiles
            .map(|tile| (task.slot_of(&tile.0), tile))
            .filter(|(slot, _)| found.is_surveyed(*slot));
        for (slot, (tile, output)) in surveyed
            .clone()
            .filter(|(slot, _)| !found.verdict(*slot).has_plain())
        {
            let verdict = found.verdict(slot);
            let mending = Mending {
                verdict,
                labels: found.labels(slot, &tile),
                plain: None,
            };
            self.transform_back(
                products(slot, 0),
                output,
                verdict.has_patches().then_some(mending),
                reader,
            );
        }

        let tensor = &{ reader.tensor };
        let mut waiting = surveyed.filter(|(slot, _)| found.verdict(*slot).has_plain());
        let Some((slot, (run, output))) = waiting.clone().next() else {
            return;
        };
        let mut batch = [PlainBox {
            run,
            labels: found.labels(slot, &run),
        }; MAX_BOXES];
        let mut places = [(slot, output); MAX_BOXES];
        loop {
            let mut count = 0;
            for (slot, (run, output)) in waiting.by_ref().take(product.boxes) {
                batch[count] = PlainBox {
                    run,
                    labels: found.labels(slot, &run),
                };
                places[count] = (slot, output);
                count += 1;
            }
            for columns in product.chunks(task.columns()) {
                let own = columns.start - task.columns().start..columns.end - task.columns().start;
                let job = PlainJob {
                    tensor,
                    group: task.group(),
                    columns,
                    cancel: task.cancel(),
                };
                if count == 0 || !product.multiply(&job, &batch[..count], reader.buffer(), scratch)
                {
                    return;
                }
                for (index, &(slot, output)) in places[..count].iter().enumerate() {
                    let plain = Some(product.sums(index, &job.columns, scratch));
                    let mending = Mending {
                        verdict: found.verdict(slot),
                        labels: batch[index].labels,
                        plain,
                    };
                    self.transform_back(
                        products(slot, own.start),
                        output.columns(own.clone()),
                        Some(mending),
                        reader,
                    );
                }
            }
        }
    }
}

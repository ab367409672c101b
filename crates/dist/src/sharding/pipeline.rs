//! Scatter, compute and gather, overlapped. A rank that addresses the root's tensors just computes
//! its shard there.
//!
//! ```text
//! the root, while its threads compute its whole shard      another rank
//! for step in 0..chunks + 2:                               for step in 0..chunks + 2, all at once:
//!     send every rank its chunk `step`                         receive chunk `step`
//!                                                              compute chunk `step - 1`
//!     receive every rank's chunk `step - 2`                    send chunk `step - 2`
//! ```
//!
//! A rank whose compute fails keeps to the steps, so that nobody waits for it, and tells the others
//! at the end.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use conv_gemm::{Element, Workspace};

use super::call::{Account, Addend, Call, ItemSize, Tensors, Work};
use super::channel::Transfer;
use super::{Cluster, Error, Local, ROOT, SharedBuffer};
use crate::aligned::{Aligned, CACHE_LINE};

/// The tags of the messages.
const INPUT: i32 = 0;
const OUTPUT: i32 = 1;

/// The most input and output of a chunk of several items, unless the weights are larger.
const MAX_CHUNK_BYTES: usize = 32 << 20;

/// Memory that one run leaves for the next.
#[derive(Default)]
pub struct Scratch {
    pub workspace: Workspace,
    chunks: Aligned<u8>,
    pub(super) staging: Option<SharedBuffer<u8>>,
}

/// How the shards of a run fall into chunks.
#[derive(Clone, Copy)]
struct Schedule {
    items: usize,
    chunk_items: usize,
    adds: bool,
    item_bytes: ItemSize,
}

impl Schedule {
    fn steps(&self, ranks: usize) -> Range<usize> {
        let longest_shard = crate::shard(self.items, ROOT + 1, ranks).len();
        0..(longest_shard + self.chunk_items / 2).div_ceil(self.chunk_items) + 2
    }

    /// The items of a shard that are `age` steps into the pipeline; none before the first and after
    /// the last. The first chunk is half as long, as the rank has nothing to do until it arrives.
    fn chunk(&self, shard: &Range<usize>, step: usize, age: usize) -> Range<usize> {
        let offset = |step: usize| {
            (step.saturating_sub(age) * self.chunk_items).saturating_sub(self.chunk_items / 2)
        };
        shard.end.min(shard.start + offset(step))..shard.end.min(shard.start + offset(step + 1))
    }
}

fn scaled(items: &Range<usize>, size: usize) -> Range<usize> {
    items.start * size..items.end * size
}

/// The number of items in a chunk.
///
/// Nothing hides the transfer of the first and the last chunk, while each chunk costs a hand-over
/// and a pass over the weights. Counting both in bytes of transfer, their sum is least at the
/// geometric mean. The first chunk is half of one, and may be the whole shard.
fn chunk_items(
    shard_items: usize,
    item_bytes: usize,
    weight_bytes: usize,
    one_host: bool,
) -> usize {
    // Within a host, a byte of weights takes longer than a byte of transfer, since it is also
    // multiplied by few tiles.
    let cost_of_a_chunk = if one_host {
        (1 << 20) + weight_bytes.saturating_mul(2)
    } else {
        (128 << 10) + weight_bytes / 16
    };
    let items = (shard_items as f64 * cost_of_a_chunk as f64 / item_bytes as f64).sqrt();
    (items.round() as usize)
        .min(2 * shard_items)
        .min(MAX_CHUNK_BYTES.max(weight_bytes) / item_bytes)
        .max(1)
}

impl Cluster {
    /// Does the work of a call, a shard of whole items on each rank.
    pub(super) fn pipeline<X: Element, Y: Element>(
        &self,
        work: &impl Work<X, Y>,
        call: Call<X, Y>,
    ) -> Result<(), Error> {
        let Call {
            items,
            adds,
            weight_bytes,
            addresses_tensors,
            mut tensors,
        } = call;
        let lens = work.item_lens();
        let item_bytes = lens.in_bytes::<X, Y>();
        let chunk_items = chunk_items(
            items.div_ceil(self.ranks()),
            item_bytes.input.saturating_add(item_bytes.output),
            weight_bytes,
            self.channel.one_host,
        );
        let schedule = Schedule {
            items,
            chunk_items,
            adds,
            item_bytes,
        };
        let shard = self.shard(items);
        let scratch = &mut *self.scratch.borrow_mut();
        self.agree(reserve_chunks(
            &mut scratch.chunks,
            schedule,
            if addresses_tensors[self.rank()] {
                0
            } else {
                shard.len()
            },
        ))?;

        let mut account = Account::new();
        if self.is_root() {
            let (own, others) = tensors.split_at(shard.end, lens);
            self.overlap(
                &mut account,
                || work.compute(0, own, &mut scratch.workspace),
                |computing| self.lead(schedule, &addresses_tensors, others, computing),
            );
        } else if addresses_tensors[self.rank()] {
            let workspace = &mut scratch.workspace;
            self.install(|| {
                account.record(|| work.compute(shard.start, tensors.select(shard, lens), workspace))
            });
        } else {
            self.follow(work, schedule, scratch, &mut account);
        }
        self.settle(account)
    }

    /// The root's transfers. The tensors start after its own shard.
    fn lead<X: Element, Y: Element>(
        &self,
        schedule: Schedule,
        addresses_tensors: &[bool],
        tensors: Tensors<X, Y>,
        computing: &AtomicBool,
    ) {
        let input: &[u8] = cast_slice(tensors.input);
        let output: &mut [u8] = cast_slice_mut(tensors.output);
        let residual = if let Addend::Residual(residual) = tensors.addend {
            Some(cast_slice(residual))
        } else {
            None
        };
        let ItemSize {
            input: input_bytes,
            output: output_bytes,
        } = schedule.item_bytes;
        for step in schedule.steps(self.ranks()) {
            let mut transfers = Vec::new();
            let mut unclaimed = &mut *output;
            let mut first = 0;
            for (rank, &is_in_place) in addresses_tensors.iter().enumerate().skip(ROOT + 1) {
                let items = crate::shard(schedule.items, rank, self.ranks()).len();
                let leaving = schedule.chunk(&(0..items), step, 0);
                let arriving = schedule.chunk(&(0..items), step, 2);
                let in_batch = first + leaving.start..first + leaving.end;
                let results;
                (results, unclaimed) = unclaimed.split_at_mut(items * output_bytes);
                first += items;
                if is_in_place {
                    continue;
                }
                let (sent, unsent) = results.split_at_mut(leaving.start * output_bytes);

                transfers.push(Transfer::Send {
                    to: rank,
                    tag: INPUT,
                    bytes: &input[scaled(&in_batch, input_bytes)],
                });
                if schedule.adds {
                    let bytes = match residual {
                        Some(residual) => &residual[scaled(&in_batch, output_bytes)],
                        None => &unsent[..leaving.len() * output_bytes],
                    };
                    transfers.push(Transfer::Send {
                        to: rank,
                        tag: OUTPUT,
                        bytes,
                    });
                }
                transfers.push(Transfer::Receive {
                    from: rank,
                    tag: OUTPUT,
                    bytes: &mut sent[scaled(&arriving, output_bytes)],
                });
            }
            self.channel.exchange(transfers, computing);
        }
    }

    /// The whole run of another rank. An addend arrives in the buffer that the result is then added
    /// to.
    fn follow<X: Element, Y: Element>(
        &self,
        work: &impl Work<X, Y>,
        schedule: Schedule,
        scratch: &mut Scratch,
        account: &mut Account,
    ) {
        let shard = self.shard(schedule.items);
        let ItemSize {
            input: input_bytes,
            output: output_bytes,
        } = schedule.item_bytes;
        let mut unclaimed = &mut scratch.chunks[..];
        let mut buffers = buffer_bytes(schedule, shard.len()).map(|bytes| {
            let buffer;
            (buffer, unclaimed) = std::mem::take(&mut unclaimed).split_at_mut(bytes);
            buffer
        });
        let addend = if schedule.adds {
            Addend::Output
        } else {
            Addend::Nothing
        };
        for step in schedule.steps(self.ranks()) {
            let [arriving, ready, leaving] =
                [0, 1, 2].map(|age| schedule.chunk(&shard, step, age).len());
            let [next_input, input, next_output, output, last_output] = &mut buffers;
            let addend_bytes = if schedule.adds {
                arriving * output_bytes
            } else {
                0
            };
            let transfers = vec![
                Transfer::Receive {
                    from: ROOT,
                    tag: INPUT,
                    bytes: &mut next_input[..arriving * input_bytes],
                },
                Transfer::Receive {
                    from: ROOT,
                    tag: OUTPUT,
                    bytes: &mut next_output[..addend_bytes],
                },
                Transfer::Send {
                    to: ROOT,
                    tag: OUTPUT,
                    bytes: &last_output[..leaving * output_bytes],
                },
            ];
            if ready > 0 && account.outcome.is_ok() {
                let input = cast_slice(&input[..ready * input_bytes]);
                let tensors = Tensors {
                    input,
                    addend,
                    output: cast_slice_mut(&mut output[..ready * output_bytes]),
                };
                self.overlap(
                    account,
                    || {
                        work.compute(
                            schedule.chunk(&shard, step, 1).start,
                            tensors,
                            &mut scratch.workspace,
                        )
                    },
                    |computing| self.channel.exchange(transfers, computing),
                );
            } else {
                self.channel.exchange(transfers, &AtomicBool::new(false));
            }
            buffers[..2].rotate_right(1);
            buffers[2..].rotate_right(1);
        }
    }

    /// Computes in the pool while the calling thread, the only one that may, talks to MPI.
    fn overlap(
        &self,
        account: &mut Account,
        compute: impl FnOnce() -> Local<()> + Send,
        talk: impl FnOnce(&AtomicBool),
    ) {
        let computing = AtomicBool::new(true);
        let caller = std::thread::current();
        self.pool.in_place_scope(|scope| {
            scope.spawn(|_| {
                account.record(compute);
                computing.store(false, Ordering::Relaxed);
                caller.unpark();
            });
            talk(&computing);
        });
    }
}

/// The sizes of a rank's buffers for chunks: two inputs and three outputs, each a whole number of
/// cache lines.
fn buffer_bytes(schedule: Schedule, shard_items: usize) -> [usize; 5] {
    let items = schedule.chunk_items.min(shard_items);
    let of_chunk = |item_bytes: usize| {
        item_bytes
            .saturating_mul(items)
            .div_ceil(CACHE_LINE)
            .saturating_mul(CACHE_LINE)
    };
    let input = of_chunk(schedule.item_bytes.input);
    let output = of_chunk(schedule.item_bytes.output);
    [input, input, output, output, output]
}

fn reserve_chunks(chunks: &mut Aligned<u8>, schedule: Schedule, shard_items: usize) -> Local<()> {
    let bytes = buffer_bytes(schedule, shard_items)
        .into_iter()
        .fold(0, usize::saturating_add);
    if chunks.len() < bytes {
        *chunks = Aligned::default();
        *chunks = Aligned::filled(bytes, 0)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sharding::launch::on_ranks;

    #[test]
    fn a_rank_holds_a_small_part_of_a_large_shard() {
        let chunk_items = chunk_items(1000, 1 << 20, 10 << 20, true);
        let schedule = Schedule {
            items: 8000,
            chunk_items,
            adds: true,
            item_bytes: ItemSize {
                input: 1 << 19,
                output: 1 << 19,
            },
        };
        let held: usize = buffer_bytes(schedule, 1000).iter().sum();
        assert!(held < 100 << 20, "{held} bytes of 1000 MiB");
    }

    /// Copies its items, and panics on one that holds a 1.
    struct Fragile;

    impl Work<u8, u8> for Fragile {
        const ITEM: &str = "item";

        fn item_lens(&self) -> ItemSize {
            ItemSize {
                input: 1 << 20,
                output: 1 << 20,
            }
        }

        fn weight_bytes(&self) -> usize {
            0
        }

        fn compute(
            &self,
            _: usize,
            Tensors { input, output, .. }: Tensors<u8, u8>,
            _: &mut Workspace,
        ) -> Local<()> {
            assert!(!input.contains(&1), "on purpose");
            output.copy_from_slice(input);
            Ok(())
        }
    }

    #[test]
    fn a_panic_in_any_chunk_is_an_error_on_all_ranks() {
        on_ranks(
            "sharding::pipeline::tests::a_panic_in_any_chunk_is_an_error_on_all_ranks",
            &[3],
            |world| {
                let cluster = Cluster::new(world).unwrap();
                for item in 0..9 {
                    let mut input = vec![0; 9 << 20];
                    let mut output = vec![0; 9 << 20];
                    input[item << 20] = 1;
                    let tensors = Tensors {
                        input: &input,
                        addend: Addend::Nothing,
                        output: &mut output,
                    };
                    let error = cluster
                        .pipeline(&Fragile, cluster.announce(&Fragile, tensors).unwrap())
                        .unwrap_err();
                    assert_eq!(
                        (error.rank, error.message.as_str()),
                        (item / 3, "the work panicked")
                    );
                }
            },
        );
    }
}

//! Scatter, compute and gather, overlapped. An item is an image or a row of a matrix.
//!
//! ```text
//! the root, while its threads compute its whole shard      another rank
//! for step in 0..chunks + 2:                               for step in 0..chunks + 2, all at once:
//!     send every rank its chunk `step`                         receive chunk `step`
//!                                                              compute chunk `step - 1`
//!     receive every rank's chunk `step - 2`                    send chunk `step - 2`
//! ```
//!
//! A rank whose compute fails keeps to the steps, so that nobody waits for it, and tells the others at the end.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use conv_gemm::{Element, Workspace};

use super::channel::Transfer;
use super::{Cluster, Error, Local, ROOT};
use crate::aligned::{Aligned, CACHE_LINE};

const INPUT: i32 = 0;
const OUTPUT: i32 = 1;

/// The most input and output of a chunk of several items, unless the weights are larger.
const MAX_CHUNK_BYTES: usize = 32 << 20;

/// What is added to the result.
#[derive(Clone, Copy)]
pub enum Addend<'a, Y> {
    Nothing,
    Residual(&'a [Y]),
    Output,
}

/// Work on items that do not depend on each other.
pub trait Work<X, Y>: Sync {
    /// What messages call an item.
    const ITEM: &str;
    /// The elements of an item's input and of its output; neither is 0.
    fn item_lens(&self) -> [usize; 2];
    fn weight_bytes(&self) -> usize;
    fn compute(&self, input: &[X], addend: Addend<Y>, output: &mut [Y], workspace: &mut Workspace) -> Local<()>;
}

/// Memory that one run leaves for the next.
#[derive(Default)]
pub struct Scratch {
    pub workspace: Workspace,
    chunks: Aligned<u8>,
}

/// What the root tells the others about a run.
#[derive(Clone, Copy)]
struct Schedule {
    items: usize,
    chunk_items: usize,
    adds: bool,
    /// Of an item's input and of its output.
    item_bytes: [usize; 2],
}

impl Schedule {
    fn steps(&self, ranks: usize) -> Range<usize> {
        let longest_shard = crate::shard(self.items, ROOT + 1, ranks).len();
        0..(longest_shard + self.chunk_items / 2).div_ceil(self.chunk_items) + 2
    }

    /// The items of a shard that are `age` steps into the pipeline; none before the first and after the last.
    /// The first chunk is half as long, as the rank has nothing to do until it arrives.
    fn chunk(&self, shard: &Range<usize>, step: usize, age: usize) -> Range<usize> {
        let offset = |step: usize| (step.saturating_sub(age) * self.chunk_items).saturating_sub(self.chunk_items / 2);
        shard.end.min(shard.start + offset(step))..shard.end.min(shard.start + offset(step + 1))
    }
}

fn scaled(items: &Range<usize>, size: usize) -> Range<usize> {
    items.start * size..items.end * size
}

/// Nothing hides the transfer of the first and the last chunk, while each chunk costs a hand-over and a pass over the
/// weights. Counting both in bytes of transfer, their sum is least at the geometric mean. The first chunk is half of one,
/// and may be the whole shard.
fn chunk_items(shard_items: usize, item_bytes: usize, weight_bytes: usize, one_host: bool) -> usize {
    // Within a host, a byte of weights takes longer than a byte of transfer, since it is also multiplied by few tiles.
    let cost_of_a_chunk =
        if one_host { (1 << 20) + weight_bytes.saturating_mul(2) } else { (128 << 10) + weight_bytes / 16 };
    let items = (shard_items as f64 * cost_of_a_chunk as f64 / item_bytes as f64).sqrt();
    (items.round() as usize).min(2 * shard_items).min(MAX_CHUNK_BYTES.max(weight_bytes) / item_bytes).max(1)
}

/// A rank's compute over a run.
struct Account {
    outcome: Local<()>,
    time: Duration,
}

impl Cluster {
    /// Only the root's slices are used.
    pub(super) fn pipeline<X: Element, Y: Element, W: Work<X, Y>>(
        &self,
        work: &W,
        input: &[X],
        addend: Addend<Y>,
        output: &mut [Y],
    ) -> Result<(), Error> {
        let [input_len, output_len] = work.item_lens();
        let item_bytes = [input_len.saturating_mul(size_of::<X>()), output_len.saturating_mul(size_of::<Y>())];
        let proposal = [
            input.len() / input_len,
            usize::from(!matches!(addend, Addend::Nothing)),
            work.weight_bytes(),
            item_bytes[0],
            item_bytes[1],
        ];
        let [items, adds, weight_bytes, input_bytes, output_bytes] = self.channel.broadcast_numbers(ROOT, proposal);
        let chunk_items = chunk_items(
            items.div_ceil(self.ranks()),
            input_bytes.saturating_add(output_bytes),
            weight_bytes,
            self.channel.one_host,
        );
        let schedule = Schedule { items, chunk_items, adds: adds != 0, item_bytes };

        let scratch = &mut *self.scratch.borrow_mut();
        self.agree(if self.is_root() {
            check_lengths(work, input, addend, output)
        } else if item_bytes != [input_bytes, output_bytes] {
            Err(format!(
                "its {} takes {item_bytes:?} bytes in and out, but the root's takes {:?}",
                W::ITEM,
                [input_bytes, output_bytes]
            )
            .into())
        } else {
            reserve_chunks(&mut scratch.chunks, schedule, self.shard(items).len())
        })?;

        let mut account = Account { outcome: Ok(()), time: Duration::ZERO };
        if self.is_root() {
            let own = self.shard(items).len();
            let (own_output, others) = output.split_at_mut(own * output_len);
            let (own_addend, residual) = match addend {
                Addend::Residual(residual) => {
                    let (own, others) = residual.split_at(own * output_len);
                    (Addend::Residual(own), Some(cast_slice(others)))
                }
                other => (other, None),
            };
            let (own_input, other_input) = input.split_at(own * input_len);
            self.overlap(
                &mut account,
                || work.compute(own_input, own_addend, own_output, &mut scratch.workspace),
                |computing| self.lead(schedule, cast_slice(other_input), residual, cast_slice_mut(others), computing),
            );
        } else {
            self.follow(work, schedule, scratch, &mut account);
        }
        self.compute_time.set(Duration::from_nanos(self.channel.greatest(&[account.time.as_nanos() as u64])[0]));
        self.agree(account.outcome)
    }

    /// The root's transfers. The slices start after its own shard.
    fn lead(
        &self,
        schedule: Schedule,
        input: &[u8],
        residual: Option<&[u8]>,
        output: &mut [u8],
        computing: &AtomicBool,
    ) {
        let [input_bytes, output_bytes] = schedule.item_bytes;
        for step in schedule.steps(self.ranks()) {
            let mut transfers = Vec::new();
            let (mut unclaimed, mut first) = (&mut *output, 0);
            for rank in ROOT + 1..self.ranks() {
                let items = crate::shard(schedule.items, rank, self.ranks()).len();
                let (leaving, arriving) = (schedule.chunk(&(0..items), step, 0), schedule.chunk(&(0..items), step, 2));
                let in_batch = first + leaving.start..first + leaving.end;
                let results;
                (results, unclaimed) = unclaimed.split_at_mut(items * output_bytes);
                let (sent, unsent) = results.split_at_mut(leaving.start * output_bytes);

                transfers.push(Transfer::Send { to: rank, tag: INPUT, bytes: &input[scaled(&in_batch, input_bytes)] });
                if schedule.adds {
                    let bytes = match residual {
                        Some(residual) => &residual[scaled(&in_batch, output_bytes)],
                        None => &unsent[..leaving.len() * output_bytes],
                    };
                    transfers.push(Transfer::Send { to: rank, tag: OUTPUT, bytes });
                }
                transfers.push(Transfer::Receive {
                    from: rank,
                    tag: OUTPUT,
                    bytes: &mut sent[scaled(&arriving, output_bytes)],
                });
                first += items;
            }
            self.channel.exchange(transfers, computing);
        }
    }

    /// The whole run of another rank. An addend arrives in the buffer that the result is then added to.
    fn follow<X: Element, Y: Element>(
        &self,
        work: &impl Work<X, Y>,
        schedule: Schedule,
        scratch: &mut Scratch,
        account: &mut Account,
    ) {
        let shard = self.shard(schedule.items);
        let [input_bytes, output_bytes] = schedule.item_bytes;
        let mut unclaimed = &mut scratch.chunks[..];
        let mut buffers = buffer_bytes(schedule, shard.len()).map(|bytes| {
            let buffer;
            (buffer, unclaimed) = std::mem::take(&mut unclaimed).split_at_mut(bytes);
            buffer
        });
        let addend = if schedule.adds { Addend::Output } else { Addend::Nothing };
        for step in schedule.steps(self.ranks()) {
            let [arriving, ready, leaving] = [0, 1, 2].map(|age| schedule.chunk(&shard, step, age).len());
            let [next_input, input, next_output, output, last_output] = &mut buffers;
            let addend_bytes = if schedule.adds { arriving * output_bytes } else { 0 };
            let transfers = vec![
                Transfer::Receive { from: ROOT, tag: INPUT, bytes: &mut next_input[..arriving * input_bytes] },
                Transfer::Receive { from: ROOT, tag: OUTPUT, bytes: &mut next_output[..addend_bytes] },
                Transfer::Send { to: ROOT, tag: OUTPUT, bytes: &last_output[..leaving * output_bytes] },
            ];
            if ready > 0 && account.outcome.is_ok() {
                let (input, output) =
                    (cast_slice(&input[..ready * input_bytes]), cast_slice_mut(&mut output[..ready * output_bytes]));
                self.overlap(
                    account,
                    || work.compute(input, addend, output, &mut scratch.workspace),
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
        let (computing, caller) = (AtomicBool::new(true), std::thread::current());
        self.pool.in_place_scope(|scope| {
            scope.spawn(|_| {
                let start = Instant::now();
                account.outcome = without_unwinding(compute);
                account.time += start.elapsed();
                computing.store(false, Ordering::Relaxed);
                caller.unpark();
            });
            talk(&computing);
        });
    }
}

/// A rank that unwound out of a collective would leave the others waiting. The panic hook has told the details.
pub fn without_unwinding<T>(work: impl FnOnce() -> Local<T>) -> Local<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("the work panicked".into()))
}

fn check_lengths<X, Y, W: Work<X, Y>>(work: &W, input: &[X], addend: Addend<Y>, output: &[Y]) -> Local<()> {
    let ([input_len, output_len], item) = (work.item_lens(), W::ITEM);
    let items = input.len() / input_len;
    if items * input_len != input.len() {
        return Err(format!("the input has {} elements; expected {input_len} for each {item}", input.len()).into());
    }
    let residual = if let Addend::Residual(residual) = addend { residual } else { output };
    for (name, len) in [("output", output.len()), ("residual", residual.len())] {
        if items.checked_mul(output_len) != Some(len) {
            return Err(format!(
                "the {name} has {len} elements; expected {output_len} for each {item}, of which there are {items}"
            )
            .into());
        }
    }
    Ok(())
}

/// Two inputs and three outputs, each a whole number of cache lines.
fn buffer_bytes(schedule: Schedule, shard_items: usize) -> [usize; 5] {
    let items = schedule.chunk_items.min(shard_items);
    let [input, output] =
        schedule.item_bytes.map(|bytes| bytes.saturating_mul(items).div_ceil(CACHE_LINE).saturating_mul(CACHE_LINE));
    [input, input, output, output, output]
}

fn reserve_chunks(chunks: &mut Aligned<u8>, schedule: Schedule, shard_items: usize) -> Local<()> {
    let bytes = buffer_bytes(schedule, shard_items).into_iter().fold(0, usize::saturating_add);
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
        let schedule = Schedule { items: 8000, chunk_items, adds: true, item_bytes: [1 << 19; 2] };
        let held: usize = buffer_bytes(schedule, 1000).iter().sum();
        assert!(held < 100 << 20, "{held} bytes of 1000 MiB");
    }

    /// Copies its items, and panics on one that holds a 1.
    struct Fragile;

    impl Work<u8, u8> for Fragile {
        const ITEM: &str = "item";

        fn item_lens(&self) -> [usize; 2] {
            [1 << 20; 2]
        }

        fn weight_bytes(&self) -> usize {
            0
        }

        fn compute(&self, input: &[u8], _: Addend<u8>, output: &mut [u8], _: &mut Workspace) -> Local<()> {
            assert!(!input.contains(&1), "on purpose");
            output.copy_from_slice(input);
            Ok(())
        }
    }

    #[test]
    fn a_panic_in_any_chunk_is_an_error_on_all_ranks() {
        on_ranks("sharding::pipeline::tests::a_panic_in_any_chunk_is_an_error_on_all_ranks", &[3], |world| {
            let cluster = Cluster::new(world).unwrap();
            for item in 0..9 {
                let (mut input, mut output) = (vec![0; 9 << 20], vec![0; 9 << 20]);
                input[item << 20] = 1;
                let error = cluster.pipeline(&Fragile, &input, Addend::Nothing, &mut output).unwrap_err();
                assert_eq!((error.rank, error.message.as_str()), (item / 3, "the work panicked"));
            }
        });
    }
}

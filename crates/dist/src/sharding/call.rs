//! The start and the end of a run: the root tells all ranks about its tensors, and they agree on
//! the outcome.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use conv_gemm::{Element, Run, Workspace};

use super::window::Place;
use super::{Cluster, Error, Local, ROOT};

/// What is added to the result.
#[derive(Clone, Copy)]
pub enum Addend<'a, Y> {
    Nothing,
    Residual(&'a [Y]),
    Output,
}

/// A size of one item's input and of its output, in elements or in bytes.
#[derive(Clone, Copy)]
pub struct ItemSize {
    pub input: usize,
    pub output: usize,
}

impl ItemSize {
    /// Turns a size in elements into one in bytes, which saturates.
    pub fn in_bytes<X, Y>(self) -> ItemSize {
        ItemSize {
            input: self.input.saturating_mul(size_of::<X>()),
            output: self.output.saturating_mul(size_of::<Y>()),
        }
    }
}

/// The tensors of some consecutive items.
pub struct Tensors<'a, X, Y> {
    pub input: &'a [X],
    pub addend: Addend<'a, Y>,
    pub output: &'a mut [Y],
}

impl<'a, X: Element, Y: Element> Tensors<'a, X, Y> {
    pub fn empty() -> Self {
        Tensors {
            input: &[],
            addend: Addend::Nothing,
            output: &mut [],
        }
    }

    /// Splits the tensors after so many items, whose elements `lens` counts.
    pub fn split_at(self, items: usize, lens: ItemSize) -> (Self, Self) {
        let (input, other_input) = self.input.split_at(items * lens.input);
        let (output, other_output) = self.output.split_at_mut(items * lens.output);
        let (addend, other_addend) = match self.addend {
            Addend::Residual(all) => (
                Addend::Residual(&all[..output.len()]),
                Addend::Residual(&all[output.len()..]),
            ),
            other => (other, other),
        };
        (
            Tensors {
                input,
                addend,
                output,
            },
            Tensors {
                input: other_input,
                addend: other_addend,
                output: other_output,
            },
        )
    }

    pub fn select(&mut self, items: Range<usize>, lens: ItemSize) -> Tensors<'_, X, Y> {
        let all = Tensors {
            input: self.input,
            addend: self.addend,
            output: &mut *self.output,
        };
        let (until_end, _) = all.split_at(items.end, lens);
        let (_, selected) = until_end.split_at(items.start, lens);
        selected
    }

    pub fn into_run(self) -> Run<'a, X, Y> {
        let run = Run::new(self.input, self.output);
        match self.addend {
            Addend::Nothing => run,
            Addend::Residual(residual) => run.residual(residual),
            Addend::Output => run.accumulate(),
        }
    }
}

/// Work on *items* that do not depend on each other: images, slabs, or rows of a matrix.
pub trait Work<X, Y>: Sync {
    /// What messages call an item.
    const ITEM: &str;
    /// The elements of an item's input and of its output; neither is 0.
    fn item_lens(&self) -> ItemSize;
    fn weight_bytes(&self) -> usize;
    /// Computes the items in `tensors`, of which the first has the number `first`.
    fn compute(&self, first: usize, tensors: Tensors<X, Y>, workspace: &mut Workspace)
    -> Local<()>;
}

/// A run as all ranks know it.
pub struct Call<'a, X, Y> {
    pub items: usize,
    /// Whether a residual or the old output is added to the result.
    pub adds: bool,
    /// The size of the root's packed weights. Those of other ranks may differ, since the
    /// instruction sets may differ.
    pub weight_bytes: usize,
    /// For each rank, whether it addresses the root's tensors.
    pub addresses_tensors: Vec<bool>,
    /// The root's tensors, or empty ones on a rank that does not address them.
    pub tensors: Tensors<'a, X, Y>,
}

/// What the root tells the other ranks about a call.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Notice {
    items: u64,
    has_residual: u64,
    accumulates: u64,
    weight_bytes: u64,
    item_bytes: [u64; 2],
    input: Place,
    residual: Place,
    output: Place,
}

/// How a rank's compute in a run ended, and how long it took.
pub struct Account {
    pub outcome: Local<()>,
    time: Duration,
}

impl Account {
    pub fn new() -> Account {
        Account {
            outcome: Ok(()),
            time: Duration::ZERO,
        }
    }

    pub fn record(&mut self, compute: impl FnOnce() -> Local<()>) {
        let start = Instant::now();
        self.outcome = without_unwinding(compute);
        self.time += start.elapsed();
    }
}

impl Cluster {
    /// Starts a run on the root's tensors. The call must be over, on all ranks, before the run
    /// returns on any.
    pub(super) fn announce<'a, X: Element, Y: Element, W: Work<X, Y>>(
        &self,
        work: &W,
        tensors: Tensors<'a, X, Y>,
    ) -> Result<Call<'a, X, Y>, Error> {
        let lens = work.item_lens();
        let bytes = lens.in_bytes::<X, Y>();
        let item_bytes = [bytes.input as u64, bytes.output as u64];
        let windows = self.windows.borrow();
        let residual = if let Addend::Residual(residual) = tensors.addend {
            Some(residual)
        } else {
            None
        };
        let mut notice = Notice {
            items: (tensors.input.len() / lens.input) as u64,
            has_residual: residual.is_some().into(),
            accumulates: matches!(tensors.addend, Addend::Output).into(),
            weight_bytes: work.weight_bytes() as u64,
            item_bytes,
            input: windows.place_of(tensors.input),
            residual: windows.place_of(residual.unwrap_or_default()),
            output: windows.place_of(tensors.output),
        };
        // With the messages between them, the fences order one rank's stores before another's
        // loads.
        fence(Ordering::SeqCst);
        self.channel
            .broadcast(ROOT, bytemuck::bytes_of_mut(&mut notice));
        self.agree(if self.is_root() {
            check_lengths(work, &tensors)
        } else if item_bytes != notice.item_bytes {
            let roots = notice.item_bytes;
            Err(format!(
                "its {} takes {item_bytes:?} bytes in and out, but the root's takes {roots:?}",
                W::ITEM
            )
            .into())
        } else {
            Ok(())
        })?;
        fence(Ordering::SeqCst);

        // SAFETY: these are the slices that the root has lent to the run, and the windows outlast
        // it, as no code of the caller's runs meanwhile. Each rank touches only its own part of the
        // output.
        let mapped = || unsafe {
            let addend = match (notice.has_residual, notice.accumulates) {
                (0, 0) => Addend::Nothing,
                (0, _) => Addend::Output,
                _ => Addend::Residual(&*windows.slice_at(notice.residual)?),
            };
            let input = &*windows.slice_at(notice.input)?;
            Some(Tensors {
                input,
                addend,
                output: &mut *windows.slice_at(notice.output)?,
            })
        };
        let tensors = if self.is_root() {
            Some(tensors)
        } else {
            mapped()
        };
        self.compute_time.set(Duration::ZERO);
        Ok(Call {
            items: notice.items as usize,
            adds: notice.has_residual + notice.accumulates > 0,
            weight_bytes: notice.weight_bytes as usize,
            addresses_tensors: self
                .channel
                .of_each(tensors.is_some().into())
                .into_iter()
                .map(|flag| flag != 0)
                .collect(),
            tensors: tensors.unwrap_or_else(Tensors::empty),
        })
    }

    /// Waits until all ranks have done their part.
    pub(super) fn settle(&self, account: Account) -> Result<(), Error> {
        fence(Ordering::SeqCst);
        let longest =
            Duration::from_nanos(self.channel.greatest(&[account.time.as_nanos() as u64])[0]);
        self.compute_time.set(self.compute_time.get() + longest);
        fence(Ordering::SeqCst);
        self.agree(account.outcome)
    }
}

/// Turns a panic into an error, since a rank that unwound out of a collective would leave the
/// others waiting. The panic hook has told the details.
pub fn without_unwinding<T>(work: impl FnOnce() -> Local<T>) -> Local<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("the work panicked".into()))
}

fn check_lengths<X, Y, W: Work<X, Y>>(
    work: &W,
    Tensors {
        input,
        addend,
        output,
    }: &Tensors<X, Y>,
) -> Local<()> {
    let ItemSize {
        input: input_len,
        output: output_len,
    } = work.item_lens();
    let item = W::ITEM;
    let items = input.len() / input_len;
    if items * input_len != input.len() {
        return Err(format!(
            "the input has {} elements; expected {input_len} for each {item}",
            input.len()
        )
        .into());
    }
    let residual_len = if let Addend::Residual(residual) = addend {
        residual.len()
    } else {
        output.len()
    };
    for (name, len) in [("output", output.len()), ("residual", residual_len)] {
        if items.checked_mul(output_len) != Some(len) {
            return Err(format!(
                "the {name} has {len} elements; expected {output_len} for each {item}, of which \
                 there are {items}"
            )
            .into());
        }
    }
    Ok(())
}

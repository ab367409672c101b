//! Messages between ranks: of any size, and waited for without taking a core from the compute.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use mpi::collective::SystemOperation;
use mpi::request::{Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Error, Local, ROOT};
use crate::aligned::Aligned;

/// The messages of one transfer that are under way at a time. With more, the handshakes of the
/// opposite direction queue behind them.
const IN_FLIGHT: usize = 4;
/// The messages under way at a time on one host, where nothing queues and a single poll can finish
/// them all.
const IN_FLIGHT_ON_ONE_HOST: usize = 256;

pub struct Channel {
    pub communicator: SimpleCommunicator,
    pub rank: usize,
    pub ranks: usize,
    /// The longest message, the same on every rank. MPI counts in 32 bits.
    pub message_bytes: usize,
    /// Whether all ranks share their memory, so that a transfer is a copy by the receiver.
    pub one_host: bool,
}

/// Bytes for or from one rank. Transfers of one exchange between the same two ranks need different
/// tags.
pub enum Transfer<'a> {
    Send {
        to: usize,
        tag: i32,
        bytes: &'a [u8],
    },
    Receive {
        from: usize,
        tag: i32,
        bytes: &'a mut [u8],
    },
}

impl Channel {
    /// The greatest of each value over the ranks.
    pub fn greatest(&self, values: &[u64]) -> Vec<u64> {
        let mut greatest = vec![0; values.len()];
        mpi::request::scope(|scope| {
            wait(self.communicator.immediate_all_reduce_into(
                scope,
                values,
                &mut greatest[..],
                SystemOperation::max(),
            ));
        });
        greatest
    }

    pub fn any(&self, condition: bool) -> bool {
        self.greatest(&[condition.into()])[0] != 0
    }

    /// The value of each rank.
    pub fn of_each(&self, value: u64) -> Vec<u64> {
        let mut values = vec![0; self.ranks];
        values[self.rank] = value;
        self.greatest(&values)
    }

    /// `bytes` has the same length on every rank. An empty slice sends nothing, as it must: Open
    /// MPI takes its dangling pointer for `MPI_IN_PLACE`.
    pub fn broadcast(&self, from: usize, bytes: &mut [u8]) {
        let sender = self.communicator.process_at_rank(from as i32);
        for message in bytes.chunks_mut(self.message_bytes) {
            mpi::request::scope(|scope| wait(sender.immediate_broadcast_into(scope, message)));
        }
    }

    pub fn broadcast_numbers<const N: usize>(
        &self,
        from: usize,
        numbers: [usize; N],
    ) -> [usize; N] {
        let mut numbers = numbers.map(|number| number as u64);
        self.broadcast(from, bytemuck::cast_slice_mut(&mut numbers));
        numbers.map(|number| number as usize)
    }

    /// Turns a failure on any rank into the same error on all.
    pub fn agree<T>(&self, outcome: Result<T, impl Display>) -> Result<T, Error> {
        let precedence = if outcome.is_err() {
            self.ranks - self.rank
        } else {
            0
        };
        let rank = self.ranks - self.greatest(&[precedence as u64])[0] as usize;
        let mut message = match outcome {
            Ok(value) if rank == self.ranks => return Ok(value),
            Ok(_) => Vec::new(),
            Err(error) => format!("{error:#}").into_bytes(),
        };
        let [len] = self.broadcast_numbers(rank, [message.len()]);
        message.resize(len, 0);
        self.broadcast(rank, &mut message);
        Err(Error {
            rank,
            message: String::from_utf8_lossy(&message).into_owned(),
        })
    }

    /// Gives every rank the root's value, as postcard encodes it. Only the root passes one.
    pub fn publish(&self, value: Option<impl Serialize>) -> Result<Encoded, Error> {
        let len = value
            .as_ref()
            .map_or(Ok(0), postcard::experimental::serialized_size);
        let [len] = self.broadcast_numbers(ROOT, [self.agree(len)?]);
        let encode = || -> Local<_> {
            let mut bytes = Aligned::filled(len, 0)?;
            if let Some(value) = &value {
                postcard::to_slice(value, &mut bytes)?;
            }
            Ok(bytes)
        };
        let mut bytes = self.agree(encode())?;
        self.broadcast(ROOT, &mut bytes);
        Ok(Encoded(bytes))
    }

    /// Carries out all the transfers at once. `computing` tells whether this rank's cores have
    /// better things to do.
    pub fn exchange(&self, transfers: Vec<Transfer>, computing: &AtomicBool) {
        mpi::request::scope(|scope| {
            let mut streams: Vec<_> = transfers
                .into_iter()
                .map(|transfer| (self.messages(transfer, scope), VecDeque::new()))
                .collect();
            let mut pace = Pace::new();
            let most_in_flight = if self.one_host {
                IN_FLIGHT_ON_ONE_HOST
            } else {
                IN_FLIGHT
            };
            while !streams.is_empty() {
                let mut finished = 0;
                streams.retain_mut(|(messages, in_flight)| {
                    loop {
                        in_flight.extend(messages.take(most_in_flight - in_flight.len()));
                        let Some(oldest) = in_flight.pop_front() else {
                            return false;
                        };
                        if let Err(unfinished) = oldest.test() {
                            in_flight.push_front(unfinished);
                            return true;
                        }
                        finished += 1;
                    }
                });
                if !streams.is_empty() {
                    pace.pause(finished, computing.load(Ordering::Relaxed));
                }
            }
        });
    }

    /// Cuts a transfer into messages. Each is posted when the iterator yields it.
    fn messages<'a: 's, 's, S>(
        &'s self,
        transfer: Transfer<'a>,
        scope: S,
    ) -> Box<dyn Iterator<Item = Request<'a, [u8], S>> + 's>
    where
        S: Scope<'a> + Copy + 's,
    {
        let peer = |rank: usize| self.communicator.process_at_rank(rank as i32);
        match transfer {
            Transfer::Send { to, tag, bytes } => Box::new(
                bytes
                    .chunks(self.message_bytes)
                    .map(move |message| peer(to).immediate_send_with_tag(scope, message, tag)),
            ),
            Transfer::Receive { from, tag, bytes } => {
                Box::new(bytes.chunks_mut(self.message_bytes).map(move |message| {
                    peer(from).immediate_receive_into_with_tag(scope, message, tag)
                }))
            }
        }
    }
}

/// A published value.
pub struct Encoded(Aligned<u8>);

impl Encoded {
    pub fn decode<T: DeserializeOwned>(self) -> Local<T> {
        postcard::from_bytes(&self.0)
            .map_err(|error| format!("cannot take in what the root sent: {error}").into())
    }
}

/// Waits for a request, and sleeps if that takes long. MPI's own waits spin, however long they
/// last.
fn wait<'a, D: ?Sized, S: Scope<'a>>(mut request: Request<'a, D, S>) {
    let mut pace = Pace::new();
    while let Err(unfinished) = request.test() {
        request = unfinished;
        pace.pause(0, false);
    }
}

/// Transfers advance only during MPI calls, so they are polled. A `Pace` decides how often.
struct Pace {
    last_progress: Instant,
    interval: Duration,
}

impl Pace {
    const SHORTEST: Duration = Duration::from_micros(100);
    const LONGEST: Duration = Duration::from_millis(2);

    fn new() -> Self {
        Self {
            last_progress: Instant::now(),
            interval: Self::SHORTEST,
        }
    }

    /// Waits after a poll that found so many messages finished.
    fn pause(&mut self, finished: usize, computing: bool) {
        if finished > 0 {
            self.last_progress = Instant::now();
        }
        let waited = self.last_progress.elapsed();
        if computing {
            // Each poll interrupts a computing thread, so poll only as often as keeps the link
            // busy.
            self.interval = match finished {
                0 => Self::LONGEST.min(self.interval * 3 / 2),
                IN_FLIGHT.. => Self::SHORTEST.max(self.interval / 4),
                _ => self.interval,
            };
            // The end of the compute cuts this short.
            thread::park_timeout(self.interval);
        } else if waited < 2 * Self::LONGEST {
            thread::yield_now();
        } else {
            thread::sleep(Self::LONGEST.min(waited / 32));
        }
    }
}

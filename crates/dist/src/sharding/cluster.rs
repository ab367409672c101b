//! The ranks of a communicator, with their threads and their common instruction set.

use std::cell::{Cell, RefCell};
use std::fmt::{self, Display};
use std::ops::Range;
use std::time::Duration;

use conv_gemm::Isa;
use mpi::Threading;
use mpi::raw::{AsRaw, FromRaw};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Group};
use rayon::ThreadPool;

use super::channel::Channel;
use super::pipeline::Scratch;
use super::window::Windows;
use super::{Error, Local, ROOT};
use crate::cores;

/// The default of [`ClusterBuilder::piece_bytes`].
const MESSAGE_BYTES: usize = 256 << 10;

/// The ranks of a communicator, set up to share work. Rank 0 is the root: it gives the weights and
/// the batch, and gets the output.
///
/// A method marked *collective* must be called by every rank, in the same order. If it fails on one
/// rank it fails on all, and the cluster stays usable.
///
/// The cluster works on a duplicate of the communicator, and never initialises or finalises MPI. A
/// failure of MPI itself on that duplicate ends the job, whatever the caller's error handler, since
/// the ranks could no longer agree on it.
///
/// It calls MPI only from the calling thread, and computes on threads of its own, so MPI needs
/// [`Threading::Funneled`] or more. Drop it before MPI is finalised.
///
/// ```no_run
/// use conv_dist::{Cluster, mpi};
/// use conv_gemm::Conv;
///
/// let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).unwrap();
/// let cluster = Cluster::new(&universe.world())?;
///
/// let conv = cluster
///     .is_root()
///     .then(|| Conv::new(&[0.5f32; 8 * 3 * 3 * 3][..], &[8, 3, 3, 3]).relu());
/// let plan = cluster.plan(conv.as_ref(), &[32, 32])?;
///
/// let images = if cluster.is_root() {
///     vec![1.0; 100 * plan.local().input_len()]
/// } else {
///     Vec::new()
/// };
/// let output = plan.run(&images)?; // 100 images on the root, none elsewhere
///     
/// # Ok::<(), conv_dist::Error>(())
/// ```
///
/// With any MPI, it stays on the thread that made it:
///
/// ```compile_fail,E0277
/// fn send(cluster: conv_dist::Cluster) -> impl Send {
///     cluster
/// }
/// ```
pub struct Cluster {
    pub(super) channel: Channel,
    pub(super) pool: ThreadPool,
    pub(super) scratch: RefCell<Scratch>,
    pub(super) windows: RefCell<Windows>,
    /// Whether this rank is on the root's host, and may map its windows.
    pub(super) shares_memory: bool,
    pub(super) compute_time: Cell<Duration>,
    /// The ranks on this rank's host.
    #[cfg(feature = "cli")]
    host_ranks: usize,
    threads: Vec<usize>,
    /// The instruction sets that all ranks offer.
    pub(super) shared_isas: Vec<Isa>,
    /// The instruction sets that this rank offers.
    pub(super) own_isas: Vec<Isa>,
}

/// The options of a [`Cluster`]. They may differ from rank to rank.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClusterBuilder {
    threads: Option<usize>,
    isa: Option<Isa>,
    message_bytes: Option<usize>,
    messages_only: bool,
}

impl ClusterBuilder {
    /// The threads of this rank. By default, each CPU that the rank may run on is divided evenly
    /// among the communicator's ranks that may run on it.
    pub fn threads(self, threads: usize) -> Self {
        Self {
            threads: Some(threads),
            ..self
        }
    }

    /// The highest instruction set that this rank offers. By default it is the CPU's.
    pub fn isa(self, isa: Isa) -> Self {
        Self {
            isa: Some(isa),
            ..self
        }
    }

    /// The size of the messages that tensors are cut into, below 2 GiB. The root's counts; the
    /// default is 256 KiB.
    pub fn piece_bytes(self, bytes: usize) -> Self {
        Self {
            message_bytes: Some(bytes),
            ..self
        }
    }

    /// This rank shares no [buffer](Cluster::buffer), and gets its work in messages as if it were
    /// on a host of its own.
    pub fn messages_only(self) -> Self {
        Self {
            messages_only: true,
            ..self
        }
    }

    /// Starts the threads and settles on an instruction set. *Collective.*
    ///
    /// Below [`Threading::Serialized`], only the thread that initialised MPI may call it. Any other
    /// gets an error at once. That thread may not use MPI, so the error has rank 0 and the other
    /// ranks do not learn of it. The same holds if the communicator returns errors and cannot be
    /// duplicated.
    pub fn build(self, communicator: &impl Communicator) -> Result<Cluster, Error> {
        let threading = mpi::environment::threading_support();
        if threading < Threading::Serialized && !is_main_thread() {
            let message = format!(
                "Threading::{threading:?} allows MPI only on the thread that initialised it; make \
                 the cluster there, or initialise MPI with Serialized or more"
            );
            return Err(Error {
                rank: ROOT,
                message,
            });
        }
        if communicator.test_inter() {
            return Err(Error {
                rank: ROOT,
                message: "cannot shard over an inter-communicator; merge it first".into(),
            });
        }
        let communicator = duplicate(communicator)?;
        let rank = communicator.rank() as usize;
        let ranks = communicator.size() as usize;
        let host = communicator.split_shared(0);
        let one_host = host.size() == communicator.size();
        let is_with_root = communicator
            .group()
            .translate_rank(ROOT as i32, &host.group())
            .is_some();
        let mut channel = Channel {
            communicator,
            rank,
            ranks,
            message_bytes: MESSAGE_BYTES,
            one_host,
        };
        let users = cores::users(&channel.communicator);
        let pool = channel.agree(self.start_threads(&users))?;
        [channel.message_bytes] =
            channel.broadcast_numbers(ROOT, [self.message_bytes.unwrap_or(MESSAGE_BYTES)]);

        let threads = channel
            .of_each(pool.current_num_threads() as u64)
            .into_iter()
            .map(|count| count as usize)
            .collect();

        let lacks = |isa: &Isa| {
            u64::from(!isa.is_available() || self.isa.is_some_and(|highest| *isa > highest))
        };
        let lacking = channel.greatest(&Isa::ALL.iter().map(lacks).collect::<Vec<_>>());
        let common = Isa::ALL
            .iter()
            .zip(lacking)
            .filter(|&(_, lacking)| lacking == 0)
            .map(|(&isa, _)| isa);
        let shared_isas = common.collect();
        let own_isas = Isa::ALL
            .iter()
            .copied()
            .filter(|isa| lacks(isa) == 0)
            .collect();
        Ok(Cluster {
            channel,
            pool,
            scratch: RefCell::default(),
            windows: RefCell::default(),
            shares_memory: is_with_root && !self.messages_only,
            compute_time: Cell::default(),
            #[cfg(feature = "cli")]
            host_ranks: host.size() as usize,
            threads,
            shared_isas,
            own_isas,
        })
    }

    fn start_threads(&self, users: &[u32]) -> Local<ThreadPool> {
        if mpi::environment::threading_support() < Threading::Funneled {
            return Err(
                "MPI was initialised with Threading::Single; expected Funneled or more".into(),
            );
        }
        if let Some(bytes) = self
            .message_bytes
            .filter(|&bytes| bytes == 0 || bytes > i32::MAX as usize)
        {
            return Err(format!("messages of {bytes} bytes; expected 1 to {}", i32::MAX).into());
        }
        let parallelism = std::thread::available_parallelism().map_or(1, usize::from);
        match self
            .threads
            .unwrap_or_else(|| cores::fair_share(&cores::own_cpus(), users, parallelism))
        {
            0 => Err("0 threads; expected 1 or more".into()),
            threads => rayon::ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .map_err(|error| format!("cannot start {threads} threads: {error}").into()),
        }
    }
}

/// The `mpi` crate drops MPI's return codes. So the code of the duplication is checked here, and a
/// later failure on the duplicate ends the job.
fn duplicate(communicator: &impl Communicator) -> Result<SimpleCommunicator, Error> {
    use mpi::ffi::{self, MPI_SUCCESS};
    let check = |code: i32| match code == MPI_SUCCESS as i32 {
        true => Ok(()),
        false => Err(Error {
            rank: ROOT,
            message: format!("MPI cannot duplicate the communicator: error code {code}"),
        }),
    };
    // SAFETY: the handle is a live intra-communicator. The new one is used only once it is made,
    // and has one owner.
    unsafe {
        let mut handle = ffi::RSMPI_COMM_NULL;
        check(ffi::MPI_Comm_dup(communicator.as_raw(), &mut handle))?;
        let duplicate = SimpleCommunicator::from_raw(handle);
        check(ffi::MPI_Comm_set_errhandler(
            duplicate.as_raw(),
            ffi::RSMPI_ERRORS_ARE_FATAL,
        ))?;
        Ok(duplicate)
    }
}

/// Whether this thread initialised MPI. The `mpi` crate has no wrapper for this.
fn is_main_thread() -> bool {
    let mut flag = 0;
    // SAFETY: any thread may make this call, which writes one int.
    unsafe { mpi::ffi::MPI_Is_thread_main(&mut flag) };
    flag != 0
}

impl Cluster {
    /// A cluster with the default options, as [`ClusterBuilder::build`] makes it. *Collective.*
    pub fn new(communicator: &impl Communicator) -> Result<Self, Error> {
        Self::builder().build(communicator)
    }

    /// Starts from the default options.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    /// This rank's number in the communicator.
    pub fn rank(&self) -> usize {
        self.channel.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.channel.ranks
    }

    /// Whether this is rank 0.
    pub fn is_root(&self) -> bool {
        self.rank() == ROOT
    }

    /// The number of threads of each rank.
    pub fn threads(&self) -> &[usize] {
        &self.threads
    }

    /// The highest instruction set that every rank has. Only
    /// [reproducible](conv_gemm::Conv::reproducible) plans go above it.
    pub fn isa(&self) -> Isa {
        self.shared_isas
            .iter()
            .copied()
            .max()
            .unwrap_or(Isa::Portable)
    }

    /// This rank's even share of the whole images of a batch. [`shard`](crate::shard) tells those
    /// of any rank.
    pub fn shard(&self, batch: usize) -> Range<usize> {
        crate::shard(batch, self.rank(), self.ranks())
    }

    /// Calls `work` on this rank's threads, so that a [local plan](crate::ShardedPlan::local) run
    /// in it keeps to the rank's share of the cores.
    pub fn install<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        self.pool.install(work)
    }

    /// Makes a failure on any rank, such as a file that it cannot read, an error on all.
    /// *Collective.*
    pub fn agree<T>(&self, outcome: Result<T, impl Display>) -> Result<T, Error> {
        self.channel.agree(outcome)
    }

    /// How long the busiest rank computed in the last sharded run. The rest of that run was spent
    /// waiting.
    pub fn compute_time(&self) -> Duration {
        self.compute_time.get()
    }

    /// Refuses ranks whose type parameters are not the root's, which would misread its bytes.
    pub(super) fn agree_on_types<T>(&self) -> Result<(), Error> {
        let own = std::any::type_name::<T>();
        let same = self
            .channel
            .publish(self.is_root().then_some(own))?
            .decode::<String>()
            .and_then(|roots| {
                if roots == own {
                    Ok(())
                } else {
                    Err(format!("the element types are {own}, but the root's are {roots}").into())
                }
            });
        self.agree(same)
    }

    /// The root's argument; that of another rank is ignored.
    pub(super) fn of_root<T>(&self, argument: Option<T>, what: &str) -> Result<Option<T>, Error> {
        let given = || argument.ok_or_else(|| format!("the root must give {what}"));
        self.agree(self.is_root().then(given).transpose())
    }
}

/// What the commands need beyond the public methods.
#[cfg(feature = "cli")]
impl Cluster {
    /// The number of ranks on this rank's host.
    pub(crate) fn host_ranks(&self) -> usize {
        self.host_ranks
    }

    /// Waits for all ranks. *Collective.*
    pub(crate) fn barrier(&self) {
        mpi::traits::CommunicatorCollectives::barrier(&self.channel.communicator);
    }

    /// Whether the condition holds on any rank. *Collective.*
    pub(crate) fn any(&self, condition: bool) -> bool {
        self.channel.any(condition)
    }

    /// The greatest of the ranks' values. *Collective.*
    pub(crate) fn greatest(&self, value: u64) -> u64 {
        self.channel.greatest(&[value])[0]
    }

    /// Whether this rank's value differs from the root's. *Collective.*
    pub(crate) fn differs_from_root(&self, value: u64) -> bool {
        let mut root_value = value;
        self.channel
            .broadcast(ROOT, bytemuck::bytes_of_mut(&mut root_value));
        root_value != value
    }

    /// Gives every rank the root's value. The other ranks pass `None`. *Collective.*
    pub(crate) fn publish<T: serde::de::DeserializeOwned>(
        &self,
        value: Option<impl serde::Serialize>,
    ) -> Result<T, Error> {
        self.agree(self.channel.publish(value)?.decode())
    }

    /// The size of this rank's workspace.
    pub(crate) fn workspace_bytes(&self) -> usize {
        self.scratch.borrow().workspace.bytes()
    }

    /// Makes this rank's later runs use `workspace`.
    pub(crate) fn set_workspace(&self, workspace: conv_gemm::Workspace) {
        self.scratch.borrow_mut().workspace = workspace;
    }

    /// Frees the memory that this rank's runs have left for later ones.
    pub(crate) fn free_scratch(&self) {
        self.scratch.take();
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = formatter.debug_struct("Cluster");
        fields
            .field("rank", &self.rank())
            .field("threads", &self.threads)
            .field("isa", &self.isa())
            .finish_non_exhaustive()
    }
}

#[test]
fn a_failure_of_mpi_ends_the_job_even_if_the_caller_has_errors_returned() {
    use mpi::traits::{Destination, Source};

    use super::launch::{is_rank, relaunch};

    if !is_rank() {
        let output = relaunch(
            "sharding::cluster::a_failure_of_mpi_ends_the_job_even_if_the_caller_has_errors_returned",
            2,
        );
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(
            !output.status.success() && text.contains("receiving") && !text.contains("missed"),
            "{output:?}"
        );
    }
    let (universe, _) = mpi::initialize_with_threading(Threading::Funneled).unwrap();
    // SAFETY: both handles are MPI's own.
    unsafe {
        mpi::ffi::MPI_Comm_set_errhandler(universe.world().as_raw(), mpi::ffi::RSMPI_ERRORS_RETURN)
    };
    let cluster = Cluster::new(&universe.world()).unwrap();
    let other = cluster
        .channel
        .communicator
        .process_at_rank(1 - cluster.rank() as i32);
    if cluster.is_root() {
        println!("receiving");
        // Lets the launcher pass the line on.
        std::thread::sleep(Duration::from_millis(200));
        other.receive_into(&mut [0_u8; 4][..]);
        println!("missed a message that was too long");
    } else {
        other.send(&[0_u8; 8][..]);
    }
}

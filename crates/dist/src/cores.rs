//! Which CPUs a rank may run on, and how ranks that share them divide them up.

/// 1 for each CPU of the host that this thread may run on, else 0. The list has one length on all
/// ranks of a host.
#[cfg(target_os = "linux")]
pub fn own_cpus() -> Vec<u32> {
    affinity(None)
}

#[cfg(not(target_os = "linux"))]
pub fn own_cpus() -> Vec<u32> {
    vec![1; std::thread::available_parallelism().map_or(1, usize::from)]
}

#[cfg(target_os = "linux")]
fn affinity(process: Option<rustix::process::Pid>) -> Vec<u32> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    let set = sched_getaffinity(process).unwrap_or_default();
    (0..CpuSet::MAX_CPU)
        .map(|cpu| set.is_set(cpu).into())
        .collect()
}

/// The CPUs that the launcher may use and no rank may. `users` counts the ranks of each CPU.
#[cfg(feature = "cli")]
pub fn idle_cpus(users: &[u32]) -> usize {
    #[cfg(target_os = "linux")]
    let launcher = affinity(rustix::process::getppid());
    #[cfg(not(target_os = "linux"))]
    let launcher = own_cpus();
    launcher
        .iter()
        .zip(users)
        .filter(|&(&allowed, &users)| allowed > 0 && users == 0)
        .count()
}

/// For each CPU of this host, the number of ranks that may run on it. Collective.
#[cfg(feature = "mpi")]
pub fn users(communicator: &impl mpi::traits::Communicator) -> Vec<u32> {
    use mpi::traits::CommunicatorCollectives;
    let own = own_cpus();
    let mut users = vec![0; own.len()];
    communicator.split_shared(0).all_reduce_into(
        &own[..],
        &mut users[..],
        mpi::collective::SystemOperation::sum(),
    );
    users
}

/// A rank's threads: each CPU is split evenly among its users. `parallelism` is below the number of
/// the rank's CPUs under a quota, which the ranks share likewise.
#[cfg(feature = "mpi")]
pub fn fair_share(own: &[u32], users: &[u32], parallelism: usize) -> usize {
    let parts: Vec<f64> = own
        .iter()
        .zip(users)
        .filter(|(own, _)| **own > 0)
        .map(|(_, &users)| 1.0 / f64::from(users))
        .collect();
    let share = parts.iter().sum::<f64>() / parts.len().max(1) as f64 * parallelism as f64;
    // Thirds must add up to a whole.
    ((share + 1e-6) as usize).max(1)
}

#[cfg(feature = "mpi")]
#[test]
fn ranks_share_their_cpus_evenly() {
    assert_eq!(fair_share(&[1; 12], &[3; 12], 12), 4, "three unbound ranks");
    assert_eq!(fair_share(&[1, 1, 0, 0], &[1; 4], 2), 2, "a socket each");
    assert_eq!(
        fair_share(&[1; 4], &[2, 2, 1, 1], 4),
        3,
        "masks that overlap in part"
    );
    assert_eq!(fair_share(&[1; 2], &[5; 2], 2), 1, "more ranks than CPUs");
    assert_eq!(fair_share(&[1; 64], &[2; 64], 8), 4, "a quota of 8 CPUs");
}

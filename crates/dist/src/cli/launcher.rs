//! Recognises an MPI launcher from the environment, without initialising MPI.

use std::time::Duration;

/// The variables for the number of ranks and for this rank: Open MPI's, MPICH's and Slurm's.
/// Slurm's come last, as `mpirun` inside an allocation passes on those of its own daemons.
const VARIABLES: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
];

pub struct Launcher {
    pub ranks: usize,
    rank: usize,
    variable: &'static str,
}

impl Launcher {
    pub fn detect() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse().ok();
        VARIABLES.into_iter().find_map(|(variable, rank)| {
            Some(Self { ranks: number(variable)?, rank: number(rank).unwrap_or(0), variable })
        })
    }

    /// Ends a job whose ranks cannot talk to each other, with one message. Gives the exit status.
    pub fn refuse(&self, reason: &str) -> u8 {
        if self.rank == 0 {
            super::tell(format_args!(
                "error: started as one of {} ranks ({}), but {reason}",
                self.ranks, self.variable
            ));
        } else {
            // Launchers kill the job at the first failure, which must not come before the message.
            std::thread::sleep(Duration::from_secs(2));
        }
        2
    }
}

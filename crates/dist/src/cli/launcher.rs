//! Recognises an MPI launcher from the environment, without initialising MPI.

use std::time::Duration;

const SLURM_RANKS: &str = "SLURM_STEP_NUM_TASKS";

/// The variables for the number of ranks and for this rank: Open MPI's, MPICH's and Slurm's.
/// Slurm's come last, as `mpirun` inside an allocation passes on those of its own daemons.
const RANKS_AND_RANK: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    (SLURM_RANKS, "SLURM_PROCID"),
];

/// PALS and PMIx have no variable for the number of ranks. The launchers above set these too, so
/// they count only without those.
const RANK_ONLY: [&str; 2] = ["PALS_RANKID", "PMIX_RANK"];

pub struct Launcher {
    /// The job has at least so many ranks.
    pub ranks: usize,
    /// Whether the job is known to have no more.
    pub counted: bool,
    rank: usize,
    variable: &'static str,
}

impl Launcher {
    pub fn detect() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse::<usize>().ok();
        let counted = RANKS_AND_RANK.into_iter().find_map(|(variable, rank)| {
            Some(Self {
                ranks: number(variable)?,
                counted: true,
                rank: number(rank).unwrap_or(0),
                variable,
            })
        });
        counted.or(RANK_ONLY.into_iter().find_map(|variable| {
            let rank = number(variable)?;
            let ranks = rank
                .saturating_add(1)
                .max(number("PALS_LOCAL_SIZE").unwrap_or(1));
            Some(Self {
                ranks,
                counted: false,
                rank,
                variable,
            })
        }))
    }

    /// Whether rank 0 runs the same command. A task of Slurm is as likely a script that runs its
    /// own.
    pub fn follows_root(&self) -> bool {
        self.rank > 0 && self.variable != SLURM_RANKS
    }

    /// Ends a job whose ranks cannot talk to each other. Gives the exit status.
    pub fn refuse(&self, reason: &str) -> u8 {
        // Without a count, rank 0 may take itself for the only one and have nothing to say.
        if self.rank == 0 || !self.counted {
            let Self {
                ranks, variable, ..
            } = self;
            let or_more = if self.counted { "" } else { " or more" };
            super::tell(format_args!(
                "error: started as one of {ranks}{or_more} ranks ({variable}), but {reason}, or \
                 pass --alone for each process to work by itself"
            ));
        } else {
            // Launchers kill the job at the first failure, which must not come before the message.
            std::thread::sleep(Duration::from_secs(2));
        }
        2
    }
}

//! `cargo xtask bench cores`: the speed-up of each suite over one thread, simulated or on this
//! machine's own cores.

use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use comfy_table::{CellAlignment, Table, presets};
use itertools::{Itertools, iproduct};

use crate::case::{Case, Settings};
use crate::conv_bench::ConvBench;
use crate::machine::{self, Machine};
use crate::progress::Progress;
use crate::report::{Folder, Speedups};
use crate::{grid, values};

const SUITES: [&str; 7] = [
    "filter16",
    "large_filter",
    "vgg16",
    "generative",
    "video",
    "audio",
    "resnet50",
];
const MOST_CORES: usize = 128;

#[derive(clap::Args)]
pub struct Flags {
    /// A name from benches/suites, `all` of them, or a suite file
    #[arg(value_name = "SUITE", default_values = SUITES)]
    suites: Vec<String>,
    /// Run real threads, instead of simulating them
    #[arg(long)]
    real: bool,
    /// The numbers of cores [default: powers of two up to 128; with --real, up to this machine's]
    #[arg(long, value_delimiter = ',', value_parser = values::workers)]
    cores: Vec<usize>,
    /// Element type
    #[arg(long, default_value = "f32", value_parser = ["f32", "f16", "bf16", "int8"])]
    dtype: String,
    /// Passes over all the layers
    #[arg(long, default_value_t = 3, value_parser = values::count)]
    rounds: usize,
    /// Timing of each layer in each round
    #[arg(long, default_value_t = 0.02, value_parser = values::seconds)]
    seconds: f64,
    /// A new or empty folder for the plot [default: target/bench/TIME]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

impl Flags {
    /// The numbers of cores in order. The first is 1, which the others are compared with.
    fn cores(&self) -> Vec<usize> {
        let most = if self.real {
            machine::cores()
        } else {
            MOST_CORES
        };
        let powers = (0..most.ilog2() + 1).map(|power| 1 << power).chain([most]);
        let wanted = if self.cores.is_empty() {
            powers.collect()
        } else {
            self.cores.clone()
        };
        wanted.into_iter().chain([1]).sorted().dedup().collect()
    }
}

/// One layer on some number of cores.
#[derive(Clone, Copy)]
struct Timing {
    /// The best round.
    seconds: f64,
    weight_bytes: f64,
    weight_reads: f64,
}

pub fn run(flags: &Flags, conv_bench: &ConvBench) -> Result<()> {
    let cores = flags.cores();
    let settings = Settings {
        dtype: flags.dtype.clone(),
        layout: "nhwc".into(),
        algo: "auto".into(),
        isa: "auto".into(),
        ranks: 1,
        is_simulated: !flags.real,
        ..Settings::default()
    };
    let cases = grid::layers(&flags.suites, &settings)?;
    let folder = Folder::create(flags.out.as_deref(), UNIX_EPOCH.elapsed()?.as_secs())?;
    let timings = measure(flags, &cases, &cores, conv_bench)?;

    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(
        ["cores".to_owned()]
            .into_iter()
            .chain(cores.iter().map(usize::to_string)),
    );
    let mut all = Vec::new();
    for (suite, layers) in &cases.iter().zip(&timings).chunk_by(|(case, _)| &case.suite) {
        let layers = layers.collect_vec();
        let total = |index: usize, figure: fn(&Timing) -> f64| -> f64 {
            layers
                .iter()
                .map(|(case, timings)| case.count as f64 * figure(&timings[index]))
                .sum()
        };
        let speedup = |index: usize| total(0, |it| it.seconds) / total(index, |it| it.seconds);
        let reads = |index: usize| {
            total(index, |it| it.weight_reads * it.weight_bytes) / total(0, |it| it.weight_bytes)
        };
        let cell = |index: usize| match flags.real {
            true => format!("{:.2}", speedup(index)),
            false => format!("{:.2} ({:.1})", speedup(index), reads(index)),
        };
        table.add_row(
            [suite.clone()]
                .into_iter()
                .chain((0..cores.len()).map(cell)),
        );
        all.push(Speedups {
            suite: suite.clone(),
            factors: (0..cores.len()).map(speedup).collect(),
        });
    }
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));

    let title = format!(
        "{} over one thread, in {}",
        if flags.real {
            "Speed-up"
        } else {
            "Simulated speed-up"
        },
        flags.dtype
    );
    let brackets = if flags.real {
        ""
    } else {
        ". In brackets is how often the threads read the weights"
    };
    println!("{title}{brackets}.\n{table}");
    folder.draw_speedups([&title, &Machine::describe()?.cpu], &cores, &all)?;
    eprintln!("Saved cores.svg in {}", folder.path().display());
    Ok(())
}

/// For each case, its timing on each number of cores. The numbers take turns, and the first round
/// also validates.
fn measure(
    flags: &Flags,
    cases: &[Case],
    cores: &[usize],
    conv_bench: &ConvBench,
) -> Result<Vec<Vec<Timing>>> {
    let progress = Progress::new(flags.rounds.saturating_mul(cases.len() * cores.len()))?;
    let untimed = Timing {
        seconds: f64::INFINITY,
        weight_bytes: 0.0,
        weight_reads: 0.0,
    };
    let mut timings = vec![vec![untimed; cores.len()]; cases.len()];
    let seconds = flags.seconds.to_string();
    for (round, layer, index) in iproduct!(0..flags.rounds, 0..cases.len(), 0..cores.len()) {
        let mut case = cases[layer].clone();
        case.settings.threads = cores[index];
        progress.start(&case.name);
        let arguments = ["--seconds", &seconds, "-v"];
        let report = conv_bench.run(&case, &arguments[..if round == 0 { 3 } else { 2 }]);
        ensure!(!progress.is_interrupted(), "interrupted");
        let report = report.with_context(|| format!("{} on {} cores", case.name, cores[index]))?;
        let timing = &mut timings[layer][index];
        *timing = Timing {
            seconds: timing.seconds.min(report.seconds),
            weight_bytes: report.weight_bytes,
            weight_reads: report.weight_reads,
        };
        progress.advance();
    }
    progress.finish();
    Ok(timings)
}

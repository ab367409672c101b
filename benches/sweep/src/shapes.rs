//! Seeded random layers of every kind that networks, imaging and signal processing use.

use std::ops::RangeInclusive;

use conv_dist::suite::{Axis, Problem};
use conv_gemm::Precision;
use fastrand::Rng;

use crate::case::{Case, Kind, Settings};

/// The multiply-adds of a run: from a layer of a small network to one of ResNet-50. Long filters
/// may have more.
const WORK: RangeInclusive<f64> = 3e5..=2.5e8;
const LONG_WORK: RangeInclusive<f64> = 3e6..=2e9;
/// The most elements of a tensor, and of the weights.
const ELEMENTS: usize = 4 << 20;

/// Which layers to draw, and where they run.
#[derive(clap::Args)]
#[group(skip)]
pub struct Flags {
    /// Number of layers
    #[arg(long, default_value_t = 200, value_parser = crate::values::count)]
    pub shapes: usize,
    /// Seed of the layers
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many of the worst layers to list
    #[arg(long, default_value_t = 20)]
    pub worst: usize,
    /// Highest instruction set
    #[arg(long, default_value = "auto", value_parser = crate::values::isa)]
    pub isa: String,
    /// Precision of the float layers: full or fast
    #[arg(long, default_value = "full")]
    precision: Precision,
    /// Threads [default: all cores]
    #[arg(long, value_parser = crate::values::workers)]
    threads: Option<usize>,
}

impl Flags {
    pub fn settings(&self, dtype: &str, layout: &str) -> Settings {
        let isa = self.isa.clone();
        let threads = self.threads.unwrap_or_else(crate::machine::cores);
        let precision = if dtype == "int8" {
            Precision::Full
        } else {
            self.precision
        };
        Settings {
            dtype: dtype.into(),
            layout: layout.into(),
            precision,
            isa,
            threads,
            ranks: 1,
            ..Settings::default()
        }
    }

    /// The layouts take turns, and every fifth layer is int8. With `batches`, half of them have
    /// more than one image.
    pub fn cases(&self, batches: bool) -> impl Iterator<Item = Case> {
        let mut rng = Rng::with_seed(self.seed);
        (0..self.shapes).map(move |index| {
            let is_integer = index % 5 == 4;
            let batched = batches && rng.bool();
            let problem = random_layer(&mut rng, batched, is_integer);
            let settings = self.settings(
                if is_integer { "int8" } else { "f32" },
                ["nhwc", "nchw"][index % 2],
            );
            let kind = if problem.transposed {
                Kind::Transposed
            } else {
                Kind::Convolution
            };
            Case {
                suite: "random".into(),
                name: index.to_string(),
                count: 1,
                kind,
                problem,
                settings,
            }
        })
    }
}

fn random_layer(rng: &mut Rng, batched: bool, is_integer: bool) -> Problem {
    // Drawn before the sizes, so that kinds which are often too large stay as frequent.
    let kind = rng.u32(0..100);
    loop {
        let problem = draw(kind, rng, batched);
        let work = if problem.weight_shape()[2..].iter().product::<usize>() > 64 && !is_integer {
            LONG_WORK
        } else {
            WORK
        };
        let largest = problem
            .input_len()
            .max(problem.output_len())
            .max(problem.weight_len());
        if work.contains(&(problem.operations() / 2.0))
            && largest <= ELEMENTS
            && problem.output_len() > 0
        {
            return problem;
        }
    }
}

fn draw(kind: u32, rng: &mut Rng, batched: bool) -> Problem {
    const CHANNELS: &[usize] = &[
        8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 1024, 2048,
    ];
    const FEW_CHANNELS: &[usize] = &[1, 1, 2, 3, 3, 4, 8, 16, 24, 32, 64];
    const IMAGES: &[usize] = &[
        1, 2, 3, 4, 7, 8, 10, 13, 14, 19, 20, 28, 32, 38, 56, 64, 80, 112, 160, 224, 500, 1024,
    ];
    let mut pick = |values: &[usize]| values[rng.usize(..values.len())];

    let (rank, kernel, stride, dilation) = match kind {
        0..10 => (2, 1, pick(&[1, 1, 1, 2]), 1),
        10..26 => (2, 3, 1, 1),
        26..33 => (2, pick(&[3, 3, 4]), 2, 1),
        33..37 => (2, 3, 1, pick(&[2, 2, 3, 4, 6])),
        37..44 => (2, pick(&[2, 4, 5, 5, 7]), pick(&[1, 1, 1, 2]), 1),
        44..52 => (
            2,
            pick(&[9, 11, 13, 15, 16, 21, 25, 31, 51]),
            pick(&[1, 1, 1, 1, 4]),
            1,
        ),
        52..63 => (2, pick(&[3, 3, 3, 5, 7, 13, 31]), pick(&[1, 1, 1, 2]), 1),
        63..66 => (1, pick(&[3, 4, 7, 15, 31, 127]), pick(&[1, 1, 2]), 1),
        66..78 => (
            1,
            pick(&[3, 3, 5, 7, 10, 15, 31, 129, 1000]),
            pick(&[1, 1, 1, 2, 4]),
            pick(&[1, 1, 1, 3]),
        ),
        78..86 => (3, pick(&[3, 3, 3, 5, 9]), pick(&[1, 1, 1, 2]), 1),
        86..94 => (2, pick(&[2, 3, 4, 4, 4, 7]), pick(&[1, 2, 2, 2]), 1),
        _ => (1, pick(&[4, 8, 10, 16]), pick(&[2, 4, 5, 8]), 1),
    };
    let is_grouped = (52..66).contains(&kind);
    let transposed = kind >= 86;
    let is_narrow = kernel > 7 && rank > 1 || kernel > 31 || pick(&[0, 1, 2, 3]) == 0;
    let channels = pick(if is_narrow && !is_grouped {
        FEW_CHANNELS
    } else {
        CHANNELS
    });
    let groups = if is_grouped { channels } else { 1 };
    let (channels, filters) = match (
        is_grouped,
        is_narrow || pick(&[0, 1, 2, 3, 4, 5, 6, 7]) == 0,
    ) {
        (true, _) => [groups * pick(&[1, 1, 1, 1, 2, 4, 8, 16]); 2].into(),
        (_, true) => (channels, pick(FEW_CHANNELS)),
        _ => (
            channels,
            pick(&[
                channels / 4,
                channels / 2,
                channels,
                channels,
                channels * 2,
                channels * 4,
            ])
            .min(2048),
        ),
    };
    let side = pick(IMAGES);
    let aspect = pick(&[3, 3, 3, 4]);
    let sizes = match rank {
        1 => vec![pick(&[1, 10, 100, 250, 1000, 3000, 16_000, 200_000])],
        2 => vec![side, side * aspect / 3],
        _ => vec![pick(&[2, 4, 8, 16, 48]), side, side],
    };
    let pad = pick(&[0, 1, 1, 1, 1])
        * ((kernel - 1) * dilation + 1).saturating_sub(if transposed { stride } else { 1 })
        / 2;
    let axis = |input| Axis {
        input,
        kernel,
        stride,
        dilation,
        pads: [pad; 2],
        output_padding: 0,
    };
    let batch = if batched {
        pick(&[2, 4, 16, 16, 64, 256, 4000, 100_000])
    } else {
        1
    };
    Problem {
        batch,
        channels,
        filters,
        groups,
        transposed,
        axes: sizes.into_iter().map(axis).collect(),
    }
}

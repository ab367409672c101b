//! Turns the command line into cases: every layer under every combination of settings.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use conv_dist::suite::{Axis, Layer, Problem, Suite};
use conv_gemm::Precision;
use itertools::{Itertools, iproduct};

use crate::case::{Case, Kind, Settings};
use crate::flags::Sweep;
use crate::machine::{REPOSITORY, cores};

/// The layer that a sweep of sizes starts from when no suite is named.
const PLAIN_LAYER: &str = "mb1ic64oc64ih56kh3ph1n\"layer\"";
/// A square product, and a 3x3 layer of 64 channels at 56x56.
const PRODUCTS: [[usize; 3]; 2] = [[1024, 1024, 1024], [3136, 64, 576]];
const MOST_CASES: usize = 100_000;

struct Source {
    name: String,
    kind: Kind,
    layers: Vec<Layer>,
}

pub fn cases(flags: &Sweep) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for Source {
        name: suite,
        kind,
        layers,
    } in sources(flags)?
    {
        for (settings, layer) in iproduct!(settings(flags, kind).unique(), &layers) {
            ensure!(
                cases.len() < MOST_CASES,
                "the lists multiply to more than {MOST_CASES} cases; shorten some"
            );
            let name = layer.name.clone();
            let problem = resized(&layer.problem, &settings);
            cases.push(Case {
                suite: suite.clone(),
                name,
                count: layer.count,
                kind,
                problem,
                settings,
            });
        }
    }
    Ok(cases)
}

fn sources(flags: &Sweep) -> Result<Vec<Source>> {
    let mut names = flags.suites.clone();
    if names.is_empty() && flags.gemm.is_empty() {
        if [&flags.axes.size, &flags.axes.channels, &flags.axes.filter]
            .iter()
            .any(|sizes| !sizes.is_empty())
        {
            return Ok(vec![convolutions(
                "layer",
                Suite::parse(PLAIN_LAYER, flags.transposed)?,
                flags.transposed,
            )]);
        }
        names.push("resnet50".into());
    }
    named_sources(&names, flags.transposed, flags.gemm.clone())
}

/// Every layer of these suites, under one setting.
pub fn layers(suites: &[String], settings: &Settings) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for Source {
        name: suite,
        kind,
        layers,
    } in named_sources(suites, false, Vec::new())?
    {
        for Layer {
            name,
            count,
            problem,
        } in layers
        {
            cases.push(Case {
                suite: suite.clone(),
                name,
                count,
                kind,
                problem,
                settings: settings.clone(),
            });
        }
    }
    Ok(cases)
}

/// The suites with these names or paths, and then the products.
fn named_sources(
    names: &[String],
    files_are_transposed: bool,
    mut products: Vec<[usize; 3]>,
) -> Result<Vec<Source>> {
    let named = named_suites()?;
    let every_name = || named.iter().map(|(name, _)| name);
    let names = names.iter().flat_map(|name| {
        if name == "all" {
            every_name().collect()
        } else {
            vec![name]
        }
    });

    let mut sources = Vec::new();
    for name in names.unique() {
        let (path, transposed) = match named.iter().find(|(known, _)| known == name) {
            Some((_, path)) => (path.as_path(), name.ends_with("transposed")),
            None if name == "product" => {
                products.extend(PRODUCTS);
                continue;
            }
            None if Path::new(name).exists() => (Path::new(name), files_are_transposed),
            None => bail!(
                "{name:?} is neither a file nor one of all, product, {}",
                every_name().join(", ")
            ),
        };
        sources.push(convolutions(
            name,
            Suite::read(path, transposed)?,
            transposed,
        ));
    }
    let layers = products.into_iter().unique().map(product).collect();
    sources.push(Source {
        name: "product".into(),
        kind: Kind::Product,
        layers,
    });
    Ok(sources)
}

fn named_suites() -> Result<Vec<(String, PathBuf)>> {
    let folder = Path::new(REPOSITORY).join("benches/suites");
    let entries =
        fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let named = |path: PathBuf| {
        Some((
            path.file_name()?.to_str()?.strip_suffix(".txt")?.to_owned(),
            path,
        ))
    };
    Ok(entries
        .filter_map(|entry| named(entry.ok()?.path()))
        .sorted()
        .collect())
}

fn convolutions(name: &str, suite: Suite, transposed: bool) -> Source {
    suite
        .skipped
        .iter()
        .for_each(|notice| eprintln!("{name}: {notice}"));
    let kind = if transposed {
        Kind::Transposed
    } else {
        Kind::Convolution
    };
    Source {
        name: name.to_owned(),
        kind,
        layers: suite.layers,
    }
}

fn product([m, n, k]: [usize; 3]) -> Layer {
    let axes = vec![Axis {
        input: m,
        kernel: 1,
        stride: 1,
        dilation: 1,
        pads: [0; 2],
        output_padding: 0,
    }];
    let problem = Problem {
        batch: 1,
        channels: k,
        filters: n,
        groups: 1,
        transposed: false,
        axes,
    };
    Layer {
        name: format!("{m}x{n}x{k}"),
        count: 1,
        problem,
    }
}

fn settings(flags: &Sweep, kind: Kind) -> impl Iterator<Item = Settings> {
    let axes = &flags.axes;
    let is_layer = kind != Kind::Product;
    let sizes = |values: &[usize]| {
        if is_layer && !values.is_empty() {
            values.iter().copied().map(Some).collect()
        } else {
            vec![None]
        }
    };
    let or = |values: &[usize], default: &[usize]| {
        if values.is_empty() { default } else { values }.to_vec()
    };
    let threads = match (axes.ranks.is_empty(), is_layer) {
        (false, _) => vec![1],
        (true, true) => vec![cores()],
        (true, false) => vec![1, cores()],
    };
    let shapes = iproduct!(
        sizes(&axes.batch),
        sizes(&axes.size),
        sizes(&axes.channels),
        sizes(&axes.filter)
    );
    let workers = iproduct!(or(&axes.threads, &threads), or(&axes.ranks, &[1]));
    iproduct!(
        shapes,
        &axes.dtype,
        &axes.layout,
        &axes.algo,
        &axes.precision,
        &axes.isa,
        workers
    )
    .map(
        move |(
            (batch, size, channels, filter),
            dtype,
            layout,
            algo,
            &precision,
            isa,
            (threads, ranks),
        )| {
            let (layout, algo) = if is_layer {
                (layout.clone(), algo.to_string())
            } else {
                Default::default()
            };
            // Integers are exact, and have one precision.
            let precision = if dtype == "int8" {
                Precision::Full
            } else {
                precision
            };
            let dtype = dtype.clone();
            let isa = isa.clone();
            let cold = flags.cold;
            Settings {
                batch,
                size,
                channels,
                filter,
                dtype,
                layout,
                algo,
                precision,
                isa,
                threads,
                ranks,
                cold,
                is_simulated: false,
            }
        },
    )
}

fn resized(problem: &Problem, settings: &Settings) -> Problem {
    let mut problem = problem.clone();
    problem.batch = settings.batch.unwrap_or(problem.batch);
    if let Some(channels) = settings.channels {
        let is_depthwise = problem.groups > 1 && problem.groups == problem.channels;
        problem.groups = if is_depthwise {
            channels
        } else {
            problem.groups
        };
        (problem.channels, problem.filters) = (channels, channels);
    }
    for axis in &mut problem.axes {
        axis.input = settings.size.unwrap_or(axis.input);
        if let Some(kernel) = settings.filter {
            let pads = (kernel - 1) * axis.dilation;
            (axis.kernel, axis.pads) = (kernel, [pads / 2, pads.div_ceil(2)]);
        }
    }
    problem
}

//! Checks that the floors of conv-gemm and conv-net use only those below them, and that only the
//! CPUs' files name an instruction set.

mod scan;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, ensure};
use proc_macro2::TokenStream;
use walkdir::WalkDir;
use xshell::Shell;

/// The folders of conv-gemm and of conv-net, from the top down.
const FLOORS: [&str; 6] = ["api", "planner", "algo", "exec", "layer", "kernel"];
const NET_FLOORS: [&str; 6] = ["api", "plan", "passes", "int8", "ops", "graph"];
const INSTRUCTION_SETS: [&str; 5] = ["avx2", "avx512", "vnni", "neon", "portable"];
/// The planner has a table of prices for each instruction set.
const PRICES: &str = "algo/prices.rs";

/// The code of each file of a crate, by its path under `src`.
type Sources = BTreeMap<String, TokenStream>;

pub fn run(shell: &Shell) -> Result<()> {
    let mut pack = read_sources(shell, "crates/pack/src")?;
    pack.retain(|file, _| !file.starts_with("cpu/"));
    let mut faults: Vec<_> = named_instruction_sets(&pack)
        .iter()
        .map(|fault| format!("conv-pack: {fault}"))
        .collect();
    let mut files = pack.len();
    for (name, floors) in [("gemm", &FLOORS), ("net", &NET_FLOORS)] {
        let sources = read_sources(shell, &format!("crates/{name}/src"))?;
        let own = [
            floor_faults(&sources, floors),
            mutual_imports(&sources),
            named_instruction_sets(&sources),
        ]
        .concat();
        faults.extend(own.iter().map(|fault| format!("conv-{name}: {fault}")));
        files += sources.len();
    }
    ensure!(
        faults.is_empty(),
        "the structure has faults:\n{}",
        faults.join("\n")
    );
    println!("The structure of {files} files is in order.");
    Ok(())
}

fn read_sources(shell: &Shell, folder: &str) -> Result<Sources> {
    let folder = shell.current_dir().join(folder);
    let mut sources = Sources::new();
    for entry in WalkDir::new(&folder) {
        let path = entry?.into_path();
        if path.extension() == Some("rs".as_ref()) && !path.ends_with("tests.rs") {
            let code = shell
                .read_file(&path)?
                .parse()
                .map_err(|error| anyhow!("{}: {error}", path.display()))?;
            sources.insert(
                path.strip_prefix(&folder)?
                    .to_string_lossy()
                    .replace('\\', "/"),
                code,
            );
        }
    }
    Ok(sources)
}

fn module_of(file: &str) -> Vec<String> {
    let names = file.trim_end_matches(".rs").split('/');
    names
        .filter(|name| !["lib", "mod"].contains(name))
        .map(str::to_owned)
        .collect()
}

/// Each file paired with every other that it names. A path leads to the file of the innermost
/// module on it.
fn imports(sources: &Sources) -> BTreeSet<(&str, &str)> {
    let files: BTreeMap<_, _> = sources
        .keys()
        .map(|file| (module_of(file), file.as_str()))
        .collect();
    let file_of = |path: &Vec<String>| {
        (0..=path.len())
            .rev()
            .find_map(|len| files.get(&path[..len]).copied())
    };
    let mut imports = BTreeSet::new();
    for (file, code) in sources {
        let paths = scan::paths(code.clone(), &module_of(file));
        imports.extend(
            paths
                .iter()
                .filter_map(file_of)
                .filter(|to| to != file)
                .map(|to| (file.as_str(), to)),
        );
    }
    imports
}

/// How far down a file lies, with `lib.rs` above all floors.
fn depth(file: &str, floors: &[&str]) -> Option<usize> {
    match module_of(file).first() {
        Some(folder) => floors
            .iter()
            .position(|floor| floor == folder)
            .map(|index| index + 1),
        None => Some(0),
    }
}

fn floor_faults(sources: &Sources, floors: &[&str]) -> Vec<String> {
    let depth = |file: &str| depth(file, floors);
    let strays = sources
        .keys()
        .filter(|file| depth(file).is_none())
        .map(|file| format!("{file} is on no floor"));
    let goes_up = |(from, to): &(&str, &str)| {
        depth(from)
            .zip(depth(to))
            .is_some_and(|(from, to)| to < from)
    };
    let upward = imports(sources).into_iter().filter(goes_up);
    strays
        .chain(upward.map(|(from, to)| format!("{from} names {to}, which is above it")))
        .collect()
}

fn mutual_imports(sources: &Sources) -> Vec<String> {
    let imports = imports(sources);
    let mutual = imports
        .iter()
        .filter(|&&(from, to)| from < to && imports.contains(&(to, from)));
    mutual
        .map(|(from, to)| format!("{from} and {to} import each other"))
        .collect()
}

fn named_instruction_sets(sources: &Sources) -> Vec<String> {
    let names_one = |word: &String| {
        INSTRUCTION_SETS
            .iter()
            .any(|name| word.to_lowercase().contains(name))
    };
    let fault = |(file, code): (&String, &TokenStream)| {
        let word = scan::words(code.clone()).into_iter().find(names_one)?;
        Some(format!("{file} names an instruction set: {word}"))
    };
    sources
        .iter()
        .filter(|(file, _)| *file != PRICES)
        .filter_map(fault)
        .collect()
}

//! `cargo xtask asm`: shows and checks the machine code of the microkernels.

pub mod emit;
mod listing;
mod loops;
mod rules;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use xshell::Shell;

use listing::Instruction;
use rules::Kernel;

/// Whether the checks can read the assembly of this system.
pub fn is_known() -> bool {
    cfg!(target_os = "linux") && cfg!(any(target_arch = "x86_64", target_arch = "aarch64"))
}

pub fn run(shell: &Shell, filter: Option<&str>) -> Result<()> {
    ensure!(
        is_known(),
        "the assembly can be read only on Linux, on x86-64 or Arm"
    );
    check(
        &(emit::assembly(shell, "conv-pack")? + &emit::assembly(shell, "conv-gemm")?),
        filter,
    )
}

/// The filter narrows what is shown, never what is checked.
pub fn check(assembly: &str, filter: Option<&str>) -> Result<()> {
    let functions = listing::parse(assembly);
    let mut kernels: Vec<_> = functions.iter().filter_map(Kernel::recognize).collect();
    kernels.sort_by_key(|kernel| {
        (
            kernel.family.clone(),
            kernel.shape.len(),
            kernel.shape.clone(),
        )
    });
    ensure!(
        !kernels.is_empty(),
        "found no microkernel among {} functions",
        functions.len()
    );

    match filter {
        Some(filter) => print_loops(&kernels, filter)?,
        None => kernels
            .chunk_by(|a, b| a.family == b.family)
            .for_each(print_summary),
    }

    let mut faults: Vec<_> = kernels.iter().flat_map(Kernel::faults).collect();
    faults.extend(functions.iter().filter_map(rules::outlined_intrinsic));
    ensure!(
        faults.is_empty(),
        "the compiled code has faults:\n{}",
        faults.join("\n")
    );
    println!(
        "No call or spill in the inner loops of {} microkernels, and no intrinsic out of line.",
        kernels.len()
    );
    Ok(())
}

fn print_loops(kernels: &[Kernel], filter: &str) -> Result<()> {
    let shown: Vec<_> = kernels
        .iter()
        .filter(|kernel| kernel.name().contains(filter))
        .collect();
    ensure!(
        !shown.is_empty(),
        "no kernel's name contains `{filter}`; names look like `{}`",
        kernels[0].name()
    );
    for kernel in shown {
        for body in &kernel.inner_loops {
            println!(
                "{}: {} multiplies in {} instructions",
                kernel.name(),
                multiplies(body),
                body.len()
            );
            for instruction in body {
                println!(
                    "{:>7} {instruction}",
                    kernel.objection(instruction).unwrap_or_default()
                );
            }
            println!();
        }
    }
    Ok(())
}

fn print_summary(family: &[Kernel]) {
    let loops = family
        .iter()
        .flat_map(|kernel| kernel.inner_loops.iter().map(move |body| (kernel, body)));
    print!("{:<30} {:>3} kernels", family[0].family, family.len());
    if let Some((kernel, body)) = loops.max_by_key(|(_, body)| multiplies(body)) {
        print!(
            "; largest loop: {}, {} multiplies in {} instructions",
            kernel.shape,
            multiplies(body),
            body.len()
        );
    }
    println!();
}

fn multiplies(body: &[Instruction]) -> usize {
    body.iter()
        .filter(|instruction| rules::is_multiply(instruction))
        .count()
}

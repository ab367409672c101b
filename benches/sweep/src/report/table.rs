//! The table on standard output, one for each suite. It is Markdown, so that it can be pasted.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;

use super::baseline::Baseline;
use crate::case::Kind;
use crate::machine::Machine;
use crate::run::{Row, Run, Status, Timing, points, swept_axes};
use crate::text::printable;

pub fn print(out: &mut impl Write, run: &Run, baseline: Option<&Baseline>) -> io::Result<()> {
    writeln!(out, "{}", machine(&run.machine))?;
    if let Some(baseline) = baseline {
        writeln!(out, "Baseline: {}", machine(&baseline.machine))?;
    }
    for suite in run.suites() {
        let swept = swept_axes(&suite);
        let first = suite[0];
        let fixed = first.settings.label(|axis| !swept.contains(&axis));
        let cold = if first.settings.cold { ", cold" } else { "" };
        writeln!(
            out,
            "\n{}: {fixed}{cold}\n\n{}",
            printable(&first.suite),
            table(&suite, &swept, baseline)
        )?;
    }
    Ok(())
}

fn machine(
    Machine {
        cpu,
        cores,
        compiler,
        commit,
    }: &Machine,
) -> String {
    printable(&format!(
        "{cpu}, {cores} cores; {compiler}; commit {commit}"
    ))
}

fn table(suite: &[&Row], swept: &[&str], baseline: Option<&Baseline>) -> Table {
    let mut lines = Vec::new();
    for rows in points(suite) {
        let reached = rows.iter().filter(|row| row.status != Status::Pending);
        lines.extend(reached.map(|row| cells(row, swept, baseline)));
        let total = Row::total(rows);
        if rows.len() > 1 && total.kind != Kind::Product && total.ours.seconds().is_some() {
            lines.push(cells(
                &Row {
                    status: Status::Valid,
                    ..total
                },
                swept,
                baseline,
            ));
        }
    }
    // A column with nothing in it, such as that of an absent peer, is left out.
    let used = (0..lines[0].len())
        .filter(|&column| lines.iter().any(|line| line[column].1.is_some()))
        .collect_vec();
    let mut table = Table::new();
    table
        .load_preset(presets::ASCII_MARKDOWN)
        .set_header(used.iter().map(|&column| lines[0][column].0));
    for line in &lines {
        table.add_row(
            used.iter()
                .map(|&column| printable(line[column].1.as_deref().unwrap_or_default())),
        );
    }
    let figures = table.column_iter_mut().take(used.len() - 1).skip(1);
    figures.for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

/// The heading and the value of each column.
fn cells(
    row: &Row,
    swept: &[&str],
    baseline: Option<&Baseline>,
) -> Vec<(&'static str, Option<String>)> {
    let milliseconds =
        |seconds: Option<f64>| seconds.map(|seconds| format!("{:.3}", seconds * 1e3));
    let percent = |share: Option<f64>| share.map(|share| format!("{:.0}%", 100.0 * share));
    let times = |ratio: Option<f64>| ratio.map(|ratio| format!("{ratio:.2}x"));
    let with_packing = row
        .ours
        .seconds()
        .zip(row.plan_seconds)
        .filter(|_| row.kind == Kind::Product);
    let with_packing = with_packing.map(|(product, packing)| product + packing);
    let outcome = match row.status {
        Status::Pending | Status::Valid => row.ours.implementation.clone(),
        Status::Unsupported => "does not apply".into(),
        Status::Failed => format!("FAILED: {}", row.message.as_deref().unwrap_or_default()),
    };

    let name = if row.count == 1 {
        row.name.clone()
    } else {
        format!("{} x{}", row.name, row.count)
    };
    let mut cells = vec![("layer", Some(name))];
    cells.extend(
        row.settings
            .axes()
            .map(|(axis, value)| (axis, swept.contains(&axis).then_some(value))),
    );
    cells.extend([
        ("ms", milliseconds(row.ours.seconds())),
        ("GFLOP/s", row.gflops().map(|gflops| format!("{gflops:.1}"))),
        ("of peak", percent(row.share_of_peak())),
        ("spread", percent(row.ours.spread())),
        (row.peer_name(), milliseconds(row.peer_seconds())),
        (
            "its spread",
            percent(row.peer.as_ref().and_then(Timing::spread)),
        ),
        ("speedup", times(row.speedup())),
        ("ms with packing", milliseconds(with_packing)),
        (
            "speedup with it",
            times(
                row.peer_seconds()
                    .zip(with_packing)
                    .map(|(peer, ours)| peer / ours),
            ),
        ),
        (
            "change",
            baseline.map(|baseline| baseline.compare(row).unwrap_or("-".into())),
        ),
        ("ran as", Some(outcome)),
    ]);
    cells
}

//! `run.csv`: a line for each case, with the derived figures, that stands alone when files are
//! joined.

use anyhow::Result;
use serde_json::{Value, json};

use crate::run::{Row, Run};
use crate::text;

pub fn csv(run: &Run) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, row) in run.rows.iter().enumerate() {
        let (names, values): (Vec<_>, Vec<_>) = columns(run, row).into_iter().unzip();
        if index == 0 {
            writer.write_record(names)?;
        }
        writer.write_record(values.iter().map(|value| match value {
            Value::Null => String::new(),
            Value::String(words) => text::cell(words),
            number => number.to_string(),
        }))?;
    }
    Ok(writer.into_inner()?)
}

fn columns(run: &Run, row: &Row) -> Vec<(&'static str, Value)> {
    let mut columns = vec![
        ("suite", json!(row.suite)),
        ("name", json!(row.name)),
        ("count", json!(row.count)),
        ("kind", json!(row.kind)),
        ("descriptor", json!(row.descriptor)),
    ];
    columns.extend(
        row.settings
            .axes()
            .map(|(name, value)| (name, json!(value))),
    );
    columns.extend([
        ("cold", json!(row.settings.cold)),
        ("status", json!(row.status)),
        ("message", json!(row.message)),
        ("implementation", json!(row.ours.implementation)),
        ("rounds", json!(row.ours.rounds.len())),
        ("seconds", json!(row.ours.seconds())),
        ("gflops", json!(row.gflops())),
        ("share_of_peak", json!(row.share_of_peak())),
        ("spread", json!(row.ours.spread())),
        ("plan_seconds", json!(row.plan_seconds)),
        (
            "peer",
            json!(row.peer.as_ref().map(|peer| format!(
                "{} {}",
                row.peer_name(),
                peer.implementation
            ))),
        ),
        ("peer_seconds", json!(row.peer_seconds())),
        ("speedup", json!(row.speedup())),
        ("cpu", json!(run.machine.cpu)),
        ("compiler", json!(run.machine.compiler)),
        ("commit", json!(run.machine.commit)),
        ("version", json!(run.version)),
    ]);
    columns
}

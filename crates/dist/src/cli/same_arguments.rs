//! Refuses ranks whose arguments would be ignored, as only the root's describe the job.

use std::collections::BTreeMap;
use std::ffi::OsString;

use clap::parser::ValueSource;

use crate::{Cluster, Error};

/// The arguments that each rank applies to itself.
const OF_A_RANK: [&str; 2] = ["threads", "isa"];

/// Values by their flag, defaults included, so that neither order nor spelling counts.
type Values = BTreeMap<String, String>;

/// A rank that was given no part of the job follows the root. Collective.
pub fn check(
    cluster: &Cluster,
    mut syntax: clap::Command,
    arguments: &[OsString],
) -> Result<(), Error> {
    let matches = cluster.agree(
        syntax
            .try_get_matches_from_mut(arguments)
            .map_err(|error| first_line(&error)),
    )?;
    let mut own = Values::new();
    let mut describes_job = false;
    for argument in syntax.get_arguments() {
        let id = argument.get_id().as_str();
        let Some(values) = matches
            .try_get_raw(id)
            .ok()
            .flatten()
            .filter(|_| !OF_A_RANK.contains(&id))
        else {
            continue;
        };
        let name = argument
            .get_long()
            .map_or(id.to_owned(), |long| format!("--{long}"));
        own.insert(
            name,
            values
                .map(|value| value.to_string_lossy())
                .collect::<Vec<_>>()
                .join(" "),
        );
        describes_job |= matches.value_source(id) == Some(ValueSource::CommandLine);
    }
    let roots = cluster.publish(cluster.is_root().then_some(&own))?;
    cluster.agree(if describes_job {
        compare(&own, &roots)
    } else {
        Ok(())
    })
}

fn compare(own: &Values, roots: &Values) -> Result<(), String> {
    let Some(name) = own
        .keys()
        .chain(roots.keys())
        .find(|&name| own.get(name) != roots.get(name))
    else {
        return Ok(());
    };
    let [own, roots] = [own, roots].map(|values| {
        values
            .get(name)
            .map_or("none".to_owned(), |value| format!("'{value}'"))
    });
    Err(format!(
        "got {own} for {name}, but rank 0 got {roots}; give all ranks the same arguments, or pass \
         --alone for each process to work by itself"
    ))
}

fn first_line(error: &clap::Error) -> String {
    error
        .to_string()
        .lines()
        .next()
        .unwrap_or_default()
        .trim_start_matches("error: ")
        .to_owned()
}

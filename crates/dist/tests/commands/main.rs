//! Runs the two commands as users do.

mod bench;
mod folder;
mod run;
mod suite;

//! Runs the two commands as users do.

mod bench;
#[cfg(unix)]
mod destination;
mod folder;
mod launcher;
mod npy;
mod run;
mod slabs;
mod suite;

//! Runs the two commands as users do.

#[cfg(target_os = "linux")]
mod access;
mod bench;
#[cfg(unix)]
mod destination;
mod folder;
mod launcher;
#[cfg(target_os = "linux")]
mod memory;
mod notice;
mod npy;
mod run;
mod slabs;
mod suite;

//! The library and the commands under a real `mpirun`.

mod commands;
#[path = "../commands/folder.rs"]
mod folder;
mod launch;
mod library;
mod shared_files;
mod windows;

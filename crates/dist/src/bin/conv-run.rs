//! Convolves NumPy files.

fn main() -> std::process::ExitCode {
    conv_dist::conv_run(std::env::args_os().collect())
}

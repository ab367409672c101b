//! Times and validates convolutions and matrix products.

fn main() -> std::process::ExitCode {
    conv_dist::conv_bench(std::env::args_os().collect())
}

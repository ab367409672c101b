//! Says what a test leaves out. The harness would hide what `eprintln!` prints.

use std::io::Write;

pub fn notice(text: &str) {
    std::io::stderr()
        .write_all(format!("{text}\n").as_bytes())
        .unwrap();
}

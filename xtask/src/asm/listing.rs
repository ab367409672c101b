//! Splits assembly for Arm, or for x86-64 in Intel syntax, into functions and instructions.

use std::collections::HashMap;
use std::fmt;

#[derive(Clone, Copy)]
pub struct Instruction<'a> {
    pub mnemonic: &'a str,
    pub operands: &'a str,
    /// Whether the instruction has the encoding of AVX-VNNI, where that of AVX-512 is the default.
    pub is_vex: bool,
}

impl<'a> Instruction<'a> {
    /// The registers, numbers and symbols in the operands.
    pub fn words(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.operands
            .split(|c: char| !c.is_ascii_alphanumeric() && !"_.$".contains(c))
    }

    /// The demangled names of the Rust symbols in the operands.
    pub fn symbols(&self) -> impl Iterator<Item = String> + use<'a> {
        self.words().filter_map(demangle)
    }
}

impl fmt::Display for Instruction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:<15} {}", self.mnemonic, self.operands)?;
        self.symbols().try_for_each(|name| write!(f, "  # {name}"))
    }
}

#[derive(Default)]
pub struct Function<'a> {
    /// The function's name, demangled and without hashes.
    pub name: String,
    pub instructions: Vec<Instruction<'a>>,
    /// The index of the instruction after each local label.
    pub labels: HashMap<&'a str, usize>,
    /// The labels that an indirect jump may reach.
    pub jump_table: Vec<&'a str>,
}

pub fn parse(assembly: &str) -> Vec<Function<'_>> {
    let mut functions: Vec<Function> = Vec::new();
    for line in assembly.lines().map(without_comment) {
        let label = line.strip_suffix(':');
        if let Some(name) = label.and_then(demangle) {
            functions.push(Function {
                name,
                ..Function::default()
            });
            continue;
        }
        let Some(function) = functions.last_mut() else {
            continue;
        };
        let (mnemonic, operands) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let operands = operands.trim();
        if let Some(label) = label {
            function
                .labels
                .entry(label)
                .or_insert(function.instructions.len());
        } else if [".long", ".word", ".hword", ".byte"].contains(&mnemonic)
            && operands.contains("-.L")
        {
            function.jump_table.extend(
                operands
                    .trim_start_matches('(')
                    .split('-')
                    .next()
                    .filter(|label| label.starts_with(".LBB")),
            );
        } else if mnemonic == "{vex}" {
            let (mnemonic, operands) = operands
                .split_once(char::is_whitespace)
                .unwrap_or((operands, ""));
            function.instructions.push(Instruction {
                mnemonic,
                operands,
                is_vex: true,
            });
        } else if mnemonic.starts_with(|c: char| c.is_ascii_lowercase()) {
            function.instructions.push(Instruction {
                mnemonic,
                operands,
                is_vex: false,
            });
        }
    }
    // Statics have symbols too.
    functions.retain(|function| !function.instructions.is_empty());
    functions
}

/// On Arm, `#` starts a number.
fn without_comment(line: &str) -> &str {
    ["# ", "//"]
        .iter()
        .filter_map(|mark| line.find(mark))
        .min()
        .map_or(line, |start| &line[..start])
        .trim()
}

fn demangle(symbol: &str) -> Option<String> {
    rustc_demangle::try_demangle(symbol)
        .ok()
        .map(|name| format!("{name:#}"))
}

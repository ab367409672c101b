//! What a microkernel is, and what the compiler must not do to it.

use super::listing::{Function, Instruction};
use super::loops;

/// What marks the names of the product's kernels and of the kernels for narrow groups, each with
/// its kind.
const TILES: [(&str, &str); 2] = [
    ("::tile::Tile<", ""),
    ("::tile::SlidingTile<", " depthwise"),
];
/// The kernel with pixels in the lanes, which has all its shapes in one function.
const SWEEP: &str = "::pixels::Sweep<";
const INSTRUCTION_SETS: [&str; 3] = ["avx512", "avx2", "neon"];
const MULTIPLIES: [&str; 8] = [
    "vfmadd",
    "vpdpbusd",
    "vpdpwssd",
    "vpmaddwd",
    "vpmaddubsw",
    "fmla",
    "sdot",
    "smlal",
];
/// Feature detection runs once, so it may be a call.
const DETECTION_INTRINSICS: [&str; 2] = ["cpuid", "xgetbv"];

/// The parts of the name of a microkernel's function.
struct KernelName<'a> {
    /// What the family's name says after the instruction set, such as " depthwise".
    kind: &'static str,
    /// The operation and the shape, with commas between them.
    tile: &'a str,
    /// The rest of the name, which holds the instruction set.
    entry: &'a str,
}

impl<'a> KernelName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        if let Some((_, entry)) = name.split_once(SWEEP) {
            let tile = if entry.starts_with("f64") {
                "Doubles, sweep"
            } else {
                "Floats, sweep"
            };
            return Some(Self {
                kind: " pixels",
                tile,
                entry,
            });
        }
        let (kind, rest) = TILES
            .iter()
            .find_map(|(marker, kind)| Some((*kind, name.split_once(marker)?.1)))?;
        let (tile, entry) = rest.split_once("> as ")?;
        Some(Self { kind, tile, entry })
    }
}

pub struct Kernel<'a> {
    /// The instruction set and the operation.
    pub family: String,
    /// Rows x vectors, or for depthwise kernels the bytes of a word x the kind of load.
    pub shape: String,
    pub inner_loops: Vec<Vec<Instruction<'a>>>,
    has_frame_pointer: bool,
}

impl<'a> Kernel<'a> {
    /// `None` for any function but a microkernel of a vector instruction set.
    pub fn recognize(function: &Function<'a>) -> Option<Self> {
        let KernelName { kind, tile, entry } = KernelName::parse(&function.name)?;
        // Only the tests have the imitation of VNNI, whose longer products do not fit the
        // registers.
        let instruction_set = INSTRUCTION_SETS
            .into_iter()
            .find(|set| entry.contains(set) && !entry.contains("Imitation"))?;
        let extension = if entry.contains("Vnni") {
            "-vnni"
        } else if entry.contains("Dot") {
            "dot"
        } else {
            ""
        };
        let (operation, shape) = tile.split_once(", ")?;
        Some(Self {
            family: format!(
                "{instruction_set}{extension}{kind} {}",
                operation.rsplit("::").next()?
            ),
            shape: shape.replace(", ", "x"),
            inner_loops: loops::innermost(function, is_multiply),
            has_frame_pointer: function.instructions.iter().any(|i| {
                ["rbp, rsp", "x29, sp"]
                    .iter()
                    .any(|to| i.operands.starts_with(to))
            }),
        })
    }

    pub fn name(&self) -> String {
        format!("{} {}", self.family, self.shape)
    }

    /// Why `instruction` may not be in an inner loop, if so.
    pub fn objection(&self, instruction: &Instruction) -> Option<&'static str> {
        let is_numbered = |word: &str, prefix| {
            word.strip_prefix(prefix)
                .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        let is_vector = |word: &str| {
            ["xmm", "ymm", "zmm", "q", "v", "d"]
                .into_iter()
                .any(|prefix| is_numbered(word, prefix))
        };
        // Without a frame pointer, rbp is an ordinary register that may well point at a panel.
        let is_stack = |word: &str| {
            ["rsp", "sp"].contains(&word)
                || (["rbp", "x29"].contains(&word) && self.has_frame_pointer)
        };
        let needs_avx512 = instruction.mnemonic.starts_with("vpdp") && !instruction.is_vex
            || instruction.operands.contains("zmm");
        if ["call", "bl", "blr"].contains(&instruction.mnemonic) {
            Some("call")
        } else if self.family.starts_with("avx2") && needs_avx512 {
            Some("AVX-512")
        } else if self.family.contains("-vnni") && instruction.mnemonic.starts_with("vpmadd") {
            Some("split product")
        } else if instruction.words().any(is_vector) && instruction.words().any(is_stack) {
            Some("spill")
        } else {
            None
        }
    }

    /// One line for each kind of fault in the inner loops.
    pub fn faults(&self) -> Vec<String> {
        if self.inner_loops.is_empty() {
            return vec![format!("{}: no loop holds a vector multiply", self.name())];
        }
        let describe = |kind| {
            let mut culprits = self
                .inner_loops
                .iter()
                .flatten()
                .filter(|i| self.objection(i) == Some(kind));
            let first = culprits.next()?;
            Some(format!(
                "{}: {kind} in an inner loop ({} in all): {first}",
                self.name(),
                1 + culprits.count()
            ))
        };
        ["call", "spill", "AVX-512", "split product"]
            .into_iter()
            .filter_map(describe)
            .collect()
    }
}

pub fn is_multiply(instruction: &Instruction) -> bool {
    MULTIPLIES
        .iter()
        .any(|prefix| instruction.mnemonic.starts_with(prefix))
}

/// An intrinsic stays a call when its caller lacks the target feature. The answers are right, but
/// many times slower.
pub fn outlined_intrinsic(function: &Function) -> Option<String> {
    // Any mention counts: a loop loads the address first, and then calls a register.
    let mut symbols = function.instructions.iter().flat_map(Instruction::symbols);
    let intrinsic = symbols.find(|name| {
        name.starts_with("core::core_arch::")
            && !DETECTION_INTRINSICS
                .iter()
                .any(|allowed| name.contains(allowed))
    })?;
    Some(format!("{} calls {intrinsic} out of line", function.name))
}

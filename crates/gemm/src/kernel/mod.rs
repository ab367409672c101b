//! The microkernels: their contract, and the table of them for each instruction set and kind of operand.

mod tile;

use bytemuck::{Pod, Zeroable};
#[cfg(target_arch = "x86_64")]
use conv_pack::simd::{Avx2, Avx512};
use conv_pack::simd::{Portable, Simd};
use conv_pack::{Isa, PanelShape};

use crate::sink::Sink;
use tile::Tile;
pub use tile::{ByteQuads, Floats, Operation, Shorts};

/// The tallest tile. Each row takes an address register.
pub const MAX_ROWS: usize = 8;
const MAX_VECTORS: usize = 4;

/// The longest [`Segment`] that may leave rows out.
pub const MAX_DEPTH: usize = 2048;

/// Words of depth in one turn of the inner loop.
pub const UNROLL: usize = 4;

/// What rows read in place of padding.
pub static ZEROS: [f32; MAX_DEPTH] = [0.0; MAX_DEPTH];

/// A row of the left operand.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    /// Bytes from [`Strip::input`], wrapping.
    pub input: usize,
    /// The pixel of the sink that it is finished into.
    pub pixel: usize,
    /// Its row in the block of sums.
    pub slot: usize,
}

/// A stretch of the depth that lies in one piece in every row.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    /// Bytes from the row's address, wrapping.
    pub input: usize,
    /// The first row of the panels that it meets.
    pub depth: usize,
    pub words: u32,
    /// A bit for each row of the tile that reads zeros instead.
    pub padded_rows: u32,
}

/// Which weights to fetch for later, in bytes. The tiles share the work, so that it never comes as a burst.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prefetch {
    /// From the start of each panel to what the first tile fetches, wrapping.
    pub ahead: usize,
    pub per_tile: usize,
    /// For each [`UNROLL`] words of depth.
    pub per_turn: usize,
}

/// The arguments of a [`Kernel`].
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub input: *const u8,
    pub rows: &'a [Row],
    pub segments: &'a [Segment],
    /// The first panel. The others follow `panel_stride` words apart.
    pub weights: *const f32,
    pub panel_stride: usize,
    pub prefetch: Prefetch,
    /// What the sums start from, in rows `initial_pitch` words apart. Null means zero.
    pub initial: *const f32,
    pub initial_pitch: usize,
    pub sums: *mut f32,
    pub pitch: usize,
    /// Takes the results instead of `sums`.
    pub sink: Option<&'a Sink>,
    /// The sink's channel for the first column, and the number of columns.
    pub channel: usize,
    pub columns: usize,
}

/// Multiplies a strip of rows by some panels, one tile of MR rows and NR columns at a time, with the tile's sums in
/// registers.
///
/// Operands are 32-bit words: one f32, two i16 or four bytes. Each sum takes its terms one by one, in the order of the
/// segments, starting from its initial value. Its bits therefore depend neither on the tile's shape, nor on the row's
/// place, nor on where the depth is cut into blocks.
///
/// # Safety
/// - The CPU has the kernel's instruction set, the rows are a whole number of its tiles, and the panels have its width.
/// - Every segment is readable in every row that it does not leave out, and lies within the panels' depth.
/// - `initial` and `sums`, where used, hold every slot for the whole width of the panels.
/// - A sink is channels-last, has a [fused](crate::finish::Finishing::is_fused) epilogue for this kind of sums, and may
///   be given these pixels and channels. Only the last vector of the last panel may be cut short by `columns`.
pub type Kernel = unsafe fn(&Strip<'_>);

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operands {
    Floats,
    /// i16 on both sides, exact everywhere.
    Shorts,
    /// u8 by i8. Exact only where [`bytes_saturate`] is false, or the weights rule saturation out.
    Bytes,
}

/// Whether the byte kernels add pairs of products in 16 bits.
pub fn bytes_saturate(isa: Isa) -> bool {
    matches!(isa, Isa::Avx2 | Isa::Avx512)
}

/// The kernels of one instruction set and kind of operand, by vectors and rows.
#[derive(Debug)]
pub struct Kernels {
    pub lanes: usize,
    /// The widths to consider, in vectors. Of equally fast ones, the first is taken.
    widths: &'static [usize],
    table: [[Option<Kernel>; MAX_ROWS]; MAX_VECTORS],
}

impl Kernels {
    pub fn of(isa: Isa, operands: Operands) -> &'static Kernels {
        macro_rules! choose {
            ($simd:ty, $bytes:ty) => {
                match operands {
                    Operands::Floats => &const { Kernels::new::<$simd, Floats>() },
                    Operands::Shorts => &const { Kernels::new::<$simd, Shorts>() },
                    Operands::Bytes => &const { Kernels::new::<$simd, $bytes>() },
                }
            };
        }
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni if operands == Operands::Bytes => &const { Kernels::new::<Avx512<true>, ByteQuads>() },
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni if operands == Operands::Shorts => &const { Kernels::new::<Avx512<true>, Shorts>() },
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Vnni => choose!(Avx512<false>, tile::BytePairs),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => choose!(Avx2, tile::BytePairs),
            _ => choose!(Portable, ByteQuads),
        }
    }

    const fn new<S: Simd, O: Operation>() -> Kernels {
        const fn tile<S: Simd, O: Operation, const ROWS: usize, const VECTORS: usize>() -> Option<Kernel> {
            // Registers for the sums, a row of the panel, the broadcast word and the operation's own needs.
            let fits = ROWS * VECTORS + VECTORS + 1 + O::SPARE_REGISTERS <= S::REGISTERS;
            // Each shape costs build time. Six rows of four vectors run at peak, and narrower tiles gain from eight.
            let (tallest, widest) = match S::LANES {
                ..8 => (3, 2),
                _ => (
                    if VECTORS == 1 || (VECTORS < 4 && S::REGISTERS > 16) { 8 } else { 6 },
                    if S::REGISTERS > 16 { 4 } else { 3 },
                ),
            };
            let wanted = ROWS <= tallest && VECTORS <= widest;
            if fits && wanted { Some(Tile::<O, ROWS, VECTORS>::kernel::<S>) } else { None }
        }
        macro_rules! table {
            ($($vectors:literal)*) => { [$(table!(@ $vectors: 1 2 3 4 5 6 7 8)),*] };
            (@ $vectors:literal: $($rows:literal)*) => { [$(tile::<S, O, $rows, $vectors>()),*] };
        }
        let widths: &[usize] = if S::REGISTERS > 16 { &[4, 3, 2, 1] } else { &[2, 3, 1] };
        Kernels { lanes: S::LANES, widths, table: table!(1 2 3 4) }
    }

    /// Cuts a strip into tiles, for panels of `vectors` vectors of which the last may have fewer.
    ///
    /// # Safety
    /// That of [`Kernel`], apart from the shapes of tiles and panels. There is a row.
    #[inline(always)]
    pub unsafe fn multiply(&self, vectors: usize, strip: &Strip<'_>) {
        // Even heights, as in 16 = 6 + 5 + 5: a short last tile would wait on its own sums.
        let tiles = strip.rows.len().div_ceil(self.rows(vectors));
        let (height, taller) = (strip.rows.len() / tiles, strip.rows.len() % tiles);
        let (tall, short) = strip.rows.split_at(taller * (height + 1));

        let all = strip.columns.div_ceil(self.lanes);
        let (whole, rest) = (all / vectors, all % vectors);
        let middle = strip.columns.min(whole * vectors * self.lanes);
        for (panel, columns, vectors) in [(0, 0..middle, vectors), (whole, middle..strip.columns, rest)] {
            for (rows, height, first_tile) in [(tall, height + 1, 0), (short, height, taller)] {
                if columns.is_empty() || rows.is_empty() {
                    continue;
                }
                let ahead = strip.prefetch.ahead.wrapping_add(first_tile * strip.prefetch.per_tile);
                let part = Strip {
                    rows,
                    weights: strip.weights.wrapping_add(panel * strip.panel_stride),
                    prefetch: Prefetch { ahead, ..strip.prefetch },
                    initial: strip.initial.wrapping_add(if strip.initial.is_null() { 0 } else { columns.start }),
                    sums: strip.sums.wrapping_add(columns.start),
                    channel: strip.channel + columns.start,
                    columns: columns.len(),
                    ..*strip
                };
                let kernel = self.table[vectors - 1][height - 1].expect("the tile fits the registers");
                // SAFETY: the kernel has the shape of these tiles and panels, and the caller vouches for the rest.
                unsafe { kernel(&part) };
            }
        }
    }

    /// MR for panels of this width, or 0 if no kernel has it.
    pub fn rows(&self, vectors: usize) -> usize {
        self.table.get(vectors - 1).map_or(0, |kernels| kernels.iter().flatten().count())
    }

    /// The time of one word of depth for one row of `columns` columns, in multiplications of whole vectors.
    pub fn cost(&self, columns: usize, vectors: usize) -> f64 {
        let (all, rows) = (columns.div_ceil(self.lanes), self.rows(vectors));
        // A tile is bound by its multiplications, its loads, or the latency of four cycles on two ports.
        let panel = |vectors: usize| (rows * vectors).max(rows + vectors).max(8) as f64 / rows as f64;
        (all / vectors) as f64 * panel(vectors) + if all % vectors > 0 { panel(all % vectors) } else { 0.0 }
    }

    /// The fastest panels for a matrix with this many columns.
    pub fn shape(&self, columns: usize) -> PanelShape {
        let usable = self.widths.iter().copied().filter(|&vectors| self.rows(vectors) > 0);
        // A few panels share out badly among threads unless they are equal.
        let all = columns.div_ceil(self.lanes);
        let cost = |vectors: usize| {
            self.cost(columns, vectors) + if all < 16 && !all.is_multiple_of(vectors) { 0.01 } else { 0.0 }
        };
        let vectors = usable.min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(1);
        PanelShape { lanes: self.lanes, vectors }
    }
}

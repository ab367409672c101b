//! The inner loops, behind safe functions.
//!
//! Each function checks its slices once and panics if they are too short. It then walks them with
//! cursors, which only debug builds check. So a wrong index on a floor above is a panic, and never
//! a wrong write.
#![allow(unsafe_code)]
#![allow(missing_docs, reason = "only the tests see these items")]
#![allow(
    clippy::needless_range_loop,
    reason = "constant loops over constant indices keep the vectors in registers"
)]

/// Unrolls a loop over a tile. The compiler would give up on a long one, and the sums would then
/// leave the registers.
macro_rules! unrolled {
    ($index:ident in 0..$count:expr, $body:block) => {
        const { assert!($count <= 11) };
        unrolled!(@ $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10)
    };
    (@ $index:ident, $count:expr, $body:block, $($value:literal)*) => {{$(
        if const { $value < $count } {
            let $index: usize = $value;
            $body
        }
    )*}};
}

pub mod axis;
pub mod bounds;
pub mod coming;
pub mod depthwise;
pub mod diagonals;
pub mod fft;
pub mod finish;
pub mod levels;
pub mod pixels;
pub mod product;
pub mod scaled;
pub mod winograd;
pub mod word;

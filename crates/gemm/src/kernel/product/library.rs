//! The product of floats on CPUs that have no vector kernels here.

use conv_pack::PanelShape;

use super::weights::PanelView;
use crate::kernel::bounds::{assert_holds, whole_words};

/// `matrixmultiply` packs for itself, and takes a panel as a plain row-major matrix.
pub const MATRIXMULTIPLY_PANELS: PanelShape = PanelShape {
    lanes: 4,
    vectors: 64,
};

/// Multiplies rows that hold some of the depth by that part of the panels, into rows of sums. The
/// products are added to the sums, unless the depth starts at 0.
pub fn matrixmultiply(
    input: &[u8],
    input_pitch: usize,
    rows: usize,
    depth: std::ops::Range<usize>,
    panels: &PanelView<'_>,
    sums: &mut [u8],
    pitch: usize,
) {
    let PanelShape { lanes, vectors } = MATRIXMULTIPLY_PANELS;
    let word_bytes = panels.kernels.word_bytes();
    assert_holds(
        whole_words(input, word_bytes),
        [rows],
        [input_pitch],
        depth.len(),
    );
    for column in (0..panels.columns).step_by(lanes * vectors) {
        let width = (lanes * vectors).min((panels.columns - column).next_multiple_of(lanes));
        let weights = &panels.words[(column * panels.depth + depth.start * width) * word_bytes..];
        let sums = &mut sums[column * word_bytes..];
        assert_holds(
            whole_words(weights, word_bytes),
            [depth.len()],
            [width],
            width,
        );
        assert_holds(whole_words(sums, word_bytes), [rows], [pitch], width);
        assert!(width <= pitch, "rows of sums overlap");
        let a = input.as_ptr();
        let b = weights.as_ptr();
        let c = sums.as_mut_ptr();
        let [lda, ldb, ldc] = [input_pitch, width, pitch].map(|words| words as isize);
        assert!(
            [a, b, c]
                .iter()
                .all(|start| start.addr().is_multiple_of(word_bytes))
        );
        macro_rules! multiply {
            ($gemm:path) => {{
                let beta = if depth.start == 0 { 0.0 } else { 1.0 };
                // SAFETY: the three matrices were checked against their slices. With a beta of 0, C
                // is not read.
                unsafe {
                    $gemm(
                        rows,
                        depth.len(),
                        width,
                        1.0,
                        a.cast(),
                        lda,
                        1,
                        b.cast(),
                        ldb,
                        1,
                        beta,
                        c.cast(),
                        ldc,
                        1,
                    )
                }
            }};
        }
        if word_bytes == size_of::<f64>() {
            multiply!(::matrixmultiply::dgemm)
        } else {
            multiply!(::matrixmultiply::sgemm)
        }
    }
}

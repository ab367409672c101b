//! The product of floats on CPUs that have no vector kernels here.

use conv_pack::PanelShape;

use super::weights::PanelView;
use crate::kernel::bounds::assert_holds;

/// `matrixmultiply` packs for itself, and takes a panel as a plain row-major matrix.
pub const MATRIXMULTIPLY_PANELS: PanelShape = PanelShape { lanes: 4, vectors: 64 };

/// Multiplies rows that hold some of the depth by that part of the panels, into rows of sums. It adds to the sums,
/// unless the depth starts at 0.
pub fn matrixmultiply(
    (input, input_pitch): (&[f32], usize),
    rows: usize,
    depth: std::ops::Range<usize>,
    panels: &PanelView<'_>,
    (sums, pitch): (&mut [f32], usize),
) {
    let PanelShape { lanes, vectors } = MATRIXMULTIPLY_PANELS;
    assert_holds(input.len(), [rows], [input_pitch], depth.len());
    for column in (0..panels.columns).step_by(lanes * vectors) {
        let width = (lanes * vectors).min((panels.columns - column).next_multiple_of(lanes));
        let weights = &panels.words[column * panels.depth + depth.start * width..];
        let sums = &mut sums[column..];
        assert_holds(weights.len(), [depth.len()], [width], width);
        assert_holds(sums.len(), [rows], [pitch], width);
        assert!(width <= pitch, "rows of sums overlap");
        let (a, b, c) = (input.as_ptr(), weights.as_ptr(), sums.as_mut_ptr());
        let [lda, ldb, ldc] = [input_pitch, width, pitch].map(|words| words as isize);
        let beta = if depth.start == 0 { 0.0 } else { 1.0 };
        // SAFETY: the three matrices were checked against their slices. With a beta of 0, C is not read.
        unsafe { ::matrixmultiply::sgemm(rows, depth.len(), width, 1.0, a, lda, 1, b, ldb, 1, beta, c, ldc, 1) };
    }
}

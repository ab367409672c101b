//! Random layers of several kinds.

use conv_gemm::{Layout, PaddingMode};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::*;

/// What random cases are drawn from.
#[derive(Clone, Copy)]
pub struct Family {
    pub ranks: &'static [usize],
    pub kernels: &'static [usize],
    pub strides: &'static [usize],
    pub dilations: &'static [usize],
    pub groups: &'static [usize],
    pub channels: &'static [usize],
    pub filters: &'static [usize],
    pub transposed: bool,
}

const COUNTS: &[usize] = &[
    1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 130,
];

pub const ANY: Family = Family {
    ranks: &[1, 2, 2, 2, 3],
    kernels: &[1, 1, 2, 3, 3, 3, 4, 5, 7],
    strides: &[1, 1, 1, 2, 2, 3],
    dilations: &[1, 1, 1, 2, 3],
    groups: &[1, 1, 1, 2, 3],
    channels: COUNTS,
    filters: COUNTS,
    transposed: false,
};
pub const POINTWISE: Family = Family {
    kernels: &[1],
    strides: &[1, 1, 1, 1, 2],
    channels: &[3, 16, 65, 700, 1300],
    ..ANY
};
pub const TRANSPOSED: Family = Family {
    transposed: true,
    strides: &[1, 2, 2, 3, 4],
    ..ANY
};
pub const DEPTHWISE: Family = Family {
    groups: COUNTS,
    channels: &[1],
    filters: &[1, 1, 1, 2, 3],
    ..ANY
};
pub const TALL: Family = Family {
    ranks: &[2],
    kernels: &[4, 5, 7, 9, 13],
    dilations: &[1, 1, 1, 2],
    ..DEPTHWISE
};
pub const NARROW: Family = Family {
    groups: &[2, 3, 8, 32],
    channels: &[2, 3, 4, 6, 8, 16],
    filters: &[1, 2, 3, 4, 8, 16],
    ..ANY
};

impl Family {
    pub fn cases(self) -> impl Strategy<Value = Case> {
        let axes = select(self.ranks).prop_flat_map(move |rank| {
            let shape = (
                select(self.kernels),
                select(self.strides),
                select(self.dilations),
            );
            let axis = (
                shape,
                0..[150_usize, 40, 10][rank - 1],
                0..3,
                any::<[u8; 3]>(),
            );
            let axis = axis.prop_map(move |((kernel, stride, dilation), beyond, style, random)| {
                let pads = [
                    [0; 2],
                    [kernel / 2; 2],
                    [0, 1].map(|side| random[side] as usize % (kernel + 2)),
                ][style as usize];
                let least = if self.transposed {
                    1
                } else {
                    ((kernel - 1) * dilation + 1)
                        .saturating_sub(pads[0] + pads[1])
                        .max(1)
                };
                Axis {
                    input: least + beyond,
                    kernel,
                    stride,
                    dilation,
                    pads,
                    output_padding: random[2] as usize % stride,
                }
            });
            proptest::collection::vec(axis, rank)
        });
        let counts = (
            select(&[1, 1, 2, 3][..]),
            select(self.groups),
            select(self.channels),
            select(self.filters),
        );
        let layouts = [(); 2].map(|()| select(&[Layout::Nchw, Layout::Nhwc][..]));
        let residual = select(
            &[
                Residual::None,
                Residual::None,
                Residual::Other,
                Residual::Output,
            ][..],
        );
        let margins = select(&[[0, 0], [0, 0], [0, 0], [3, 0], [1, 4]][..]);
        (
            axes,
            counts,
            layouts,
            residual,
            margins,
            (select(&[1, 2, 5][..]), cuts()),
            any::<u64>(),
        )
            .prop_map(
                move |(
                    axes,
                    (batch, groups, channels, filters),
                    [layout, weight_layout],
                    residual,
                    margins,
                    (threads, cut_for),
                    seed,
                )| {
                    let transposed = self.transposed;
                    Case {
                        batch,
                        groups,
                        channels,
                        filters,
                        axes,
                        transposed,
                        padding_mode: PaddingMode::Zeros,
                        layout,
                        weight_layout,
                        residual,
                        margins,
                        threads,
                        cut_for,
                        shares: seed / 7 % 2 == 0,
                        seed,
                    }
                },
            )
            .prop_filter("a small job with outputs", |case| {
                let pixels = if case.transposed {
                    case.input_pixels()
                } else {
                    case.output_pixels()
                };
                (1..1 << 19).contains(&case.output_len())
                    && case.batch * pixels * case.weights_len() < 30_000_000
            })
    }
}

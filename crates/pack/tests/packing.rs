//! The packers against the definition of the virtual matrix.

mod common;

use std::ops::Range;

use common::{Guarded, instruction_sets, noise, seeded, uniform};
use conv_pack::{
    BlockSize, Element, Geometry, Im2col, Layout, Matrix, Packable, Padding, PanelShape, Panels,
};
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Input, kernel, stride, dilation, and the pads before and after.
type Axis = [usize; 6];

#[derive(Clone, Debug)]
struct Case {
    axes: Vec<Axis>,
    batch: usize,
    groups: usize,
    channels: usize,
    layout: Layout,
    geometry: Geometry,
}

impl Case {
    /// The index in the input of an element of the virtual matrix, unless it is padding.
    fn index(&self, group: usize, mut row: usize, column: usize) -> Option<usize> {
        let (mut tap, channel) = (
            column / self.channels,
            group * self.channels + column % self.channels,
        );
        let (mut pixel, mut pixels) = (0, 1);
        for (&[input, kernel, stride, dilation, before, _], output) in
            self.axes.iter().zip(self.geometry.output_size()).rev()
        {
            let position = (row % output * stride + tap % kernel * dilation)
                .checked_sub(before)
                .filter(|&at| at < input)?;
            (pixel, pixels, row, tap) = (
                pixel + position * pixels,
                pixels * input,
                row / output,
                tap / kernel,
            );
        }
        let all = self.groups * self.channels;
        Some(if self.layout == Layout::Nhwc {
            (row * pixels + pixel) * all + channel
        } else {
            (row * all + channel) * pixels + pixel
        })
    }

    fn input_len(&self) -> usize {
        self.batch * self.geometry.input_len()
    }

    fn rows(&self, [a, b]: [Index; 2]) -> Range<usize> {
        range(self.batch * self.geometry.rows_per_image(), [a, b])
    }
}

fn range(len: usize, [start, length]: [Index; 2]) -> Range<usize> {
    let start = start.index(len);
    start..start + 1 + length.index((len - start).min(SIZE.rows))
}

const SIZE: BlockSize = BlockSize {
    rows: 150,
    depth: 150,
};

fn cases() -> impl Strategy<Value = Case> {
    let axis = || [1..40_usize, 1..4, 1..4, 1..3, 0..3, 0..3];
    let pointwise = axis().prop_map(|[input, ..]| [input, 1, 1, 1, 0, 0]);
    let axes = prop_oneof![3 => prop::collection::vec(axis(), 1..=2), 1 => prop::collection::vec(pointwise, 1..=2),
        1 => prop::collection::vec([1..6_usize, 1..4, 1..3, 1..3, 0..2, 0..2], 3)];
    let layout = select(&[Layout::Nchw, Layout::Nhwc][..]);
    (axes, 1..4_usize, 1..3_usize, 1..75_usize, layout).prop_filter_map(
        "the filter fits",
        |(axes, batch, groups, channels, layout)| {
            let field = |at: usize| -> Vec<usize> { axes.iter().map(|axis| axis[at]).collect() };
            let builder = Geometry::builder(groups * channels, &field(0), &field(1))
                .stride(field(2))
                .dilation(field(3));
            let geometry = builder
                .padding([field(4), field(5)].concat())
                .groups(groups)
                .layout(layout)
                .build()
                .ok()?;
            Some(Case {
                axes,
                batch,
                groups,
                channels,
                layout,
                geometry,
            })
        },
    )
}

fn check_floats<T: Packable<Packed = f32> + Into<f32>>(
    case: &Case,
    rows: Range<usize>,
    columns: Range<usize>,
    typed: fn(f32) -> T,
) {
    let (group, at_end) = (case.groups - 1, !rows.start.is_multiple_of(3));
    let input = Guarded::new(
        &uniform(1, case.input_len())
            .into_iter()
            .map(typed)
            .collect::<Vec<T>>(),
        at_end,
    );
    let value = |row, column| {
        case.index(group, row, column)
            .map_or(0.0, |index| input[index].into())
    };
    let wanted: Vec<f32> = rows
        .clone()
        .flat_map(|row| columns.clone().map(move |column| value(row, column)))
        .collect();
    for isa in instruction_sets() {
        let mut packer = Im2col::new(&case.geometry, &input, SIZE)
            .unwrap()
            .with_isa(isa)
            .unwrap();
        let mut buffer = Guarded::new(&vec![f32::NAN; wanted.len()], at_end);
        assert_eq!(
            packer
                .pack_into(group, rows.clone(), columns.clone(), &mut buffer)
                .unwrap()
                .as_slice(),
            wanted,
            "{isa}"
        );
        let block = packer.pack(group, rows.clone(), columns.clone()).unwrap();
        assert_eq!(
            (0..)
                .map_while(|row| block.row(row))
                .collect::<Vec<_>>()
                .concat(),
            wanted,
            "{isa}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn any_block_of_floats(case in cases(), rows: [Index; 2], columns: [Index; 2]) {
        let (rows, columns) = (case.rows(rows), range(case.geometry.depth(), columns));
        check_floats(&case, rows.clone(), columns.clone(), |value| value);
        check_floats(&case, rows.clone(), columns.clone(), f16::from_f32);
        check_floats(&case, rows, columns, bf16::from_f32);
    }

    #[test]
    fn bytes_with_row_offsets(case in cases(), rows: [Index; 2], step in 1..=SIZE.depth, zero: u8) {
        let (rows, depth) = (case.rows(rows), case.geometry.depth());
        let input = Guarded::new(
            &noise(1, case.input_len())
                .map(|bits| (bits >> 24) as u8)
                .collect::<Vec<_>>(),
            true,
        );
        for isa in instruction_sets() {
            let mut packer = Im2col::new(&case.geometry, &input, SIZE)
                .unwrap()
                .with_isa(isa)
                .unwrap()
                .with_zero_point(zero)
                .with_row_offsets();
            let mut offsets = vec![-1; rows.len()];
            for group in 0..case.groups {
                let mut sums = vec![0; rows.len()];
                for columns in (0..depth)
                    .step_by(step)
                    .map(|start| start..depth.min(start + step))
                {
                    let mut wanted = Vec::new();
                    for (row, sum) in rows.clone().zip(&mut sums) {
                        let values = columns.clone().map(|column| {
                            case.index(group, row, column)
                                .map_or(zero, |index| input[index])
                        });
                        wanted.extend(values.inspect(|&value| *sum += i32::from(value)));
                        wanted.resize(wanted.len().next_multiple_of(4), 0);
                    }
                    let mut buffer = Guarded::new(&vec![0xff; wanted.len()], true);
                    let block = packer
                        .pack_with_offsets_into(
                            group,
                            rows.clone(),
                            columns.clone(),
                            &mut buffer,
                            &mut offsets,
                        )
                        .unwrap();
                    prop_assert_eq!(
                        (block.as_slice(), block.row_offsets()),
                        (&wanted[..], Some(&sums[..]))
                    );
                    let block = packer.pack(group, rows.clone(), columns).unwrap();
                    prop_assert_eq!(
                        (0..)
                            .map_while(|row| block.row(row))
                            .collect::<Vec<_>>()
                            .concat(),
                        wanted
                    );
                    prop_assert_eq!(block.row_offsets(), Some(&sums[..]));
                }
            }
        }
    }
}

#[test]
fn a_pointwise_block_is_a_view() {
    let geometry = Geometry::builder(6, &[2, 2], &[1, 1])
        .groups(2)
        .layout(Layout::Nhwc)
        .build()
        .unwrap();
    let input: Vec<f32> = (0..48_u8).map(f32::from).collect();
    let mut packer = Im2col::new(&geometry, &input, SIZE).unwrap();
    let block = packer.pack(1, 3..5, 1..3).unwrap();
    assert_eq!(
        (block.as_slice().as_ptr(), block.row_stride()),
        (&raw const input[22], 6)
    );
    assert_eq!(format!("{block:.1}"), "22.0 23.0\n28.0 29.0\n");
}

#[test]
fn doubles_keep_their_digits_and_numbers_without_a_type_stay_f32() {
    let geometry = Geometry::builder(9, &[21], &[2]).stride(2).build().unwrap();
    let image: Vec<f64> = (0..9 * 21).map(|at| f64::from(at) + 1e-10).collect();
    for isa in instruction_sets() {
        let mut packer = Im2col::from_f64(&geometry, &image, BlockSize::default())
            .unwrap()
            .with_isa(isa)
            .unwrap();
        let wanted: Vec<f64> = (0..10 * 18)
            .map(|at| image[at % 9 * 21 + at / 18 * 2 + at % 18 / 9])
            .collect();
        assert_eq!(packer.pack(0, 0..10, 0..18).unwrap().as_slice(), wanted);
    }
    let panels = Panels::from_matrix(
        Matrix::new(&image[..3], 1, 3).unwrap(),
        PanelShape {
            lanes: 2,
            vectors: 1,
        },
    )
    .unwrap();
    assert_eq!(panels.as_slice(), [image[0], image[1], image[2], 0.0]);

    let mut packer = Im2col::new(&geometry, &[0.5; 9 * 21], BlockSize::default()).unwrap();
    assert_eq!(
        size_of_val(packer.pack(0, 0..1, 0..1).unwrap().as_slice()),
        4
    );
}

#[test]
fn same_padding_rounds_the_size_up() {
    for padding in [Padding::SameUpper, Padding::SameLower] {
        let geometry = Geometry::builder(1, &[7, 8, 9], &[4, 3, 1])
            .stride([2, 3, 4])
            .dilation(2)
            .padding(padding);
        assert_eq!(geometry.build().unwrap().output_size(), [4, 3, 3]);
    }
}

#[test]
fn panels_are_interleaved_and_filled_with_zeros() {
    fn panels<T: Element>(panels: &Panels<T>, matrix: usize) -> Vec<&[T]> {
        (0..)
            .map_while(|index| panels.panel(matrix, index))
            .collect()
    }
    let shape = PanelShape {
        lanes: 2,
        vectors: 2,
    };
    let values: Vec<f32> = (1..=10_u8).map(f32::from).collect();
    let packed =
        Panels::from_matrix(Matrix::new(&values, 5, 2).unwrap().transposed(), shape).unwrap();
    assert_eq!(
        panels(&packed, 0),
        [
            &[1.0, 3.0, 5.0, 7.0, 2.0, 4.0, 6.0, 8.0][..],
            &[9.0, 0.0, 10.0, 0.0]
        ]
    );

    // Two groups of one filter, each over 3 channels and 2 taps.
    let geometry = Geometry::builder(6, &[2], &[2]).groups(2).build().unwrap();
    let weights: Vec<i8> = (1..=12).collect();
    let packed = |layout| Panels::from_weights(&geometry, &weights, layout, shape).unwrap();
    assert_eq!(
        panels(&packed(Layout::Nchw), 1),
        [[7, 9, 11, 8, 0, 0, 0, 0, 10, 12, 0, 0, 0, 0, 0, 0]]
    );
    assert_eq!(
        panels(&packed(Layout::Nhwc), 0),
        [[1, 2, 3, 4, 0, 0, 0, 0, 5, 6, 0, 0, 0, 0, 0, 0]]
    );
}

#[test]
fn wrong_calls_name_the_value() {
    #[track_caller]
    fn refused<T: std::fmt::Debug>(result: conv_pack::Result<T>, words: &str) {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
    refused(
        Geometry::builder(3, &[4], &[2]).groups(2).build(),
        "2 groups do not divide 3",
    );
    refused(
        Geometry::builder(3, &[4; 4], &[2; 4]).build(),
        "4 spatial axes",
    );
    let (geometry, input) = (Geometry::builder(2, &[4], &[2]).build().unwrap(), [0_u8; 8]);
    refused(
        Im2col::new(&geometry, &input[1..], SIZE),
        "7 input elements",
    );
    refused(
        Im2col::new(&geometry, &input, BlockSize { rows: 0, depth: 1 }),
        "rows: 0",
    );
    let mut packer = Im2col::new(&geometry, &input, BlockSize { rows: 2, depth: 3 })
        .unwrap()
        .with_row_offsets();
    assert_eq!(
        (packer.rows(), packer.depth(), packer.buffer_len()),
        (3, 4, 8)
    );
    refused(packer.pack(1, 0..1, 0..1), "group 1");
    refused(packer.pack(0, 2..4, 0..1), "rows 2..4");
    refused(packer.pack(0, 0..1, 0..4), "columns 0..4");
    refused(packer.pack(0, 0..1, 2..4), "do not continue");
    refused(packer.pack_into(0, 0..2, 0..3, &mut [0; 7]), "buffer of 7");
    refused(
        packer.pack_with_offsets_into(0, 0..2, 0..3, &mut [0; 8], &mut [0]),
        "1 row offsets",
    );
    refused(Matrix::with_stride(&input, 3, 2, 4), "needs 10");
    refused(Matrix::new(&input[..0], 0, usize::MAX), "too large");
    refused(Matrix::new(&input, usize::MAX, 2), "too large");
    refused(
        Panels::from_weights(
            &geometry,
            &input[1..],
            Layout::Nchw,
            PanelShape {
                lanes: 1,
                vectors: 1,
            },
        ),
        "7 weights",
    );
    refused(
        Panels::from_weights(
            &geometry,
            &input,
            Layout::Nchw,
            PanelShape {
                lanes: 0,
                vectors: 1,
            },
        ),
        "no columns",
    );
}

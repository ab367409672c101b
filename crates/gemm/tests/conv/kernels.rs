//! A slice that is one element too short is a panic before any kernel runs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Zeroable;
use conv_gemm::kernel_entries::*;
use conv_pack::cpu::{Cpu, MAX_LANES};
use conv_pack::{Axis, Layout, Span, Strides};

/// Runs a call on slices of these lengths, and then with each of them one shorter.
fn needs_exactly<const N: usize>(lengths: [usize; N], call: impl Fn([&mut [f32]; N])) {
    let works = |lengths: [usize; N]| {
        let mut slices = lengths.map(|len| vec![0.0; len]);
        catch_unwind(AssertUnwindSafe(|| {
            call(slices.each_mut().map(|slice| &mut slice[..]))
        }))
        .is_ok()
    };
    assert!(works(lengths));
    for short in 0..N {
        assert!(
            !works(std::array::from_fn(
                |index| lengths[index] - usize::from(index == short)
            )),
            "slice {short}"
        );
    }
}

fn bytes(words: &mut [f32]) -> &mut [u8] {
    bytemuck::cast_slice_mut(words)
}

/// Three pixels of five channels.
fn with_area(output: &mut [f32], body: impl FnOnce(Area<'_>)) {
    let epilogue = Epilogue {
        finishing: Finishing::F32,
        limits: Limits::default(),
        stages: Default::default(),
        bias: vec![0; 4 * (5 + MAX_LANES)],
        scale: vec![],
        slopes: vec![],
    };
    let output = (
        OutputBytes::Written(bytes(output)),
        Strides::dense(Layout::Nhwc, 5, 3),
    );
    body(Area::new(
        Cpu::best(),
        &epilogue,
        output,
        Residual::None,
        [1, 1, 1, 3],
        5,
    ))
}

#[test]
fn the_product_checks_its_input_weights_and_sums() {
    let (kernels, lanes) = (Kernels::of(Cpu::best(), Word::Float), Cpu::best().lanes);
    needs_exactly([3 * 7, 7 * lanes, 3 * lanes], |[input, words, sums]| {
        let (mut rows, mut strips) = ([Row::zeroed(); 3], [Zeroable::zeroed()]);
        let mut table = RowTable::new(&mut rows, &mut strips, kernels.rows(1));
        table.clear([1, 1, 1, 3], [0; 4]);
        table.push_line([0; 4], 3, 0, 4 * 7);
        table.cut(3);
        let panels = PanelView {
            kernels,
            words: bytes(words),
            depth: 7,
            vectors: 1,
            columns: lanes,
            packet_words: 0,
            ahead: 0,
            ahead_depth: 0,
        };
        let pass = Pass::new(bytemuck::cast_slice(input), panels);
        table
            .strips()
            .for_each(|strip| pass.multiply(strip, &[Segment::new(0, 0, 7)], sums, lanes));
    });
}

#[test]
fn an_area_checks_its_output_and_sums() {
    needs_exactly(
        [3 * 5, 2 * 5 + 5_usize.next_multiple_of(Cpu::best().lanes)],
        |[output, words]| with_area(output, |area| area.finish(Sums::new(words, [0, 0, 0, 5]))),
    );
}

#[test]
fn an_area_cannot_be_widened() {
    let selects = |pixels: Span, channels: usize| {
        let places = [Span::all(1), Span::all(1), Span::all(1), pixels];
        catch_unwind(|| with_area(&mut [0.0; 15], |area| _ = area.select(places, 0..channels)))
            .is_ok()
    };
    assert!(
        selects(Span::all(3), 5)
            && selects(
                Span {
                    first: 0,
                    count: 2,
                    step: 2
                },
                5
            )
    );
    assert!(!selects(Span::all(4), 5) && !selects(Span::all(3), 6));
    assert!(
        !selects(
            Span {
                first: -1,
                count: 2,
                step: 1
            },
            5
        ) && !selects(
            Span {
                first: 1,
                count: 2,
                step: 2
            },
            5
        )
    );
}

#[test]
fn a_stencil_checks_its_plane_weights_and_sums() {
    let width = Cpu::best().lanes;
    let rows = [
        FilterRow {
            plane: 0,
            weights: 0,
        },
        FilterRow {
            plane: width + 2,
            weights: 3,
        },
    ];
    let stencil = Stencil::new(4, &rows, vec![0, 1, 2], width + 2, 6);
    needs_exactly(
        [2 * (width + 2), 4 * 6, 4 * width],
        |[plane, weights, sums]| {
            let block = PlaneSums {
                sums: bytes(sums),
                filter_pitch: width,
                line_pitch: width,
                filters: 4,
                lines: 1,
                width,
                coming: None,
            };
            stencil.multiply(
                Cpu::best(),
                bytes(plane),
                bytes(weights),
                block,
                Adding::Afresh,
            )
        },
    );
}

#[test]
fn an_fft_checks_both_its_sides() {
    let lanes = Cpu::best().lanes;
    needs_exactly([16 * lanes; 2], |sides| {
        let [from, to] = sides;
        let from = Points {
            words: from,
            pitch: 0,
            stride: 2 * lanes,
            gap: lanes,
        };
        let to = Points {
            words: to,
            pitch: 0,
            stride: 2 * lanes,
            gap: lanes,
        };
        Fft {
            cpu: Cpu::best(),
            passes: &Passes::new(&[8], true),
            part: 0,
            count: 1,
            channels: 1,
        }
        .inverse_into(from, to, None)
    });
}

#[test]
fn a_product_of_lanes_checks_its_slots_and_weights() {
    let (cpu, width) = (Cpu::best(), Cpu::best().lanes);
    let slot = 4 * width;
    let product = LaneProduct {
        cpu,
        frequencies: 3,
        sources: 2,
        filters: 1,
        width,
        slot,
        source_gap: 2 * width,
        result_gap: width,
        weight_words: 1,
        frequency_step: 4,
        filter_step: 4,
    };
    needs_exactly([4 * slot, 3 * 4], |[slots, weights]| {
        product.multiply(slots, weights)
    });
}

#[test]
fn diagonal_sums_check_their_products_masks_and_sums() {
    let (cpu, lanes) = (Cpu::best(), Cpu::best().lanes);
    let diagonals = DiagonalSums {
        cpu,
        is_integer: false,
        pixels: 4,
        taps: 3,
        filters: 2,
        product_pitch: 6,
        sum_pitch: lanes,
    };
    needs_exactly(
        [5 * 6 + 4 + lanes, 4 + lanes, 4 * lanes],
        |[products, masks, sums]| diagonals.add(bytes(products), Some(bytes(masks)), bytes(sums)),
    );
}

#[test]
fn a_kernel_refuses_words_of_another_type() {
    let cpu = Cpu::best().with_words::<f64>();
    let mut words = [0.0_f32; 16 * MAX_LANES];
    let points = Points {
        words: &mut words[..],
        pitch: 0,
        stride: 2 * cpu.lanes,
        gap: cpu.lanes,
    };
    let passes = &Passes::new(&[8], true);
    assert!(
        catch_unwind(AssertUnwindSafe(|| Fft {
            cpu,
            passes,
            part: 0,
            count: 1,
            channels: 1
        }
        .forward(points)))
        .is_err()
    );
}

#[test]
fn winograd_checks_its_patch_planes_and_sums() {
    let lanes = Cpu::best().lanes;
    let transforms = Transforms::new(Cpu::best(), false, [1, 4, 4], [1, 2, 2]);
    let planes = Planes {
        tile: lanes,
        plane: lanes,
    };
    needs_exactly(
        [16 * lanes, 16 * lanes, 16 * lanes, 4 * lanes],
        |[pixels, inputs, products, sums]| {
            let patch = Patch {
                data: bytes(pixels),
                steps: [16 * lanes, 4 * lanes],
                inside: [0..4, 0..4],
                tiles: 1,
                words: lanes,
            };
            transforms.forward(patch, 0, bytes(inputs), planes);
            let to = SumRows {
                words: bytes(sums),
                pitch: lanes,
                outputs: [2, 2],
                channels: lanes,
            };
            transforms.inverse(bytes(products), planes, [0, 0], to);
        },
    );
    let deep = Transforms::new(Cpu::best(), false, [4, 1, 1], [2, 1, 1]);
    needs_exactly([4 * lanes; 2], |[inputs, products]| {
        deep.complete(bytes(inputs), planes, 1);
        deep.begin_inverse(bytes(products), planes, 1);
    });
}

#[test]
fn a_slider_checks_its_image_padding_and_weights() {
    let cpu = Cpu::best();
    let axes = [
        Axis::identity(1),
        Axis::identity(1),
        Axis {
            output: 3,
            kernel: 2,
            ..Axis::identity(4)
        },
    ];
    let count = cpu.lanes.min(5);
    let slider = Slider::new(
        cpu,
        Groups {
            count,
            channels: 1,
            filters: 1,
            axes,
            word: Word::Float,
            half: None,
        },
        None,
    )
    .unwrap();
    needs_exactly(
        [4 * cpu.lanes, cpu.lanes, 3 * cpu.lanes],
        |[pixels, padding, weights]| {
            let image = Image {
                axes,
                margins: None,
                data: bytes(pixels),
                steps: [0, 0, 4 * cpu.lanes],
                padding: bytes(padding),
            };
            let mut table = Table {
                slides: &mut [Slide::zeroed(); 2],
                inputs: &mut [0; 32],
                skips: false,
            };
            with_area(&mut [0.0; 15], |area| {
                let area = &area.select([1, 1, 1, 3].map(Span::all), 0..count);
                slider.convolve(
                    &image,
                    bytes(weights),
                    0..1,
                    &mut table,
                    Target {
                        area,
                        sums: &mut [],
                        pitch: 0,
                    },
                );
            });
        },
    );
}

#[test]
fn a_stack_checks_its_image_and_its_copy() {
    let cpu = Cpu::best();
    let axes = [
        Axis::identity(1),
        Axis {
            output: 2,
            kernel: 4,
            ..Axis::identity(5)
        },
        Axis::identity(1),
    ];
    let lanes = Lanes::of(
        cpu,
        Groups {
            count: cpu.lanes,
            channels: 1,
            filters: 1,
            axes,
            word: Word::Bytes,
            half: None,
        },
    )
    .unwrap();
    needs_exactly([5 * cpu.lanes / 4, 6 * cpu.lanes], |[pixels, copy]| {
        let image = Image {
            axes,
            margins: None,
            data: bytes(pixels),
            steps: [0, cpu.lanes, 0],
            padding: &[0; MAX_LANES],
        };
        stack(cpu, &lanes, &image, &(0..1), bytes(copy), 4 * cpu.lanes);
    });
}

#[test]
fn a_group_that_fills_a_vector_is_broadcast_and_not_permuted() {
    for isa in crate::integers::instruction_sets() {
        let cpu = isa.require().unwrap();
        let axes = [Axis {
            kernel: 3,
            output: 7,
            ..Axis::identity(9)
        }; 3];
        let permutes = |width: usize, word: Word| {
            let groups = Groups {
                count: 8,
                channels: width,
                filters: width,
                axes,
                word,
                half: None,
            };
            Lanes::of(cpu, groups).unwrap().fetch() == PERMUTED
        };
        assert!(
            !permutes(cpu.lanes, Word::Float) && permutes(cpu.lanes / 2, Word::Float),
            "{isa}"
        );
        assert_eq!(
            permutes(cpu.lanes, Word::Bytes),
            !cpu.byte_products.suit_all_weights(),
            "{isa}"
        );
    }
}

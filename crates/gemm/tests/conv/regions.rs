//! Boxes of the output have the bits of the whole run.

use std::ops::Range;

use conv_gemm::{Algorithm, Conv, Element, Isa, Layout, PaddingMode, Plan, Run, Workspace};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::case::*;
use crate::common::{Guarded, instruction_sets, seeded, uniform};
use crate::family::*;
use crate::transforms;

/// A box of an image in a layout. Positions past the end of an axis go on at its start.
fn gather<T: Copy>(image: &[T], layout: Layout, size: &[usize], ranges: &[Range<usize>]) -> Vec<T> {
    let pixels: usize = size.iter().product();
    let channels = image.len() / pixels;
    let picked = size
        .iter()
        .zip(ranges)
        .fold(vec![0], |outer, (&size, range)| {
            outer
                .iter()
                .flat_map(|outer| range.clone().map(move |at| outer * size + at % size))
                .collect()
        });
    match layout {
        Layout::Nhwc => picked
            .iter()
            .flat_map(|pixel| &image[pixel * channels..][..channels])
            .copied()
            .collect(),
        _ => image
            .chunks(pixels)
            .flat_map(|plane| picked.iter().map(|&pixel| plane[pixel]))
            .collect(),
    }
}

/// All NaNs count as one.
fn same_bits<T: Element + PartialEq>(left: &[T], right: &[T]) -> bool {
    #[allow(clippy::eq_op)]
    let same =
        |(a, b): (&T, &T)| bytemuck::bytes_of(a) == bytemuck::bytes_of(b) || a != a && b != b;
    left.len() == right.len() && left.iter().zip(right).all(same)
}

/// Each axis is cut in two places, and falls into up to three ranges.
fn boxes(size: &[usize], cuts: &[[Index; 2]]) -> Vec<Vec<Range<usize>>> {
    size.iter()
        .zip(cuts)
        .fold(vec![vec![]], |outer, (&size, cuts)| {
            let mut ends = vec![0, cuts[0].index(size), cuts[1].index(size), size];
            ends.sort_unstable();
            ends.dedup();
            let longer = |outer: &Vec<Range<usize>>, ends: &[usize]| {
                outer
                    .iter()
                    .cloned()
                    .chain(std::iter::once(ends[0]..ends[1]))
                    .collect()
            };
            outer
                .iter()
                .flat_map(|outer| ends.windows(2).map(move |ends| longer(outer, ends)))
                .collect()
        })
}

pub fn check<X: Element, Y: Element + PartialEq>(
    case: &Case,
    plan: &Plan<X, Y>,
    input: &[X],
    residual: &[Y],
    cuts: &[[Index; 2]],
) {
    let compute = |plan: &Plan<X, Y>, slab: Option<Range<usize>>, input: &[X], residual: &[Y]| {
        let input = Guarded::new(input, case.seed.is_multiple_of(2));
        let mut output = Guarded::new(residual, case.seed.is_multiple_of(2));
        let run = match case.residual {
            Residual::None => Run::new(&input, &mut output),
            Residual::Other => Run::new(&input, &mut output).residual(residual),
            Residual::Output => Run::new(&input, &mut output).accumulate(),
        };
        let done = pool(case.threads).install(|| match slab {
            Some(slab) => plan.run_slab(slab, run, &mut Workspace::new()),
            None => plan.run_with(run, &mut Workspace::new()),
        });
        done.unwrap();
        output.to_vec()
    };
    let whole = compute(plan, None, input, residual);
    let of_output = |image: &[Y], ranges: &[Range<usize>]| {
        gather(image, case.layout, plan.output_size(), ranges)
    };
    for ranges in boxes(plan.output_size(), cuts) {
        let region = plan.region(&ranges).unwrap();
        for (range, &size) in region.input().iter().zip(plan.input_size()) {
            assert!(
                range.len() <= size
                    && (range.end <= size || case.padding_mode == PaddingMode::Circular)
            );
        }
        let input = gather(input, case.layout, plan.input_size(), region.input());
        let part = compute(region.plan(), None, &input, &of_output(residual, &ranges));
        assert!(
            same_bits(&part, &of_output(&whole, &ranges)),
            "{ranges:?} by {} on {}",
            plan.name(),
            plan.isa()
        );
    }
    for mut ranges in boxes(&plan.output_size()[..1], cuts) {
        let slab = ranges[0].clone();
        let output = compute(plan, Some(slab.clone()), input, residual);
        ranges.extend(plan.output_size()[1..].iter().map(|&size| 0..size));
        for (range, expected) in [
            (0..slab.start, residual),
            (slab.clone(), &whole),
            (slab.end..plan.output_size()[0], residual),
        ] {
            ranges[0] = range;
            assert!(
                same_bits(&of_output(&output, &ranges), &of_output(expected, &ranges)),
                "{slab:?} by {}",
                plan.name()
            );
        }
    }
}

/// One image, in a random padding mode.
fn padded(case: Case, mode: PaddingMode) -> Case {
    Case {
        batch: 1,
        padding_mode: if case.transposed {
            PaddingMode::Zeros
        } else {
            mode
        },
        ..case
    }
}

pub fn check_floats(
    case: &Case,
    way: Way,
    isa: Isa,
    oddities: &[(Index, f32)],
    cuts: &[[Index; 2]],
) {
    let conv = case
        .conv(&uniform(3, case.weights_len()))
        .bias(&uniform(4, case.output_channels()));
    let mut input = uniform(1, case.input_len());
    oddities
        .iter()
        .for_each(|(at, value)| *at.get_mut(&mut input) = *value);
    check(
        case,
        &case.plan_as(&conv, way, isa),
        &input,
        &uniform(2, case.output_len()),
        cuts,
    );
}

fn layers() -> impl Strategy<Value = Case> {
    let narrow_transposed = Family {
        transposed: true,
        ..DEPTHWISE
    };
    let families = [
        ANY,
        ANY,
        POINTWISE,
        TRANSPOSED,
        TRANSPOSED,
        DEPTHWISE,
        TALL,
        NARROW,
        narrow_transposed,
    ];
    (
        select(families.map(|family| family.cases().boxed()).to_vec()).prop_flat_map(|cases| cases),
        select(PaddingMode::ALL),
    )
        .prop_map(|(case, mode)| padded(case, mode))
}

/// Values for which a transform treats their tile apart.
fn oddities() -> impl Strategy<Value = Vec<(Index, f32)>> {
    proptest::collection::vec(
        (
            any::<Index>(),
            select(&[f32::NAN, f32::INFINITY, 1e30, 1e7][..]),
        ),
        0..3,
    )
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn plain_sums(
        case in layers(),
        isa in select(instruction_sets()),
        number in 0..3_usize,
        cuts: [[Index; 2]; 3],
    ) {
        let way = [
            Way::Forced(Algorithm::Gemm),
            Way::Forced(Algorithm::Direct),
            Way::Named("direct pixels"),
        ][number];
        check_floats(&case, way, isa, &[], &cuts);
    }

    #[test]
    fn transforms_and_odd_values(
        (algorithm, case) in transforms::cases(),
        mode in select(PaddingMode::ALL),
        isa in select(instruction_sets()),
        number in 0..1000_usize,
        oddities in oddities(),
        cuts: [[Index; 2]; 3],
    ) {
        let case = padded(case, mode);
        let conv = case.conv(&uniform(3, case.weights_len())).isa(isa);
        let names = conv.variants(&case.along(|axis| axis.input)).unwrap();
        let own: Vec<_> = (0..names.len())
            .filter(|&index| names[index].starts_with(&algorithm.to_string()))
            .collect();
        prop_assume!(!own.is_empty());
        check_floats(
            &case,
            Way::Numbered(own[number % own.len()]),
            isa,
            &oddities,
            &cuts,
        );
    }

    #[test]
    fn integers(
        case in layers(),
        isa in select(instruction_sets()),
        number in 0..8_usize,
        cuts: [[Index; 2]; 3],
    ) {
        let bytes = |seed, len| {
            uniform(seed, len)
                .into_iter()
                .map(|value| (value * 255.0) as i8)
                .collect::<Vec<_>>()
        };
        let conv = case
            .conv(&bytes(3, case.weights_len()))
            .input_quantization(conv_gemm::Quantization::new(1.0, 7));
        let input: Vec<u8> = bytemuck::cast_vec(bytes(1, case.input_len()));
        let residual: Vec<i32> = bytes(2, case.output_len())
            .into_iter()
            .map(i32::from)
            .collect();
        check(
            &case,
            &case.plan_as(&conv, Way::Numbered(number), isa),
            &input,
            &residual,
            &cuts,
        );
    }

    #[test]
    fn single_pixels_of_input_and_output(case in layers(), cuts: [[Index; 2]; 3]) {
        let case = match case.transposed {
            true => case.with_axes(|axis| (axis.input, axis.pads) = (1, [0; 2])),
            false => case.with_axes(|axis| (axis.input, axis.kernel, axis.pads) = (2, 1, [0; 2])),
        };
        check_floats(&case, Algorithm::Auto.into(), Isa::best(), &[], &cuts);
    }
}

#[test]
fn a_region_needs_little_more_than_its_windows() {
    let conv = Conv::new(&[1.0_f32; 9], &[1, 1, 3, 3]).padding(1);
    let input = |conv: Conv, rows| {
        conv.plan(&[100, 50])
            .unwrap()
            .region(&[rows, 0..50])
            .unwrap()
            .input()
            .to_vec()
    };
    assert_eq!(input(conv.clone().strict(), 10..20), [9..21, 0..50]);
    assert_eq!(
        input(
            conv.clone().strict().padding_mode(PaddingMode::Reflect),
            0..20
        ),
        [0..21, 0..50]
    );
    assert_eq!(
        input(
            conv.clone().strict().padding_mode(PaddingMode::Circular),
            0..20
        ),
        [99..121, 0..50]
    );

    let plan = conv.plan_variant(&[100, 50], "winograd F(4x4)").unwrap();
    assert_eq!(plan.cut_steps(), [4, 4]);
    assert_eq!(plan.region(&[10..20, 4..8]).unwrap().input(), [7..21, 3..9]);
}

#[test]
fn wrong_regions_are_refused() {
    let plan = Conv::new(&[1.0_f32; 9], &[1, 1, 3, 3])
        .plan(&[6, 6])
        .unwrap();
    for ranges in [&[0..4, 0..5][..], &[2..2, 0..4], &[0..1, 0..1, 0..1], &[]] {
        assert!(
            plan.region(ranges)
                .unwrap_err()
                .to_string()
                .contains("[4, 4]")
        );
    }
    let error = plan
        .run_slab(
            0..1,
            Run::new(&[0.0; 72], &mut [0.0; 32]),
            &mut Workspace::new(),
        )
        .unwrap_err();
    assert!(error.to_string().contains("one image"));
}

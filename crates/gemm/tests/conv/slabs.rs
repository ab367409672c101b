//! The slabs that a plan lists.

use conv_gemm::{Algorithm, Conv, PaddingMode, Plan, Slab};

const BATCH: usize = 5;

fn plans() -> Vec<Plan> {
    let signal = Conv::new(&[1.0_f32; 2 * 31], &[2, 1, 31]);
    let image = Conv::new(&[1.0_f32; 4 * 4 * 9], &[4, 4, 3, 3]).padding(1);
    let volume = Conv::new(&[1.0_f32; 27], &[1, 1, 3, 3, 3]);
    let plans = [
        signal.clone().algorithm(Algorithm::Direct).plan(&[3000]),
        signal.algorithm(Algorithm::Fft).plan(&[3000]),
        image.clone().algorithm(Algorithm::Winograd).plan(&[45, 38]),
        image
            .clone()
            .padding_mode(PaddingMode::Circular)
            .plan(&[2, 700]),
        image.transposed().stride(2).plan(&[20, 17]),
        volume.stride(2).plan(&[21, 30, 25]),
    ];
    plans.map(Result::unwrap).into()
}

/// Fails unless each output of the batch lies in exactly one slab.
fn assert_cover(plan: &Plan, slabs: &[Slab]) {
    let size = plan.output_size();
    let mut counts = vec![0; BATCH * size.iter().product::<usize>()];
    for slab in slabs {
        let mut places: Vec<usize> = slab.images.clone().collect();
        for (range, side) in slab.outputs.iter().zip(size) {
            places = places
                .iter()
                .flat_map(|outer| range.clone().map(move |at| outer * side + at))
                .collect();
        }
        places.into_iter().for_each(|place| counts[place] += 1);
    }
    assert!(counts.iter().all(|&count| count == 1), "{}", plan.name());
}

#[test]
fn any_budget_covers_the_batch_once_and_cuts_only_where_that_is_cheap() {
    for plan in plans() {
        for bytes in [0, 3000, 20_000, 150_000, usize::MAX] {
            let slabs = plan
                .slabs_within(&plan.whole_images(0..BATCH), bytes)
                .unwrap();
            assert_cover(&plan, &slabs);
            for slab in &slabs {
                assert!(
                    slab.outputs
                        .iter()
                        .zip(plan.cut_steps())
                        .all(|(range, step)| range.start % step == 0)
                );
            }
        }
    }
}

#[test]
fn slabs_keep_to_a_budget_that_is_above_the_filters_reach_and_use_much_of_it() {
    for plan in plans()
        .into_iter()
        .filter(|plan| plan.algorithm() != Algorithm::Fft)
    {
        for bytes in [12_000, 20_000, 90_000] {
            let bytes_of = |slab: &Slab| {
                let region = plan.region(&slab.outputs).unwrap();
                4 * slab.images.len() * (region.plan().input_len() + region.plan().output_len())
            };
            let slabs = plan
                .slabs_within(&plan.whole_images(0..BATCH), bytes)
                .unwrap();
            let largest = slabs.iter().map(bytes_of).max().unwrap();
            assert!(
                (bytes / 3..=bytes).contains(&largest),
                "{largest} of {bytes} by {}",
                plan.name()
            );
        }
    }
}

#[test]
fn shares_of_the_bands_cover_the_batch_once_and_can_be_cut_further() {
    for plan in plans() {
        let bands = BATCH * plan.bands();
        for shares in [1, 2, 3, 7, 64] {
            let mut slabs = Vec::new();
            for share in 0..shares {
                let own = plan.slabs_of_bands(share * bands / shares..(share + 1) * bands / shares);
                assert!(own.len() <= 3);
                slabs.extend(
                    own.iter()
                        .flat_map(|slab| plan.slabs_within(slab, 8000).unwrap()),
                );
            }
            assert_cover(&plan, &slabs);
        }
    }
}

#[test]
fn a_box_outside_the_output_is_refused() {
    let plan = &plans()[2];
    for outputs in [vec![], vec![0..46, 0..38], vec![3..3, 0..38]] {
        let error = plan
            .slabs_within(
                &Slab {
                    images: 0..1,
                    outputs,
                },
                1000,
            )
            .unwrap_err();
        assert!(error.to_string().contains("[45, 38]"), "{error}");
    }
}

#[test]
fn padding_on_one_side_does_not_hide_the_halo() {
    let conv = Conv::new(&[1.0_f32; 401], &[1, 1, 401]).strict();
    let plan = conv.padding(vec![400, 0]).plan(&[1001]).unwrap();
    for slab in plan.slabs_within(&plan.whole_images(0..1), 4008).unwrap() {
        let region = plan.region(&slab.outputs).unwrap();
        assert!(
            4 * (region.plan().input_len() + region.plan().output_len()) <= 4008,
            "{slab:?}"
        );
    }
}

#[test]
fn a_slab_that_starts_within_a_tile_is_still_cut_between_tiles() {
    let plan = &plans()[2];
    let step = plan.cut_steps()[0];
    let slabs = plan
        .slabs_within(
            &Slab {
                images: 0..1,
                outputs: vec![1..45, 0..38],
            },
            12_000,
        )
        .unwrap();
    assert!(step > 1 && slabs.len() > 2);
    assert!(
        slabs
            .iter()
            .all(|slab| slab.outputs[0].start == 1 || slab.outputs[0].start % step == 0)
    );
}

#[test]
fn too_many_slabs_are_refused() {
    let plan = Conv::new(&[1.0_f32], &[1, 1, 1, 1])
        .plan(&[40_000, 40_000])
        .unwrap();
    for (images, bytes) in [(1, 0), (usize::MAX, 1 << 30)] {
        let error = plan
            .slabs_within(&plan.whole_images(0..images), bytes)
            .unwrap_err();
        assert!(
            error.to_string().contains("the limit is 16777216"),
            "{error}"
        );
    }
}

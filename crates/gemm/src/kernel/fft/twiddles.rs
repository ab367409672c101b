//! The passes of a transform, with their twiddles.

use std::f64::consts::TAU;

/// `exp(2 pi i power / points)`, by a series, because `sin` and `cos` may differ in their last bit between hosts.
fn root(power: usize, points: usize) -> [f64; 2] {
    let (quarters, rest) = (4 * power / points, 4 * power % points);
    let angle = TAU / 4.0 * rest as f64 / points as f64;
    let step = |[re, im]: [f64; 2], term: u32| [1.0 - im * angle / f64::from(term), re * angle / f64::from(term)];
    (0..quarters % 4).fold((1..24).rev().fold([1.0, 0.0], step), |[re, im], _| [-im, re])
}

fn product([a, b]: [f64; 2], [c, d]: [f64; 2]) -> [f64; 2] {
    [a * c - b * d, a * d + b * c]
}

/// The radices of few passes over so many points, which have no prime factor above 5.
pub fn radices(mut points: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        // A pass of 2 would cost nearly as much as one of 4.
        let leaves_two = |radix: usize| points / radix == 2 || points / radix == 10;
        let radix = [8, 6, 5, 4, 3, 2]
            .into_iter()
            .find(|&radix| points.is_multiple_of(radix) && (radix <= 5 || !leaves_two(radix)))?;
        points /= radix;
        Some(radix)
    })
}

#[derive(Debug)]
pub(super) struct Pass {
    pub radix: usize,
    /// The blocks in one transform, and the points between the inputs of a butterfly.
    pub blocks: usize,
    pub span: usize,
    /// The blocks after which the twiddles repeat, and `radix - 1` twiddles for each.
    pub period: usize,
    pub twiddles: Vec<[f32; 2]>,
    pub all_ones: bool,
}

/// The passes of a transform of `points` points.
#[derive(Debug)]
pub struct Passes {
    pub(super) list: Vec<Pass>,
    points: usize,
}

impl Passes {
    /// For a row-major box of complex points. With `right_angle`, they are real data along the first axis.
    pub fn new(sizes: &[usize], right_angle: bool) -> Passes {
        let (points, mut blocks, mut list) = (sizes.iter().product::<usize>(), 1, Vec::new());
        for (axis, &size) in sizes.iter().enumerate() {
            // Each block's `c`, in steps of which `turn` make a full circle. Two short tables give all their roots.
            let (turn, mut angles) = (4 * size, vec![if right_angle && axis == 0 { size } else { 0 }]);
            let fine: Vec<_> = (0..=turn.isqrt()).map(|power| root(power, turn)).collect();
            let coarse: Vec<_> = (0..turn).step_by(fine.len()).map(|power| root(power, turn)).collect();
            for radix in radices(size) {
                let powers = |&angle: &usize| {
                    let first = product(coarse[angle / radix / fine.len()], fine[angle / radix % fine.len()]);
                    std::iter::successors(Some(first), move |&power| Some(product(power, first))).take(radix - 1)
                };
                let twiddles = angles.iter().flat_map(powers);
                let twiddles = twiddles.map(|twiddle| twiddle.map(|part| part as f32)).collect();
                list.push(Pass {
                    radix,
                    blocks,
                    span: points / blocks / radix,
                    period: angles.len(),
                    twiddles,
                    all_ones: angles == [0],
                });
                let roots =
                    |&angle: &usize| (0..radix).map(move |index| (angle / radix + turn - index * turn / radix) % turn);
                (angles, blocks) = (angles.iter().flat_map(roots).collect(), blocks * radix);
            }
        }
        assert!(blocks == points, "a size has a prime factor above 5");
        Passes { list, points }
    }

    /// Takes the last passes of a single axis off, as far as they stay within `most` consecutive points, and at least
    /// one. They become the transform of such a *part*.
    pub fn split_off(&mut self, most: usize) -> Passes {
        let first = self.list.iter().position(|pass| pass.radix * pass.span <= most).unwrap_or(self.list.len() - 1);
        let mut list = self.list.split_off(first);
        let parts = list[0].blocks;
        list.iter_mut().for_each(|pass| pass.blocks /= parts);
        Passes { list, points: self.points / parts }
    }

    pub fn points(&self) -> usize {
        self.points
    }

    pub fn bytes(&self) -> usize {
        self.list.iter().map(|pass| size_of_val(&pass.twiddles[..])).sum()
    }
}

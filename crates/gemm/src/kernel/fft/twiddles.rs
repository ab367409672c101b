//! The passes of a transform, with their twiddles.

use std::f64::consts::TAU;

use conv_pack::cpu::Real;

/// `exp(i angle) - 1` for an angle of at most an eighth of a turn. This sums a series, because
/// `sin` and `cos` may differ in their last bit between hosts.
fn turn_less_one(angle: f64) -> [f64; 2] {
    const LAST_TERM: u32 = 19;
    let step = |[re, im]: [f64; 2], term: u32| {
        [
            -im * angle / f64::from(term),
            (1.0 + re) * angle / f64::from(term),
        ]
    };
    (1..=LAST_TERM).rev().fold([0.0; 2], step)
}

/// The roots of unity of one order, each within about a rounding of f64. Two short tables give them
/// all.
struct Roots {
    /// The roots at every `fine.len()` powers.
    coarse: Vec<[f64; 2]>,
    /// The first roots, each less 1, so that a product with a coarse root adds hardly any error.
    /// The length is a power of two.
    fine: Vec<[f64; 2]>,
}

impl Roots {
    fn new(order: usize) -> Roots {
        let root = |power: usize| {
            let quarters = (8 * power + order) / (2 * order);
            let rest = (4 * power) as f64 - (quarters * order) as f64;
            let [re, im] = turn_less_one(TAU / 4.0 * rest / order as f64);
            (0..quarters % 4).fold([1.0 + re, im], |[re, im], _| [-im, re])
        };
        let step = (order / 16).isqrt().next_power_of_two();
        Roots {
            coarse: (0..order).step_by(step).map(root).collect(),
            fine: (0..step)
                .map(|power| turn_less_one(TAU * power as f64 / order as f64))
                .collect(),
        }
    }

    /// `exp(2 pi i power / order)`.
    #[inline]
    fn get(&self, power: usize) -> [f64; 2] {
        let [a, b] = self.coarse[power >> self.fine.len().trailing_zeros()];
        let [c, d] = self.fine[power & (self.fine.len() - 1)];
        [a + (a * c - b * d), b + (a * d + b * c)]
    }
}

/// The radices of few passes over `points` points, a number that has no prime factor above 5.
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
pub(super) struct Pass<T> {
    pub radix: usize,
    /// The blocks in one transform.
    pub blocks: usize,
    /// The points between the inputs of a butterfly.
    pub span: usize,
    /// The blocks after which the twiddles repeat.
    pub period: usize,
    /// `radix - 1` twiddles for each block of a period.
    pub twiddles: Vec<[T; 2]>,
    pub all_ones: bool,
}

/// The passes of a transform of `points` points.
#[derive(Debug)]
pub struct Passes<T> {
    pub(super) list: Vec<Pass<T>>,
    points: usize,
}

impl<T: Real> Passes<T> {
    /// The passes for a row-major box of complex points. With `right_angle`, the points hold real
    /// data along the first axis.
    pub fn new(sizes: &[usize], right_angle: bool) -> Passes<T> {
        let points = sizes.iter().product::<usize>();
        let mut blocks = 1;
        let mut list = Vec::new();
        for (axis, &size) in sizes.iter().enumerate() {
            // Each block's `c`, in steps of which `turn` make a full circle.
            let turn = 4 * size;
            let mut angles = vec![if right_angle && axis == 0 { size } else { 0 }];
            let roots = Roots::new(turn);
            for radix in radices(size) {
                let mut twiddles = Vec::with_capacity(angles.len() * (radix - 1));
                for first in angles.iter().map(|angle| angle / radix) {
                    twiddles
                        .extend((1..radix).map(|power| roots.get(first * power).map(T::nearest)));
                }
                list.push(Pass {
                    radix,
                    blocks,
                    span: points / blocks / radix,
                    period: angles.len(),
                    twiddles,
                    all_ones: angles == [0],
                });
                // The angles after the last pass would be the frequencies, which nothing needs.
                blocks *= radix;
                let last = angles.len() * radix == size;
                let parts = |&angle: &usize| {
                    (0..radix)
                        .map(move |index| (angle / radix + turn - index * turn / radix) % turn)
                };
                angles = angles.iter().filter(|_| !last).flat_map(parts).collect();
            }
        }
        assert!(blocks == points, "a size has a prime factor above 5");
        Passes { list, points }
    }

    /// Takes the last passes of a single axis off, as far as they stay within `most` consecutive
    /// points, and at least one. They become the transform of such a *part*.
    pub fn split_off(&mut self, most: usize) -> Passes<T> {
        let first = self
            .list
            .iter()
            .position(|pass| pass.radix * pass.span <= most)
            .unwrap_or(self.list.len() - 1);
        let mut list = self.list.split_off(first);
        let parts = list[0].blocks;
        list.iter_mut().for_each(|pass| pass.blocks /= parts);
        Passes {
            list,
            points: self.points / parts,
        }
    }

    pub fn points(&self) -> usize {
        self.points
    }

    pub fn bytes(&self) -> usize {
        self.list
            .iter()
            .map(|pass| size_of_val(&pass.twiddles[..]))
            .sum()
    }
}

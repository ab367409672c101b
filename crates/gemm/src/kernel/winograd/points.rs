//! The tables of Winograd's minimal filtering, F(m, r), for tiles of `m + r - 1` inputs along an
//! axis.
//!
//! A tile size is nothing but its interpolation points: 0, then pairs of `p` and `-p`, then
//! infinity. They serve any number of taps. A size of 1 is no transform.
//!
//! Integers cannot divide while they interpolate. They compute a whole multiple of each output,
//! modulo 2^32, and divide at the end.

/// The tiles of one size, in floats or in exact integers.
#[derive(Clone, Copy, Debug)]
pub struct Points {
    /// The positive points.
    pub pairs: &'static [f32],
    /// What the inverse multiplies by at 0, at each pair and at infinity: the part of `multiple`
    /// that would not fit the weights' 16 bits.
    pub gains: &'static [f32],
    /// How many times too large the outputs come out.
    pub multiple: u32,
}

/// How many times larger a transform can make its operands.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub inputs: f64,
    pub weights: f64,
}

impl Points {
    pub const fn of(size: usize, exact: bool) -> Points {
        match (size, exact) {
            (1, _) => Points {
                pairs: &[],
                gains: &[1.0; 2],
                multiple: 1,
            },
            (4, false) => Points {
                pairs: &[1.0],
                gains: &[1.0; 3],
                multiple: 1,
            },
            // These points err two to four times less than the usual 1 and 2.
            (6, false) => Points {
                pairs: &[0.625, 1.5],
                gains: &[1.0; 4],
                multiple: 1,
            },
            (8, false) => Points {
                pairs: &[0.5, 1.0, 2.0],
                gains: &[1.0; 5],
                multiple: 1,
            },
            (4, true) => Points {
                pairs: &[1.0],
                gains: &[1.0; 3],
                multiple: 2,
            },
            (6, true) => Points {
                pairs: &[1.0, 2.0],
                gains: &[1.0, 4.0, 1.0, 8.0],
                multiple: 24,
            },
            _ => panic!("no such tile"),
        }
    }

    /// Row `j` has the coefficients in `y` of the product of `y - p^2` over all pairs but `j`. All
    /// are exact in f32.
    pub const fn polynomials(self) -> [[f32; 4]; 4] {
        let mut rows = [[1.0, 0.0, 0.0, 0.0]; 4];
        let mut row = 0;
        while row < 4 {
            let mut pair = 0;
            while pair < self.pairs.len() {
                let [a, b, c, d] = rows[row];
                let square = self.pairs[pair] * self.pairs[pair];
                if pair != row {
                    rows[row] = [-square * a, a - square * b, b - square * c, c - square * d];
                }
                pair += 1;
            }
            row += 1;
        }
        rows
    }

    /// All interpolation points but infinity.
    fn finite(self) -> impl Iterator<Item = f64> + Clone {
        std::iter::once(0.0).chain(
            self.pairs
                .iter()
                .flat_map(|&point| [f64::from(point), f64::from(-point)]),
        )
    }

    /// The transform of the weights: for each position, the factor of each tap.
    pub fn basis(self, taps: usize) -> Vec<Vec<f64>> {
        let row = |point: f64| {
            let scale: f64 = self
                .finite()
                .filter(|&other| other != point)
                .map(|other| point - other)
                .product();
            (
                std::iter::successors(Some(1.0), |power| Some(power * point))
                    .take(taps)
                    .collect(),
                scale,
            )
        };
        let last_tap: Vec<f64> = (0..taps).map(|tap| f64::from(tap + 1 == taps)).collect();
        let rows = self
            .finite()
            .map(row)
            .chain((!self.pairs.is_empty()).then_some((last_tap, 1.0)))
            .enumerate();
        rows.map(|(index, (powers, scale))| {
            let gain = f64::from(self.gains[index.div_ceil(2)]);
            powers
                .into_iter()
                .map(|power| power * f64::from(self.multiple) / (scale * gain))
                .collect()
        })
        .collect()
    }

    /// For each position, the sum of some function of the factors of its inputs.
    fn input_factors(self, function: fn(f64) -> f64) -> impl Iterator<Item = f64> {
        let rows = self.polynomials();
        let count = self.pairs.len();
        let sum = move |row: usize, scale: f32| -> f64 {
            rows[row]
                .iter()
                .map(|&factor| function((scale * factor).into()))
                .sum()
        };
        let pairs =
            (0..count).flat_map(move |pair| [sum(pair, 1.0) + sum(pair, self.pairs[pair]); 2]);
        std::iter::once(sum(count, 1.0))
            .chain(pairs)
            .chain([sum(count, 1.0)])
    }

    /// For each position, how many times larger independent inputs come out.
    pub fn noise_gains(self) -> Vec<f64> {
        let positions = if self.pairs.is_empty() {
            1
        } else {
            2 * self.pairs.len() + 2
        };
        self.input_factors(|factor| factor * factor)
            .take(positions)
            .map(f64::sqrt)
            .collect()
    }

    pub fn growth(self, taps: usize) -> Growth {
        let weights = self
            .basis(taps)
            .into_iter()
            .map(|factors| factors.into_iter().map(f64::abs).sum());
        Growth {
            inputs: self.input_factors(f64::abs).fold(0.0, f64::max),
            weights: weights.fold(0.0, f64::max),
        }
    }

    /// How many times larger independent rounding errors of the products come out, at the worst
    /// output and tap.
    pub fn error_gain(self, taps: usize) -> f64 {
        let basis = self.basis(taps);
        let inputs = self
            .input_factors(|factor| factor * factor)
            .collect::<Vec<_>>();
        let mut reach: Vec<f64> = self.finite().map(|_| 1.0).collect();
        let mut worst: f64 = 0.0;
        for later_outputs in (0..=basis.len() - taps).rev() {
            for tap in 0..taps {
                let factors = reach
                    .iter()
                    .copied()
                    .chain([f64::from(later_outputs == 0)])
                    .zip(&basis);
                let squares = factors
                    .map(|(reach, basis)| reach * basis[tap])
                    .map(|factor| factor * factor);
                worst = worst.max(
                    squares
                        .zip(&inputs)
                        .map(|(square, inputs)| square * inputs)
                        .sum(),
                );
            }
            reach
                .iter_mut()
                .zip(self.finite())
                .for_each(|(reach, point)| *reach *= point);
        }
        worst.sqrt()
    }
}

/// Undoes a multiple: a factor that cancels its odd part modulo 2^32, and a shift for the rest.
#[derive(Clone, Copy, Debug)]
pub struct Division {
    pub factor: i32,
    pub shift: u32,
}

impl Division {
    pub fn by(multiple: u32) -> Division {
        let shift = multiple.trailing_zeros();
        // The order of any odd number divides 2^30.
        Division {
            factor: (multiple >> shift).wrapping_pow((1 << 30) - 1) as i32,
            shift,
        }
    }

    /// The outputs are exact while their magnitude stays below this bound.
    pub fn exact_below(self) -> i64 {
        1 << (31 - self.shift)
    }
}

//! The tables of Winograd's minimal filtering, F(m, 3), for tiles of `m + 2` inputs.
//!
//! A tile size is nothing but its interpolation points: 0, then pairs of `p` and `-p`, then infinity.
//!
//! Integers cannot divide while they interpolate. They compute a whole multiple of each output, modulo 2^32, and divide
//! at the end. Transformed inputs grow to at most 100 * 255 and weights to 49 * 255, so both fit i16.

/// The tiles of one size, in floats or in exact integers.
#[derive(Clone, Copy, Debug)]
pub struct Points {
    /// The positive points.
    pub pairs: &'static [f32],
    /// What the inverse multiplies by at 0, at each pair and at infinity: the part of `multiple` that would not fit the
    /// weights' 16 bits.
    pub gains: &'static [f32],
    /// How many times too large the outputs come out, along each axis.
    multiple: u32,
}

impl Points {
    pub const fn of(size: usize, exact: bool) -> Points {
        let (pairs, gains, multiple): (&[f32], &[f32], u32) = match (size, exact) {
            (4, false) => (&[1.0], &[1.0; 3], 1),
            // These err two to four times less than the usual 1 and 2.
            (6, false) => (&[0.625, 1.5], &[1.0; 4], 1),
            (8, false) => (&[0.5, 1.0, 2.0], &[1.0; 5], 1),
            (4, true) => (&[1.0], &[1.0; 3], 2),
            (6, true) => (&[1.0, 2.0], &[1.0, 4.0, 1.0, 8.0], 24),
            _ => panic!("no such tile"),
        };
        Points { pairs, gains, multiple }
    }

    /// Row `j` has the coefficients in `y` of the product of `y - p^2` over all pairs but `j`. All are exact in f32.
    pub const fn polynomials(self) -> [[f32; 4]; 4] {
        let (mut rows, mut row) = ([[1.0, 0.0, 0.0, 0.0]; 4], 0);
        while row < 4 {
            let mut pair = 0;
            while pair < self.pairs.len() {
                let ([a, b, c, d], square) = (rows[row], self.pairs[pair] * self.pairs[pair]);
                if pair != row {
                    rows[row] = [-square * a, a - square * b, b - square * c, c - square * d];
                }
                pair += 1;
            }
            row += 1;
        }
        rows
    }

    /// The transform of the weights along one axis: for each position, the factor of each tap.
    pub fn basis(self) -> Vec<[f64; 3]> {
        let pairs = self.pairs.iter().flat_map(|&point| [f64::from(point), f64::from(-point)]);
        let finite: Vec<f64> = std::iter::once(0.0).chain(pairs).collect();
        let row = |&point: &f64| {
            let scale: f64 = finite.iter().filter(|&&other| other != point).map(|other| point - other).product();
            ([1.0, point, point * point], scale)
        };
        let rows = finite.iter().map(row).chain([([0.0, 0.0, 1.0], 1.0)]).enumerate();
        rows.map(|(index, (powers, scale))| {
            let gain = f64::from(self.gains[index.div_ceil(2)]);
            powers.map(|power| power * f64::from(self.multiple) / (scale * gain))
        })
        .collect()
    }

    /// Undoes the multiple of both axes: a factor that cancels its odd part modulo 2^32, and a shift for the rest.
    pub const fn division(self) -> (i32, u32) {
        let shift = 2 * self.multiple.trailing_zeros();
        // The order of any odd number divides 2^30.
        (((self.multiple * self.multiple) >> shift).wrapping_pow((1 << 30) - 1) as i32, shift)
    }

    /// Integer outputs are exact while their magnitude stays below this.
    pub fn exact_below(self) -> i64 {
        1 << (31 - self.division().1)
    }
}

//! Turns each image from channels first to channels last, or back.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use conv_gemm::{Result, Work, Workspace};
use conv_pack::cpu::{Cpu, MAX_LANES, Routine, Simd};

use super::numbers::Real;
use super::view::{CYCLES_PER_ELEMENT, Operator, Storages, View};

/// So many rows of the input are read together, which keeps their cache lines until they are used
/// up.
const ROWS_TOGETHER: usize = 64;
/// So many columns of the input fill a cache line.
const COLUMNS_TOGETHER: usize = 16;
/// Transposing an element takes as long as reading or writing this many.
const ACCESSES_PER_ELEMENT: f64 = 3.0;

/// Each image of the input is a matrix, whose columns become the rows of the output. The output
/// fills its storage.
pub struct Transpose<R> {
    input: View,
    rows: usize,
    columns: usize,
    /// The elements from one row of the input to the next.
    pitch: usize,
    real: PhantomData<R>,
}

impl<R: Real> Transpose<R> {
    pub fn to_pixels(input: View) -> Self {
        Transpose {
            input,
            rows: input.channels,
            columns: input.pixels,
            pitch: input.pixels,
            real: PhantomData,
        }
    }

    pub fn to_planes(input: View) -> Self {
        Transpose {
            input,
            rows: input.pixels,
            columns: input.channels,
            pitch: input.pitch,
            real: PhantomData,
        }
    }
}

impl<R: Real> Operator for Transpose<R> {
    fn run(&self, storages: Storages<'_>, workspace: &mut Workspace) -> Result<()> {
        let input = self.input.elements::<R>(storages.operands[0]);
        let unit_len = match self.columns {
            // A few columns, such as the colours of a picture, would keep only as many threads
            // busy.
            ..COLUMNS_TOGETHER => 1,
            // Tasks that shared the cache lines of some columns would each read all of the input.
            columns if columns.is_multiple_of(COLUMNS_TOGETHER) => COLUMNS_TOGETHER * self.rows,
            _ => self.rows,
        };
        let cycles = ACCESSES_PER_ELEMENT * self.input.len() as f64 * CYCLES_PER_ELEMENT;
        workspace.spread(
            storages.output,
            Work::new(unit_len * size_of::<R>(), cycles),
            &|stretch| {
                let mut rest: &mut [R] = cast_slice_mut(stretch.output);
                let mut done = stretch.units.start * unit_len;
                while !rest.is_empty() {
                    let row = done % self.rows;
                    let column = done / self.rows % self.columns;
                    let image = done / self.rows / self.columns;
                    // These are whole columns, or a part of one.
                    let rows = (self.rows - row).min(rest.len());
                    let count = if rows == self.rows {
                        (self.columns - column).min(rest.len() / rows)
                    } else {
                        1
                    };
                    let output = rest
                        .split_off_mut(..count * rows)
                        .expect("the columns lie in the stretch");
                    let input = &input[(image * self.rows + row) * self.pitch + column..];
                    Cpu::best().with_words::<R>().run(Columns {
                        input,
                        pitch: self.pitch,
                        rows,
                        output,
                    });
                    done += count * rows;
                }
            },
        )
    }
}

/// As many columns of a matrix as `output` has room for.
struct Columns<'a, R> {
    input: &'a [R],
    pitch: usize,
    rows: usize,
    output: &'a mut [R],
}

impl<R: Real> Columns<'_, R> {
    #[inline(always)]
    fn one_by_one(&mut self, rows: Range<usize>, columns: Range<usize>) {
        let Columns { input, pitch, .. } = *self;
        // The longer side makes the inner loop.
        if rows.len() < columns.len() {
            for row in rows {
                let targets = self.output[columns.start * self.rows + row..]
                    .iter_mut()
                    .step_by(self.rows);
                targets
                    .zip(&input[row * pitch..][columns.clone()])
                    .for_each(|(to, from)| *to = *from);
            }
        } else {
            for column in columns {
                let sources = input[rows.start * pitch + column..].iter().step_by(pitch);
                self.output[column * self.rows..][rows.clone()]
                    .iter_mut()
                    .zip(sources)
                    .for_each(|(to, from)| *to = *from);
            }
        }
    }

    #[inline(always)]
    fn square<S: Simd<Real = R>>(&mut self, simd: S, row: usize, column: usize) {
        let mut vectors = [simd.zero(); MAX_LANES];
        for (line, vector) in vectors[..S::LANES].iter_mut().enumerate() {
            *vector = simd.load(&self.input[(row + line) * self.pitch + column..][..S::LANES]);
        }
        simd.transpose(&mut vectors);
        for (line, vector) in vectors[..S::LANES].iter().enumerate() {
            simd.store(
                &mut self.output[(column + line) * self.rows + row..][..S::LANES],
                *vector,
            );
        }
    }
}

impl<R: Real> Routine for Columns<'_, R> {
    type Real = R;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = R>>(mut self, simd: S) {
        let rows = self.rows;
        let columns = self.output.len() / rows;
        if rows == 3 {
            // The planes of a colour image, which the compiler can weave in vectors.
            let [red, green, blue] =
                [0, 1, 2].map(|row| &self.input[row * self.pitch..][..columns]);
            for (pixel, ((&red, &green), &blue)) in self
                .output
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(red.iter().zip(green).zip(blue))
            {
                *pixel = [red, green, blue];
            }
            return;
        }
        if rows < S::LANES || columns < S::LANES {
            // A part of about this many elements stays in the first cache.
            const PART_LEN: usize = 2048;
            let part_rows = PART_LEN / columns.min(S::LANES);
            let part_columns = PART_LEN / rows.min(S::LANES);
            for row in (0..rows).step_by(part_rows) {
                for column in (0..columns).step_by(part_columns) {
                    self.one_by_one(
                        row..rows.min(row + part_rows),
                        column..columns.min(column + part_columns),
                    );
                }
            }
            return;
        }
        // The last square along each axis overlaps the one before it.
        for first_row in (0..rows).step_by(ROWS_TOGETHER) {
            for column in (0..columns).step_by(S::LANES) {
                for row in (first_row..rows.min(first_row + ROWS_TOGETHER)).step_by(S::LANES) {
                    self.square(
                        simd,
                        row.min(rows - S::LANES),
                        column.min(columns - S::LANES),
                    );
                }
            }
        }
    }
}

//! Adds the products of a line of pixels with a line of taps into their outputs.

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Real, Routine, Simd};

use super::bounds::{assert_holds, whole_words};

/// Each pixel of the sums gets, one after another, tap `t` of the pixel that lies `t` further on in the products.
#[derive(Clone, Copy)]
pub struct DiagonalSums {
    pub cpu: Cpu,
    pub is_integer: bool,
    pub pixels: usize,
    pub taps: usize,
    /// The words of a tap. They are rounded up to vectors, whose spare lanes get any value.
    pub filters: usize,
    /// The words from pixel to pixel in the products.
    pub product_pitch: usize,
    /// The words from pixel to pixel in the sums.
    pub sum_pitch: usize,
}

impl DiagonalSums {
    /// Of floats, only the bits count that are set in the `masks`, which lie as one pixel's products do.
    pub fn add(&self, products: &[u8], masks: Option<&[u8]>, sums: &mut [u8]) {
        let DiagonalSums { cpu, pixels, taps, filters, product_pitch, sum_pitch, .. } = *self;
        let (width, diagonal) = (filters.next_multiple_of(cpu.lanes), product_pitch.saturating_add(filters));
        assert_holds(whole_words(products, cpu.word_bytes), [pixels, taps], [product_pitch, diagonal], width);
        assert_holds(whole_words(sums, cpu.word_bytes), [pixels], [sum_pitch], width);
        if let Some(masks) = masks {
            assert_holds(whole_words(masks, cpu.word_bytes), [taps], [filters], width);
        }
        let (products, masks, sums) = (Cursor::from(products), masks.map(Cursor::from), CursorMut::from(sums));
        match cpu.has_doubles() {
            true => cpu.run(Add::<f64, false>(self, products.cast(), masks.map(Cursor::cast), sums.cast())),
            false if self.is_integer => {
                cpu.run(Add::<f32, true>(self, products.cast(), masks.map(Cursor::cast), sums.cast()))
            }
            false => cpu.run(Add::<f32, false>(self, products.cast(), masks.map(Cursor::cast), sums.cast())),
        }
    }
}

struct Add<'a, T, const INTEGER: bool>(&'a DiagonalSums, Cursor<'a, T>, Option<Cursor<'a, T>>, CursorMut<'a, T>);

impl<T: Real, const INTEGER: bool> Routine for Add<'_, T, INTEGER> {
    type Real = T;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        let DiagonalSums { pixels, taps, filters, product_pitch, sum_pitch, .. } = *self.0;
        for first in (0..filters).step_by(S::LANES) {
            for pixel in 0..pixels {
                let (mut from, to) =
                    (self.1.skip(pixel * product_pitch + first), self.3.skip(pixel * sum_pitch + first));
                // SAFETY: the slices were checked for every pixel, tap and vector.
                unsafe {
                    let mut sum = to.load(simd);
                    for tap in 0..taps {
                        let product = from.load(simd);
                        sum = match self.2 {
                            _ if INTEGER => simd.add_i32(sum, product),
                            Some(masks) => {
                                simd.add(sum, simd.and(product, masks.skip(tap * filters + first).load(simd)))
                            }
                            None => simd.add(sum, product),
                        };
                        from = from.step(product_pitch + filters);
                    }
                    to.write(sum);
                }
            }
        }
    }
}

//! Adds the products of a line of pixels with a line of taps into their outputs.

use conv_pack::cpu::{Cpu, Cursor, CursorMut, Real, Routine, Simd};

use super::bounds::{assert_holds, whole_words};

/// Each pixel of the sums gets, one after another, tap `t` of the pixel that lies `t` further on in
/// the products.
#[derive(Clone, Copy)]
pub struct DiagonalSums {
    pub cpu: Cpu,
    pub is_integer: bool,
    pub pixels: usize,
    pub taps: usize,
    /// The words of a tap, which the kernel rounds up to vectors, whose spare lanes get any value.
    pub filters: usize,
    /// The words from pixel to pixel in the products.
    pub product_pitch: usize,
    /// The words from pixel to pixel in the sums.
    pub sum_pitch: usize,
}

impl DiagonalSums {
    /// Adds the products into the sums. A product of floats keeps only the bits that are set in
    /// `masks`, which are laid out as one pixel's products are.
    pub fn add(&self, products: &[u8], masks: Option<&[u8]>, sums: &mut [u8]) {
        let DiagonalSums {
            cpu,
            pixels,
            taps,
            filters,
            product_pitch,
            sum_pitch,
            ..
        } = *self;
        let width = filters.next_multiple_of(cpu.lanes);
        let diagonal = product_pitch.saturating_add(filters);
        assert_holds(
            whole_words(products, cpu.word_bytes),
            [pixels, taps],
            [product_pitch, diagonal],
            width,
        );
        assert_holds(
            whole_words(sums, cpu.word_bytes),
            [pixels],
            [sum_pitch],
            width,
        );
        if let Some(masks) = masks {
            assert_holds(whole_words(masks, cpu.word_bytes), [taps], [filters], width);
        }
        match cpu.has_doubles() {
            true => cpu.run(Add::<f64, false>::new(self, products, masks, sums)),
            false if self.is_integer => cpu.run(Add::<f32, true>::new(self, products, masks, sums)),
            false => cpu.run(Add::<f32, false>::new(self, products, masks, sums)),
        }
    }
}

/// The arguments of [`DiagonalSums::add`], checked.
struct Add<'a, T, const INTEGER: bool> {
    shape: &'a DiagonalSums,
    products: Cursor<'a, T>,
    masks: Option<Cursor<'a, T>>,
    sums: CursorMut<'a, T>,
}

impl<'a, T: Real, const INTEGER: bool> Add<'a, T, INTEGER> {
    #[inline(always)]
    fn new(
        shape: &'a DiagonalSums,
        products: &'a [u8],
        masks: Option<&'a [u8]>,
        sums: &'a mut [u8],
    ) -> Self {
        let masks = masks.map(|masks| Cursor::from(masks).cast());
        Add {
            shape,
            products: Cursor::from(products).cast(),
            masks,
            sums: CursorMut::from(sums).cast(),
        }
    }
}

impl<T: Real, const INTEGER: bool> Routine for Add<'_, T, INTEGER> {
    type Real = T;
    type Output = ();
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd<Real = T>>(self, simd: S) {
        let DiagonalSums {
            pixels,
            taps,
            filters,
            product_pitch,
            sum_pitch,
            ..
        } = *self.shape;
        for first in (0..filters).step_by(S::LANES) {
            for pixel in 0..pixels {
                let mut from = self.products.skip(pixel * product_pitch + first);
                let to = self.sums.skip(pixel * sum_pitch + first);
                // SAFETY: the slices were checked for every pixel, tap and vector.
                unsafe {
                    let mut sum = to.load(simd);
                    for tap in 0..taps {
                        let product = from.load(simd);
                        sum = match self.masks {
                            _ if INTEGER => simd.add_i32(sum, product),
                            Some(masks) => simd.add(
                                sum,
                                simd.and(product, masks.skip(tap * filters + first).load(simd)),
                            ),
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

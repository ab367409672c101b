//! Complex FFTs of any length with the factors 2, 3 and 5. The lanes hold separate transforms, so
//! nothing is shuffled.
//!
//! A transform is a list of *passes*, seen as Bernstein does: a block of points is a polynomial
//! modulo `x^n - c`, and a pass splits it into its remainders modulo `x^(n / radix)` less each root
//! of `c`. So the twiddles are constant within a block, every pass works in place, and several axes
//! are just more passes. The frequencies come out in an order of their own, which a convolution
//! never needs to know.
//!
//! Real data needs no pass of its own. Modulo `x^n - i`, the first half of `2n` real points is the
//! real part and the second half the imaginary one. This is Crandall's right-angle convolution.

mod butterfly;
mod passes;
mod product;
mod twiddles;

pub use passes::{Fft, Points};
pub use product::LaneProduct;
pub use twiddles::{Passes, radices};

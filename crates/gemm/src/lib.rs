//! Convolution on a packed matrix product.

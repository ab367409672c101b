//! Convolution geometry and packing.

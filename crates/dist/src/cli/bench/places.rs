//! Where an element of a tensor lies, and which elements are compared if not all can be.

use conv_gemm::Layout;
use fastrand::Rng;

/// An element of a tensor. Axes that the problem lacks come first, and have one position.
#[derive(Clone, Copy)]
pub struct Place {
    pub image: usize,
    pub channel: usize,
    pub position: [usize; 3],
}

/// The sizes of a tensor, and its order in memory.
pub struct Shape {
    channels: usize,
    size: [usize; 3],
    pub channel_stride: usize,
    pixel_stride: usize,
}

impl Shape {
    pub fn new(layout: Layout, channels: usize, size: &[usize]) -> Self {
        let (channel_stride, pixel_stride) = if layout == Layout::Nhwc {
            (1, channels)
        } else {
            (size.iter().product(), 1)
        };
        Self {
            channels,
            size: three_axes(size, 1),
            channel_stride,
            pixel_stride,
        }
    }

    fn pixels(&self) -> usize {
        self.size.iter().product()
    }

    pub fn index(
        &self,
        Place {
            image,
            channel,
            position: [d, h, w],
        }: Place,
    ) -> usize {
        let pixel = (d * self.size[1] + h) * self.size[2] + w;
        image * self.channels * self.pixels()
            + channel * self.channel_stride
            + pixel * self.pixel_stride
    }

    pub fn place(&self, index: usize) -> Place {
        let [_, height, width] = self.size;
        let pixel = index / self.pixel_stride % self.pixels();
        Place {
            image: index / (self.channels * self.pixels()),
            channel: index / self.channel_stride % self.channels,
            position: [
                pixel / (height * width),
                pixel / width % height,
                pixel % width,
            ],
        }
    }

    /// The sample starts with the corners, edges and faces of each image and with each channel, and
    /// goes on at random, with a liking for borders.
    pub fn sampled(&self, batch: usize, draw: usize) -> Place {
        let mut rng = Rng::with_seed(draw as u64).fork();
        let systematic = draw < batch * REGIONS;
        let position = std::array::from_fn(|axis| {
            match if systematic {
                draw / 3usize.pow(axis as u32) % 3
            } else {
                rng.usize(..8)
            } {
                0 => 0,
                1 => self.size[axis] - 1,
                _ => rng.usize(..self.size[axis]),
            }
        });
        let image = if systematic {
            draw / REGIONS
        } else {
            rng.usize(..batch)
        };
        Place {
            image,
            channel: draw % self.channels,
            position,
        }
    }
}

/// The first, the last or any position, along each of three axes.
pub const REGIONS: usize = 27;

pub fn three_axes<T: Copy>(values: &[T], missing: T) -> [T; 3] {
    let mut all = [missing; 3];
    all[3 - values.len()..].copy_from_slice(values);
    all
}

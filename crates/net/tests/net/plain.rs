//! The operators as plain loops in f64.

use conv_net::Layout;

/// A tensor, channels first, with its spatial axes padded to three.
#[derive(Clone, Debug)]
pub struct Plain {
    pub batch: usize,
    pub channels: usize,
    pub size: [usize; 3],
    pub values: Vec<f64>,
}

pub type Position = [usize; 3];

pub fn positions([depth, height, width]: [usize; 3]) -> impl Iterator<Item = Position> + Clone {
    (0..depth * height * width).map(move |index| {
        [
            index / width / height,
            index / width % height,
            index % width,
        ]
    })
}

impl Plain {
    pub fn from_fn(
        batch: usize,
        channels: usize,
        size: [usize; 3],
        mut value: impl FnMut(usize, usize, Position) -> f64,
    ) -> Plain {
        let mut values = Vec::new();
        for plane in 0..batch * channels {
            values.extend(positions(size).map(|at| value(plane / channels, plane % channels, at)));
        }
        Plain {
            batch,
            channels,
            size,
            values,
        }
    }

    pub fn pixels(&self) -> usize {
        self.size.iter().product()
    }

    /// An axis of size 1 has its element everywhere.
    pub fn at(&self, image: usize, channel: usize, at: Position) -> f64 {
        let pixel = (0..3).fold(0, |pixel, axis| {
            pixel * self.size[axis] + at[axis] % self.size[axis]
        });
        self.values[(image * self.channels + channel % self.channels) * self.pixels() + pixel]
    }

    /// `None` outside the image.
    pub fn get(&self, image: usize, channel: usize, at: [isize; 3]) -> Option<f64> {
        let is_inside = (0..3).all(|axis| (0..self.size[axis] as isize).contains(&at[axis]));
        is_inside.then(|| self.at(image, channel, at.map(|at| at as usize)))
    }

    pub fn map(&self, function: impl Fn(f64, usize) -> f64) -> Plain {
        Plain::from_fn(
            self.batch,
            self.channels,
            self.size,
            |image, channel, at| function(self.at(image, channel, at), channel),
        )
    }

    pub fn resized(
        &self,
        size: [usize; 3],
        value: impl FnMut(usize, usize, Position) -> f64,
    ) -> Plain {
        Plain::from_fn(self.batch, self.channels, size, value)
    }

    pub fn zip(&self, other: &Plain, function: fn(f64, f64) -> f64) -> Plain {
        let size = if self.pixels() > 1 {
            self.size
        } else {
            other.size
        };
        let value = |image, channel, at| {
            function(self.at(image, channel, at), other.at(image, channel, at))
        };
        Plain::from_fn(self.batch, self.channels.max(other.channels), size, value)
    }

    /// Normalizes blocks of so many channels, over all pixels or within each.
    pub fn normalized(&self, block: usize, over_pixels: bool, epsilon: f64) -> Plain {
        let mut known = std::collections::HashMap::new();
        self.resized(self.size, |image, channel, at| {
            let first = channel / block * block;
            let &mut (mean, variance) = known
                .entry((image, first, (!over_pixels).then_some(at)))
                .or_insert_with(|| {
                    let pixels: Vec<Position> = if over_pixels {
                        positions(self.size).collect()
                    } else {
                        vec![at]
                    };
                    let peers: Vec<f64> = (first..first + block)
                        .flat_map(|channel| {
                            pixels.iter().map(move |&at| self.at(image, channel, at))
                        })
                        .collect();
                    let mean = peers.iter().sum::<f64>() / peers.len() as f64;
                    (
                        mean,
                        peers
                            .iter()
                            .map(|value| (value - mean).powi(2))
                            .sum::<f64>()
                            / peers.len() as f64,
                    )
                });
            (self.at(image, channel, at) - mean) / (variance + epsilon).sqrt()
        })
    }

    pub fn largest(&self) -> f64 {
        self.values
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest))
    }

    pub fn in_layout(&self, layout: Layout) -> Vec<f64> {
        if layout == Layout::Nchw {
            return self.values.clone();
        }
        let pixels =
            (0..self.batch).flat_map(|image| positions(self.size).map(move |at| (image, at)));
        pixels
            .flat_map(|(image, at)| {
                (0..self.channels).map(move |channel| self.at(image, channel, at))
            })
            .collect()
    }

    pub fn shape(&self, axes: usize, layout: Layout) -> Vec<usize> {
        layout.shape(self.batch, self.channels, &self.size[3 - axes..])
    }
}

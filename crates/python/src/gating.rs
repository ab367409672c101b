//! The two ends of a squeeze-and-excitation block, on images whose channels come last.

use crate::threads::Threads;

/// About so many values are one job. The cuts do not follow the threads, and so neither do the bits of a mean.
const JOB_VALUES: usize = 16 << 10;
/// No more pixels than this are added up in f32.
const MOST_JOB_PIXELS: usize = 256;

#[derive(Clone, Copy)]
pub struct Images {
    pub pixels: usize,
    pub channels: usize,
}

impl Images {
    fn job_pixels(self) -> usize {
        (JOB_VALUES / self.channels).clamp(1, MOST_JOB_PIXELS)
    }

    pub fn mean(self, images: &[f32], means: &mut [f32], threads: &Threads) {
        let Images { pixels, channels } = self;
        let image_sums = pixels.div_ceil(self.job_pixels()) * channels;
        let mut sums = vec![0.0_f32; means.len() / channels * image_sums];
        let parts = images.chunks(pixels * channels).flat_map(|image| image.chunks(self.job_pixels() * channels));
        threads.share(parts.zip(sums.chunks_mut(channels)), |(part, sums)| {
            for pixel in part.chunks_exact(channels) {
                sums.iter_mut().zip(pixel).for_each(|(sum, value)| *sum += value);
            }
        });
        for (sums, means) in sums.chunks(image_sums).zip(means.chunks_mut(channels)) {
            for (channel, mean) in means.iter_mut().enumerate() {
                let sum: f64 = sums[channel..].iter().step_by(channels).map(|&sum| f64::from(sum)).sum();
                *mean = (sum / pixels as f64) as f32;
            }
        }
    }

    /// Multiplies every pixel by its image's pixel of `gates`. Without `images`, the output holds them.
    pub fn gate(self, gates: &[f32], images: Option<&[f32]>, output: &mut [f32], threads: &Threads) {
        let (channels, image_len) = (self.channels, self.pixels * self.channels);
        let job_len = self.job_pixels() * channels;
        let jobs =
            output.chunks_mut(image_len).zip(gates.chunks(channels)).enumerate().flat_map(|(image, (output, gate))| {
                (image * image_len..).step_by(job_len).zip(output.chunks_mut(job_len)).map(move |job| (job, gate))
            });
        threads.share(jobs, |((start, part), gate)| {
            if let Some(images) = images {
                part.copy_from_slice(&images[start..][..part.len()]);
            }
            for pixel in part.chunks_exact_mut(channels) {
                pixel.iter_mut().zip(gate).for_each(|(value, gate)| *value *= gate);
            }
        });
    }
}

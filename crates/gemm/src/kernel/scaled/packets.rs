//! How the channels of a pixel fall into packets.

use std::ops::Range;

/// The most channels in a packet. Errors grow with its root, and the work of the scales with its
/// inverse.
pub const MAX_CHANNELS: usize = 256;

/// A pixel's channels as packets of equal size. The last one is filled up with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packets {
    channels: usize,
    count: usize,
    pairs: usize,
}

impl Packets {
    /// Makes as few packets as possible, of at most `most` channels each. `most` is a multiple
    /// of 8.
    pub fn new(channels: usize, most: usize) -> Packets {
        assert!(channels > 0 && most <= MAX_CHANNELS && most.is_multiple_of(8));
        let count = channels.div_ceil(most);
        // The kernel takes four words in a turn.
        let pairs = channels
            .div_ceil(2 * count)
            .next_multiple_of(if count > 1 { 4 } else { 1 });
        Packets {
            channels,
            count,
            pairs,
        }
    }

    #[inline(always)]
    pub fn channels(self) -> usize {
        self.channels
    }

    #[inline(always)]
    pub fn count(self) -> usize {
        self.count
    }

    /// The words of a packet that hold channels.
    #[inline(always)]
    pub fn pairs(self) -> usize {
        self.pairs
    }

    /// The words of a packet, with its scale.
    #[inline(always)]
    pub fn words(self) -> usize {
        self.pairs + 1
    }

    /// The words of all packets.
    pub fn pixel_words(self) -> usize {
        self.count * self.words()
    }

    /// The channels of some packets.
    #[inline(always)]
    pub fn channels_of(self, packets: Range<usize>) -> Range<usize> {
        2 * self.pairs * packets.start..self.channels.min(2 * self.pairs * packets.end)
    }

    /// The channels of each packet.
    pub fn each(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |packet| self.channels_of(packet..packet + 1))
    }

    /// The packets that hold some channels, which start with a packet.
    pub fn holding(self, channels: &Range<usize>) -> Packets {
        Packets {
            channels: channels.len(),
            count: channels.len().div_ceil(2 * self.pairs),
            ..self
        }
    }
}

//! Stores floats as their bits, which no format rounds or refuses.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Floats, and the integers that hold their bits.
pub trait Floats {
    type Bits: Serialize + for<'de> Deserialize<'de>;

    fn bits(&self) -> Self::Bits;
    fn of(bits: Self::Bits) -> Self;
}

impl Floats for f64 {
    type Bits = u64;

    fn bits(&self) -> u64 {
        self.to_bits()
    }

    fn of(bits: u64) -> f64 {
        f64::from_bits(bits)
    }
}

impl Floats for f32 {
    type Bits = u32;

    fn bits(&self) -> u32 {
        self.to_bits()
    }

    fn of(bits: u32) -> f32 {
        f32::from_bits(bits)
    }
}

impl<T: Floats> Floats for Vec<T> {
    type Bits = Vec<T::Bits>;

    fn bits(&self) -> Self::Bits {
        self.iter().map(T::bits).collect()
    }

    fn of(bits: Self::Bits) -> Self {
        bits.into_iter().map(T::of).collect()
    }
}

pub fn serialize<T: Floats, S: Serializer>(floats: &T, serializer: S) -> Result<S::Ok, S::Error> {
    floats.bits().serialize(serializer)
}

pub fn deserialize<'de, T: Floats, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::Bits::deserialize(deserializer).map(T::of)
}

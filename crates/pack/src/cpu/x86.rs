//! What the x86-64 CPUs share.

/// Defines the integer dot products for one width of register. Given intrinsics, the optimiser
/// reorders the additions and moves loads ahead until it runs out of registers. These tie each sum
/// to its register, and let no load pass.
macro_rules! integer_dots {
    ($feature:literal, $vnni:literal, $encoding:literal, $vector:ty, $class:ident) => {
        /// The optimiser would also split this instruction into two, for their shorter latency.
        #[target_feature(enable = $feature, enable = $vnni)]
        #[inline]
        fn vnni_dot_i16(a: $vector, b: $vector, mut sum: $vector) -> $vector {
            // SAFETY: the features have this instruction, and it touches only the registers named.
            unsafe {
                std::arch::asm!(
                    concat!($encoding, "vpdpwssd {sum}, {a}, {b}"),
                    a = in($class) a, b = in($class) b, sum = inout($class) sum,
                    options(nostack, preserves_flags),
                )
            };
            sum
        }

        #[target_feature(enable = $feature)]
        #[inline]
        fn dot_i16(a: $vector, b: $vector, mut sum: $vector) -> $vector {
            let _product: $vector;
            // SAFETY: the feature has these instructions, and they touch only the registers named.
            unsafe {
                std::arch::asm!(
                    "vpmaddwd {product}, {a}, {b}",
                    "vpaddd {sum}, {sum}, {product}",
                    a = in($class) a, b = in($class) b, sum = inout($class) sum, product = out($class) _product,
                    options(nostack, preserves_flags),
                )
            };
            sum
        }

        #[target_feature(enable = $feature)]
        #[inline]
        fn dot_byte_pairs(a: $vector, b: $vector, ones: $vector, mut sum: $vector) -> $vector {
            let _product: $vector;
            // SAFETY: the feature has these instructions, and they touch only the registers named.
            unsafe {
                std::arch::asm!(
                    "vpmaddubsw {product}, {a}, {b}",
                    "vpmaddwd {product}, {product}, {ones}",
                    "vpaddd {sum}, {sum}, {product}",
                    a = in($class) a, b = in($class) b, ones = in($class) ones,
                    sum = inout($class) sum, product = out($class) _product,
                    options(nostack, preserves_flags),
                )
            };
            sum
        }
    };
}

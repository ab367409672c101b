//! What the x86-64 CPUs share.

/// Implements operations from vectors to a vector, given a cast into and out of the type that their bodies use.
macro_rules! operations {
    ($cast_in:path, $cast_out:path; $($name:ident($($vector:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: Self::Vector),*) -> Self::Vector {
            // SAFETY: the token proves that the CPU has these instructions, and they touch no memory.
            unsafe {
                $(let $vector = $cast_in($vector);)*
                $cast_out($body)
            }
        }
    )*};
}

/// Defines `$has`, which detects the features, and the trait `$enter`, whose method routines run in. As a method of the
/// routine, it is compiled with the routine's module, and modules compile in parallel.
macro_rules! entry_point {
    ($enter:ident, $has:ident, $token:expr, $($feature:tt),*) => {
        fn $has() -> bool {
            $(is_x86_feature_detected!($feature))&&*
        }

        trait $enter: Routine + Sized {
            /// # Safety
            /// The CPU has the features.
            $(#[target_feature(enable = $feature)])*
            #[inline(never)]
            unsafe fn enter(self) -> Self::Output {
                debug_assert!($has());
                self.run($token)
            }
        }

        impl<R: Routine> $enter for R {}
    };
}

/// Defines the integer dot products for one width of register. Given intrinsics, the optimiser reorders the additions
/// and moves loads ahead until it runs out of registers. These tie each sum to its register, and let no load pass.
macro_rules! integer_dots {
    ($feature:literal, $vector:ty, $class:ident) => {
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

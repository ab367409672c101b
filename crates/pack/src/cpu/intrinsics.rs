//! What all CPUs with intrinsics share.

/// Implements operations from vectors to a vector, given a cast into and out of the type that their
/// bodies use.
macro_rules! operations {
    ($cast_in:path, $cast_out:path; $($name:ident($($vector:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: Self::Vector),*) -> Self::Vector {
            // SAFETY: the token proves that the CPU has these instructions, and they touch no
            // memory.
            unsafe {
                $(let $vector = $cast_in($vector);)*
                $cast_out($body)
            }
        }
    )*};
}

/// Defines `$has`, which asks the file's `is_detected!` for the features, and the trait `$enter`,
/// whose method routines run in. As a method of the routine, it is compiled with the routine's
/// module, and modules compile in parallel.
macro_rules! entry_point {
    ($enter:ident, $has:ident, $token:expr, $($feature:tt),*) => {
        fn $has() -> bool {
            $(is_detected!($feature))&&*
        }

        trait $enter: Routine + Sized {
            /// # Safety
            /// The CPU has the features.
            $(#[target_feature(enable = $feature)])*
            #[inline(never)]
            unsafe fn enter(self) -> Self::Output {
                debug_assert!($has());
                self.run(<Self::Real as super::real::Real>::vectors($token))
            }
        }

        impl<R: Routine> $enter for R {}
    };
}

//! The sizes of the caches, and hints to them.

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// Asks for a line to be brought to the first-level cache if `NEAR`, and else to the second. Any
/// address is allowed, but an unmapped one is slow.
#[inline(always)]
pub fn prefetch<const NEAR: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if NEAR {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        match NEAR {
            true => {
                std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags))
            }
            false => {
                std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags))
            }
        }
    };
    let _ = address;
}

/// The size of one core's second-level cache, kept within the range that block sizes were chosen
/// for.
pub fn level2_cache_bytes() -> usize {
    const LEAST_KIB: usize = 256;
    const MOST_KIB: usize = 2048;
    static KIB: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        #[allow(unused_unsafe, reason = "newer compilers call cpuid safe")]
        // SAFETY: every x86-64 CPU has cpuid. Intel and AMD both give the size in KiB in this leaf.
        return unsafe { std::arch::x86_64::__cpuid(0x8000_0006).ecx as usize >> 16 };
        // Programs cannot ask other CPUs. Apple's large cores have 3 MiB or more each, and Arm's
        // own 256 KiB to 2 MiB.
        #[cfg(not(target_arch = "x86_64"))]
        if cfg!(target_vendor = "apple") {
            2048
        } else {
            512
        }
    });
    (*KIB).clamp(LEAST_KIB, MOST_KIB) << 10
}

/// Hides from the compiler where an address comes from. Unlike `black_box`, this leaves it in its
/// register.
#[inline(always)]
pub(super) fn hidden<T>(#[allow(unused_mut)] mut address: *mut T) -> *mut T {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[allow(clippy::pointers_in_nomem_asm_block, reason = "it reads nothing")]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) address, options(nomem, nostack, preserves_flags))
    };
    address
}

//! Guard pages, seeded cases and the list of instruction sets, for the tests of conv-pack and
//! conv-gemm.

pub mod pages;

use std::alloc::Layout;
use std::collections::BTreeSet;
use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use conv_pack::Isa;
use proptest::test_runner::{Config, RngSeed};

/// Says once what is not checked. It writes to standard error itself, as the test harness captures
/// `eprintln!`.
pub fn notice(text: &str) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if GIVEN.lock().unwrap().insert(text.to_owned()) {
        std::io::stderr()
            .write_all(format!("{text}\n").as_bytes())
            .unwrap();
    }
}

/// The instruction sets that this CPU has. Those that it lacks are named in a notice.
/// `BEST_ISA_ONLY` leaves out the others too.
pub fn instruction_sets() -> Vec<Isa> {
    let (present, absent): (Vec<Isa>, Vec<Isa>) =
        Isa::ALL.iter().partition(|isa| isa.is_available());
    if !absent.is_empty() {
        notice(&format!(
            "not tested, because this CPU lacks them: {absent:?}"
        ));
    }
    if std::env::var_os("BEST_ISA_ONLY").is_some() {
        vec![Isa::best()]
    } else {
        present
    }
}

/// This configuration draws the same cases on every run. `PROPTEST_RNG_SEED` picks others, and
/// `CASES_PERCENT` more or fewer.
pub fn seeded(cases: u32) -> Config {
    let percent = std::env::var("CASES_PERCENT").map_or(100, |percent| percent.parse().unwrap());
    let default = Config::default();
    let rng_seed = if default.rng_seed == RngSeed::Random {
        RngSeed::Fixed(1)
    } else {
        default.rng_seed
    };
    Config {
        cases: (cases * percent).div_ceil(100),
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 200,
        ..default
    }
}

/// A copy of a slice that touches an inaccessible page, so that one element too many is a crash.
pub struct Guarded<T> {
    layout: Layout,
    slice: *mut [T],
}

impl<T: Copy> Guarded<T> {
    pub fn new(values: &[T], at_end: bool) -> Guarded<T> {
        pages::notice_if_unguarded();
        let layout = Layout::for_value(values);
        let start = pages::allocate(layout, at_end).cast::<T>();
        assert!(!start.is_null(), "no memory for {layout:?}");
        // SAFETY: the new memory has the layout of the values.
        unsafe { start.copy_from(values.as_ptr(), values.len()) };
        Guarded {
            layout,
            slice: std::ptr::slice_from_raw_parts_mut(start, values.len()),
        }
    }
}

impl<T> Deref for Guarded<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the slice lives as long as this value.
        unsafe { &*self.slice }
    }
}

impl<T> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the slice lives as long as this value.
        unsafe { &mut *self.slice }
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        // SAFETY: the memory is this value's own.
        unsafe { pages::free(self.slice.cast(), self.layout) };
    }
}

/// `len` reproducible 32-bit numbers.
pub fn noise(seed: u64, len: usize) -> impl Iterator<Item = u32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    (0..len).map(move |_| {
        state = state
            .wrapping_mul(0x5851_f42d_4c95_7f2d)
            .wrapping_add(0x1405_7b7e_f767_814f);
        (state >> 32) as u32
    })
}

/// `len` reproducible numbers from -0.5 to 0.5.
pub fn uniform(seed: u64, len: usize) -> Vec<f32> {
    noise(seed, len)
        .map(|bits| (bits >> 8) as f32 / (1 << 24) as f32 - 0.5)
        .collect()
}

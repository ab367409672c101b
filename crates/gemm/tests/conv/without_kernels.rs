//! The crate as programs get it, without the feature `kernel-entries`.

/// It stands in only if the crate has no such module.
mod kernel_entries {
    pub struct Word;
}

#[test]
fn the_entries_of_the_kernels_are_out_of_reach() {
    #[allow(
        unused_imports,
        reason = "a module of the crate's would hide the one above"
    )]
    use conv_gemm::*;

    assert!(std::any::type_name::<kernel_entries::Word>().starts_with(module_path!()));
    crate::common::notice(
        "The kernels' checks of their slices are tested only with the feature kernel-entries.",
    );
}

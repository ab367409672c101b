use super::rules::Kernel;
use super::{check, listing};

/// `<conv_gemm::kernel::tile::Tile<conv_gemm::Float, 6, 2> as
/// conv_pack::simd::MODULE::Enter>::enter`, with this body.
fn tile(module: &str, body: &str) -> String {
    let entry = format!("NtNtNtC9conv_pack4simd{}{module}5Enter", module.len());
    format!(
        "_RNvYINtNtNtC9conv_gemm6kernel4tile4TileNtC9conv_gemm5FloatKj6_Kj2_E{entry}5enter:\n{body}\n"
    )
}

/// A kernel whose one loop also holds `extra`.
fn kernel_with(prologue: &str, extra: &str) -> String {
    let body = format!(
        "{prologue}
        .p2align 4
        .LBB0_1:
            vbroadcastss ymm2, dword ptr [rdi]
            {extra}
            vfmadd231ps ymm0, ymm1, ymm2
            dec rcx
            jne .LBB0_1
            ret"
    );
    tile("avx2", &body)
}

#[track_caller]
fn assert_fails(assembly: &str, message: &str) {
    let error = check(assembly, None).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

fn inner_loops(body: &str) -> Vec<String> {
    let assembly = tile("avx512", body);
    let kernel = Kernel::recognize(&listing::parse(&assembly)[0]).unwrap();
    kernel
        .inner_loops
        .iter()
        .map(|body| {
            body.iter()
                .map(|i| i.mnemonic)
                .collect::<Vec<_>>()
                .join(" ")
        })
        .collect()
}

#[test]
fn a_clean_loop_passes_whatever_precedes_it() {
    check(
        &kernel_with("vmovups ymmword ptr [rsp], ymm0\ncall memset@PLT", ""),
        None,
    )
    .unwrap();
}

#[test]
fn a_vector_to_or_from_the_stack_fails() {
    for spill in [
        "vmovups ymmword ptr [rsp + 32], ymm3",
        "vfmadd231ps ymm3, ymm1, ymmword ptr [rsp - 64]",
    ] {
        assert_fails(
            &kernel_with("", spill),
            "avx2 Float 6x2: spill in an inner loop (1 in all)",
        );
    }
}

#[test]
fn the_kernel_for_pixels_is_checked_too() {
    let product = "INtNtNtC9conv_gemm6kernel4tile4TileNtC9conv_gemm5FloatKj6_Kj2_E";
    let spilling = kernel_with("", "vmovups ymmword ptr [rsp + 32], ymm3");
    assert_fails(
        &spilling.replace(product, "INtNtNtC9conv_gemm6kernel6pixels5SweepfE"),
        "avx2 pixels Floats sweep: spill",
    );
}

#[test]
fn a_pointer_from_the_stack_passes() {
    check(&kernel_with("", "mov rax, qword ptr [rsp + 8]"), None).unwrap();
}

#[test]
fn rbp_is_the_stack_only_as_a_frame_pointer() {
    let load = "vmovups ymm1, ymmword ptr [rbp - 64]";
    check(&kernel_with("mov rbp, rsi", load), None).unwrap();
    assert_fails(&kernel_with("mov rbp, rsp", load), "spill");
}

#[test]
fn a_dot_product_for_avx2_needs_the_encoding_of_avx_vnni() {
    check(&kernel_with("", "{vex} vpdpbusd ymm3, ymm1, ymm2"), None).unwrap();
    assert_fails(
        &kernel_with("", "vpdpbusd ymm3, ymm1, ymm2"),
        "AVX-512 in an inner loop",
    );
}

#[test]
fn a_split_product_fails_only_with_vnni() {
    let assembly = kernel_with("", "vpmaddwd ymm3, ymm1, ymm2");
    check(&assembly, None).unwrap();
    assert_fails(
        &assembly.replace("5Enter", "9EnterVnni"),
        "split product in an inner loop",
    );
}

#[test]
fn loops_for_arm_are_held_to_the_same_rules() {
    let with = |extra: &str| {
        tile(
            "neon",
            &format!(
                ".LBB0_1: // a loop\nfmla v0.4s, v1.4s, v2.s[1]\n{extra}\ncbnz x3, .LBB0_1\nret"
            ),
        )
    };
    check(&with("ldp q1, q2, [x0, #32]\nldr x5, [sp, #8]"), None).unwrap();
    assert_fails(
        &with("str q9, [sp, #16] // 16-byte Folded Spill"),
        "neon Float 6x2: spill",
    );
    assert_fails(&with("bl memcpy"), "call in an inner loop");
}

#[test]
fn a_call_fails() {
    assert_fails(&kernel_with("", "call r14"), "call in an inner loop");
}

#[test]
fn a_kernel_without_a_multiplying_loop_fails() {
    assert_fails(
        &tile("avx2", "vfmadd231ps ymm0, ymm1, ymm2\nret"),
        "no loop holds a vector multiply",
    );
}

#[test]
fn portable_code_alone_is_no_kernel() {
    assert_fails(
        &tile("portable", "ret"),
        "found no microkernel among 1 functions",
    );
}

#[test]
fn a_filter_must_match_and_hides_no_fault() {
    let clean = kernel_with("", "");
    check(&clean, Some("avx2 Float 6x2")).unwrap();
    assert!(check(&clean, Some("avx512")).is_err());
    let error = check(&(clean + &tile("avx512", "ret")), Some("avx2")).unwrap_err();
    assert!(
        error.to_string().contains("avx512 Float 6x2: no loop"),
        "{error}"
    );
}

#[test]
fn an_intrinsic_out_of_line_fails_in_any_function() {
    let caller = |line: &str| format!("{}_RNvC9conv_pack4copy:\n{line}\nret", kernel_with("", ""));
    let fmadd = "_RNvNtNtNtC4core9core_arch3x863fma15__mm256_fmadd_ps";
    for line in [
        format!("call {fmadd}"),
        format!("jmp {fmadd}"),
        format!("mov r14, qword ptr [rip + {fmadd}@GOTPCREL]"),
    ] {
        assert_fails(
            &caller(&line),
            "conv_pack::copy calls core::core_arch::x86::fma::_mm256_fmadd_ps out of line",
        );
    }
    check(
        &caller("call _RNvNtNtNtC4core9core_arch3x865xsave7__xgetbv"),
        None,
    )
    .unwrap();
}

#[test]
fn the_unrolled_and_remainder_loops_are_found_inside_an_outer_one() {
    let body = "
        .LBB0_1:
            vmovups zmmword ptr [rsp], zmm9
        .LBB0_2:
            vpdpbusd zmm0, zmm1, zmm2
            vpdpbusd zmm0, zmm1, zmm3
            jne .LBB0_2
        .LBB0_3:
            {vex} vpdpbusd ymm0, ymm1, ymm2
            jb .LBB0_3
        .LBB0_4:
            vmovups zmmword ptr [rdi], zmm0
            jne .LBB0_4
            jne .LBB0_1
            ret";
    assert_eq!(inner_loops(body), ["vpdpbusd vpdpbusd jne", "vpdpbusd jb"]);
}

#[test]
fn a_block_placed_after_the_return_belongs_to_its_loop() {
    let body = "
        .LBB0_1:
            je .LBB0_3
        .LBB0_2:
            vpmaddwd ymm0, ymm1, ymm2
            jne .LBB0_1
            ret
        .LBB0_3:
            call rax
            jmp .LBB0_2";
    assert_eq!(inner_loops(body), ["je vpmaddwd jne call jmp"]);
}

#[test]
fn a_loop_is_followed_through_a_jump_table() {
    let body = "
        .LBB0_1:
            jmp rax
        .LBB0_2:
            vpmaddubsw ymm0, ymm1, ymm2
            jne .LBB0_1
            ret
        .LJTI0_0:
            .long .LBB0_2-.LJTI0_0";
    assert_eq!(inner_loops(body), ["jmp vpmaddubsw jne"]);
}

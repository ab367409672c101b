use std::process::Output;

use conv_gemm::f16;

use crate::folder::{FILES, Folder, RUN, assert_refused, succeeded};

pub fn run(folder: &Folder, flags: &str) -> Output {
    folder
        .command(RUN, &format!("{FILES} {flags}"))
        .output()
        .unwrap()
}

pub fn result<T: npyz::Deserialize>(folder: &Folder, flags: &str) -> Vec<T> {
    succeeded(run(folder, flags));
    folder.output().1
}

/// The signal 1 2 3 4 and the filter 1 10, so that an output's digits tell which inputs it saw.
pub fn line<X: npyz::AutoSerialize + Copy, W: npyz::AutoSerialize + Copy>(
    x: fn(u8) -> X,
    w: fn(u8) -> W,
) -> Folder {
    let folder = Folder::new();
    folder.save("x.npy", &[1, 1, 4], &[1, 2, 3, 4].map(x)).save(
        "w.npy",
        &[1, 1, 2],
        &[1, 10].map(w),
    );
    folder
}

#[test]
fn geometry_and_epilogue_flags_mean_what_onnx_says() {
    let folder = line(f32::from, f32::from);
    folder
        .save("b.npy", &[1], &[-30f32])
        .save("r.npy", &[1, 1, 3], &[1f32, 2., 3.]);
    for (flags, expected) in [
        ("", &[21f32, 32., 43.][..]),
        ("--stride 2", &[21., 43.]),
        ("--dilation 2", &[31., 42.]),
        ("--pad 2,0", &[0., 10., 21., 32., 43.]),
        ("--pad same-upper", &[21., 32., 43., 4.]),
        ("--pad same", &[21., 32., 43., 4.]),
        ("--pad same-lower", &[10., 21., 32., 43.]),
        ("--bias b.npy --relu", &[0., 2., 13.]),
        (
            "--bias b.npy --residual r.npy --clamp -5,15",
            &[-5., 4., 15.],
        ),
    ] {
        assert_eq!(result::<f32>(&folder, flags), expected, "{flags}");
    }
}

#[test]
fn a_transposed_layer_spreads_its_input() {
    let output = result::<f32>(
        &line(f32::from, f32::from),
        "--transposed --stride 2 --output-padding 1",
    );
    assert_eq!(output, [1., 10., 2., 20., 3., 30., 4., 40., 0.]);
}

#[test]
fn the_layout_orders_the_input_and_the_output_but_not_the_weights() {
    let folder = Folder::new();
    folder.save("x.npy", &[1, 2, 2], &[1f32, 2., 3., 4.]).save(
        "w.npy",
        &[3, 2, 1],
        &[1f32, 0., 0., 1., 1., 10.],
    );
    succeeded(run(&folder, "--layout nhwc"));
    assert_eq!(
        folder.output(),
        (vec![1, 2, 3], vec![1f32, 2., 21., 3., 4., 43.])
    );
    succeeded(run(&folder, "--layout nchw"));
    assert_eq!(
        folder.output(),
        (vec![1, 3, 2], vec![1f32, 2., 3., 4., 31., 42.])
    );
}

fn half(value: u8) -> f16 {
    f16::from_f32_const(value.into())
}

#[test]
fn floats_keep_their_type() {
    assert_eq!(
        result::<f16>(&line(half, f64::from), ""),
        [21u8, 32, 43].map(half)
    );
    assert_eq!(
        result::<f32>(&line(f32::from, f64::from), ""),
        [21., 32., 43.]
    );
    assert_eq!(result::<f64>(&line(f64::from, half), ""), [21., 32., 43.]);
}

#[test]
fn float64_keeps_all_digits_of_every_operand() {
    let fine = 1.0 + 2_f64.powi(-40);
    let folder = line(f64::from, |w| f64::from(w) * 1e-50);
    assert_eq!(
        result::<f64>(&folder, "--stride 4"),
        [1e-50 + 2.0 * (10.0 * 1e-50)]
    );
    let folder = line(f64::from, f32::from);
    folder
        .save("b.npy", &[1], &[-30.0 * fine])
        .save("r.npy", &[1, 1, 3], &[fine; 3]);
    assert_eq!(
        result::<f64>(&folder, "--residual r.npy"),
        [21. + fine, 32. + fine, 43. + fine]
    );
    let flags = format!(
        "--bias b.npy --activation leaky-relu:{fine} --clamp=-99,{}",
        3.0 * fine
    );
    assert_eq!(
        result::<f64>(&folder, &flags),
        [(21. - 30. * fine) * fine, 32. - 30. * fine, 3. * fine]
    );
}

#[test]
fn wide_integers_give_float64() {
    let expected = [1_100_000_021., 1_100_000_032., 1_100_000_043.];
    assert_eq!(
        result::<f64>(&line(|x| 100_000_000 + i32::from(x), f32::from), ""),
        expected
    );
    assert_eq!(
        result::<f64>(&line(|x| 100_000_000 + u64::from(x), i64::from), ""),
        expected
    );
}

#[test]
fn dtype_sets_the_output_whatever_the_input() {
    for folder in [
        line(half, half),
        line(f32::from, f32::from),
        line(f64::from, f64::from),
        line(u8::from, u8::from),
    ] {
        assert_eq!(result::<f32>(&folder, "--dtype f32"), [21., 32., 43.]);
        assert_eq!(result::<f64>(&folder, "--dtype f64"), [21., 32., 43.]);
    }
}

#[test]
fn integer_images_give_float32_unless_the_filter_is_8_bit_too() {
    for (folder, expected) in [
        (line(|x| x + 250, f32::from), [2771., 2782., 2793.]),
        (line(|x| -(x as i8), half), [-21., -32., -43.]),
        (
            line(|x| u16::from(x) + 60_000, f64::from),
            [660_021., 660_032., 660_043.],
        ),
        (
            line(|x| i16::from(x) * -1000, u8::from),
            [-21_000., -32_000., -43_000.],
        ),
        (line(u8::from, i64::from), [21., 32., 43.]),
    ] {
        assert_eq!(result::<f32>(&folder, ""), expected);
    }
}

#[test]
fn a_filter_and_a_bias_may_be_typed_as_integers() {
    for folder in [
        line(f32::from, u8::from),
        line(f32::from, u16::from),
        line(f32::from, u32::from),
        line(f32::from, u64::from),
    ] {
        assert_eq!(
            result::<f32>(folder.save("b.npy", &[1], &[-1i64]), "--bias b.npy"),
            [20., 31., 42.]
        );
    }
    assert_eq!(
        result::<f32>(&line(f32::from, |w| -i32::from(w)), ""),
        [-21., -32., -43.]
    );
    assert_eq!(
        result::<f16>(&line(half, |w| w as i8), ""),
        [21, 32, 43].map(half)
    );
}

#[test]
fn float64_past_float32_is_refused_in_weights_and_noted_in_an_input() {
    let folder = line(f32::from, |w| f64::from(w) * 1e38);
    assert_refused_without_loss(
        &folder,
        "",
        2,
        "--weight w.npy: 1e39 is past the range of float32",
    );
    let folder = line(|x| if x == 1 { f64::MIN } else { x.into() }, f32::from);
    let notes = String::from_utf8(run(&folder, "--dtype f32").stderr).unwrap();
    assert!(
        notes.contains("values of --input x.npy are past the range of float32"),
        "{notes}"
    );
    assert_eq!(folder.output::<f32>().1, [f32::NEG_INFINITY, 32., 43.]);
}

#[test]
fn the_output_lacks_the_axes_that_the_input_lacks() {
    let folder = Folder::new();
    for (input, weight, flags, shape, expected) in [
        (&[4][..], &[2][..], "", &[3][..], &[21f32, 32., 43.][..]),
        (
            &[4],
            &[2],
            "--transposed --layout nhwc",
            &[5],
            &[1., 12., 23., 34., 40.],
        ),
        (&[2, 2], &[1, 2], "", &[2, 1], &[21., 43.]),
        (&[2, 2], &[2, 1], "--layout nhwc", &[1, 2], &[31., 42.]),
        (&[2, 2], &[1, 2, 1], "", &[1, 2], &[31., 42.]),
        (&[2, 2], &[1, 2, 1], "--layout nhwc", &[2, 1], &[21., 43.]),
        (&[1, 2, 2], &[1, 1, 1, 2], "", &[1, 2, 1], &[21., 43.]),
        (
            &[2, 1, 1, 2],
            &[2, 1, 1, 1, 1],
            "--groups 2",
            &[2, 1, 1, 2],
            &[1., 2., 30., 40.],
        ),
    ] {
        folder
            .save("x.npy", input, &[1f32, 2., 3., 4.])
            .save("w.npy", weight, &[1f32, 10.]);
        succeeded(run(&folder, flags));
        assert_eq!(
            folder.output(),
            (shape.to_vec(), expected.to_vec()),
            "{input:?} {weight:?} {flags}"
        );
        folder.save("r.npy", shape, expected);
        let doubled: Vec<_> = expected.iter().map(|value| 2. * value).collect();
        assert_eq!(
            result::<f32>(&folder, &format!("{flags} --residual r.npy")),
            doubled
        );
    }
}

#[test]
fn axes_that_cannot_be_matched_are_refused() {
    let folder = Folder::new();
    for (input, weight, mention) in [
        (&[2, 2][..], &[2][..], "--weight w.npy has shape [2]"),
        (&[1, 2, 2], &[1, 2], "--weight w.npy has shape [1, 2]"),
        (&[2, 2], &[1, 1, 1, 2], "--input x.npy has shape [2, 2]"),
        (
            &[1, 1, 2, 2],
            &[1, 1, 2],
            "--input x.npy has shape [1, 1, 2, 2]",
        ),
    ] {
        folder
            .save("x.npy", input, &[0f32; 4])
            .save("w.npy", weight, &[0f32; 2]);
        assert_refused_without_loss(&folder, "", 2, mention);
    }
}

#[test]
fn the_scales_choose_the_type_of_a_quantized_output() {
    let folder = line(u8::from, |w| w as i8);
    folder
        .save("b.npy", &[1], &[100i64])
        .save("s.npy", &[1], &[0.25f32])
        .save("r.npy", &[1, 1, 3], &[5u8, 6, 7]);
    assert_eq!(
        result::<i32>(
            &folder,
            "--input-zero-point 1 --weight-zero-point -1 --bias b.npy"
        ),
        [111, 124, 137]
    );
    let scales = "--input-scale 2 --weight-scale s.npy";
    assert_eq!(result::<f32>(&folder, scales), [10.5, 16., 21.5]);
    assert_eq!(
        result::<u8>(
            &folder,
            &format!("{scales} --output-scale 1 --output-zero-point 235")
        ),
        [245, 251, 255]
    );
    let residual = "--residual r.npy --residual-scale 2 --residual-zero-point 5";
    assert_eq!(
        result::<u8>(&folder, &format!("{scales} --output-scale 0.5 {residual}")),
        [21, 36, 51]
    );
    let signed = line(|x| -(x as i8), u8::from);
    assert_eq!(
        result::<i8>(&signed, "--input-scale 1 --weight-scale 1 --output-scale 1"),
        [-21, -32, -43]
    );
}

#[test]
fn an_empty_batch_gives_an_empty_output() {
    let folder = line(f32::from, f32::from);
    succeeded(run(folder.save::<f32>("x.npy", &[0, 1, 4], &[]), ""));
    assert_eq!(folder.output::<f32>(), (vec![0, 1, 3], vec![]));
}

pub fn assert_refused_without_loss(folder: &Folder, flags: &str, status: i32, mention: &str) {
    std::fs::write(folder.path("y.npy"), "earlier").unwrap();
    let files = || std::fs::read_dir(folder.path("")).unwrap().count();
    let files_before = files();
    assert_refused(&run(folder, flags), status, mention);
    assert_eq!(
        (
            std::fs::read_to_string(folder.path("y.npy"))
                .unwrap()
                .as_str(),
            files()
        ),
        ("earlier", files_before)
    );
}

#[test]
fn wrong_float_calls_are_refused() {
    let folder = line(f32::from, f32::from);
    folder
        .save("two.npy", &[2], &[0f32; 2])
        .save("r.npy", &[1, 3, 1], &[0f32; 3])
        .save("huge.npy", &[1], &[-1e39]);
    folder.save("bytes.npy", &[1, 1, 3], &[0u8; 3]);
    for (flags, mention) in [
        ("--layout nhwc", "4 channels"),
        ("--groups 0", "--groups"),
        ("--stride 1,1", "stride"),
        ("--dilation 4", "filter"),
        ("--pad full", "full"),
        ("--pad 2000000000000000", "too large"),
        ("--clamp 2,1", "clamp"),
        ("--bias two.npy", "bias"),
        (
            "--bias huge.npy",
            "--bias huge.npy: -1e39 is past the range of float32",
        ),
        ("--residual r.npy", "[1, 3, 1]"),
        ("--residual bytes.npy", "has type uint8; expected float32"),
        ("--input-scale 0.5", "--input-scale needs uint8 or int8"),
    ] {
        assert_refused_without_loss(&folder, flags, 2, mention);
    }
}

#[test]
fn wrong_integer_calls_are_refused() {
    let folder = line(u8::from, u8::from);
    folder
        .save("f.npy", &[1], &[0.5f32])
        .save("big.npy", &[1], &[1i64 << 40])
        .save("r.npy", &[1, 1, 3], &[0u8; 3]);
    for (flags, mention) in [
        ("--input-zero-point 256", "256"),
        ("--weight-zero-point 0.5", "0.5"),
        ("--output-scale 1", "--output-scale needs"),
        ("--input-scale 1", "needs --weight-scale"),
        ("--input-scale -1 --weight-scale 1", "-1"),
        ("--output-zero-point 3", "needs --output-scale"),
        (
            "--input-scale 1 --weight-scale 1 --output-scale 1 --residual r.npy",
            "needs --residual-scale",
        ),
        ("--residual r.npy", "expected int32"),
        ("--input-scale 1 --weight-scale big.npy", "has type int64"),
        ("--bias f.npy", "float32"),
        ("--bias big.npy", "1099511627776"),
    ] {
        assert_refused_without_loss(&folder, flags, 2, mention);
    }
    assert_refused_without_loss(
        &line(u8::from, f32::from),
        "--input-zero-point 3",
        2,
        "int8 input and weights",
    );
    assert_refused_without_loss(
        &folder,
        "--dtype f64 --input-zero-point 3",
        2,
        "without --dtype",
    );
    assert_refused_without_loss(&line(|x| x > 1, f32::from), "", 2, "--input x.npy has type");
}

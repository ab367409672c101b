use conv_dist::suite::{Axis, Layer, Problem, Suite};

fn problem(descriptor: &str, transposed: bool) -> Problem {
    Suite::parse(descriptor, transposed)
        .unwrap()
        .layers
        .remove(0)
        .problem
}

#[test]
fn fields_come_in_any_order_and_have_defaults() {
    let axis = Axis {
        input: 9,
        kernel: 3,
        stride: 1,
        dilation: 1,
        pads: [0; 2],
        output_padding: 0,
    };
    let square = Problem {
        batch: 2,
        channels: 3,
        filters: 8,
        groups: 1,
        transposed: false,
        axes: vec![axis; 2],
    };
    for descriptor in [
        "ic3oc8ih9kh3",
        "kh3_oc8_ih9_ic3_ph-1",
        "g1mb2_ic3oc8_ih9oh7kh3sh1dh0ph0_iw9kw3",
        "ic3oc8ih9kh3sd1",
    ] {
        assert_eq!(problem(descriptor, false), square, "{descriptor}");
    }
    assert_eq!(problem("ic3oc8iw9kw3", false).axes, [axis]);
    assert_eq!(problem("ic3oc8id9kd3", false).axes, [axis; 3]);
}

#[test]
fn missing_outputs_and_pads_are_worked_out() {
    for (sizes, transposed, expected) in [
        ("iw224kw7sw2pw3", false, (224, [3, 2], 0, 112)),
        ("iw224ow112kw3sw2", false, (224, [0, 1], 0, 112)),
        ("iw41ow41kw3dw3", false, (41, [4, 4], 0, 41)),
        ("iw56ow28kw1sw2", false, (56, [0, 0], 0, 28)),
        ("iw20ow4kw3pw0", false, (6, [0, 0], 0, 4)),
        ("iw2kw3sw2", false, (2, [0, 1], 0, 1)),
        ("iw8kw4sw2pw1", true, (8, [1, 1], 0, 16)),
        ("iw8ow16kw3sw2", true, (8, [0, 1], 0, 16)),
        ("iw8ow18kw3sw2pw0", true, (8, [0, 0], 1, 18)),
    ] {
        let problem = problem(&format!("ic1oc1{sizes}"), transposed);
        let Axis {
            input,
            pads,
            output_padding,
            ..
        } = problem.axes[0];
        assert_eq!(
            (input, pads, output_padding, problem.output_size()[0]),
            expected,
            "{sizes}"
        );
    }
}

#[test]
fn names_comments_and_windows_files_are_read() {
    let text = "\u{feff}# title\r\n\r\n ic1oc1iw1kw1n\"a #1*3\" # why \
                \r\nic1oc1iw1kw1_nbare*2\ric1oc1iw1kw1\r\nic1oc1iw9ow2kw1";
    let suite = Suite::parse(text, false).unwrap();
    let names: Vec<_> = suite
        .layers
        .iter()
        .map(|layer| (layer.name.as_str(), layer.count))
        .collect();
    assert_eq!(names, [("a #1", 3), ("bare", 2), ("ic1oc1iw1kw1", 1)]);
    assert_eq!(
        suite.skipped,
        ["skipping line 6, whose leading pad is negative"]
    );
}

#[test]
fn a_byte_order_mark_gives_the_encoding() {
    let text = "\u{feff}ic3oc8ih9kh3n\"größe*2\"\r\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let expected = [Layer {
        name: "größe".into(),
        count: 2,
        problem: problem("ic3oc8ih9kh3", false),
    }];
    for bytes in [
        text.into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(Suite::read(file.path(), false).unwrap().layers, expected);
    }
}

#[test]
fn an_error_names_its_line_and_the_fault() {
    for (line, mention) in [
        ("--batch=shapes_basic", "--batch"),
        ("ic3oc8ih9kh3zz4", "zz4"),
        ("ic3ih9kh3", "oc is missing"),
        ("ic3oc8ih9", "kh is missing"),
        ("ic3oc8", "no spatial sizes"),
        ("ic3oc8id9kd3ih9kh3", "3-D"),
        ("ic3oc8ih9kh3sh0", "sh is \"0\""),
        ("ic3oc8ih99999999999kh3", "99999999999"),
        ("ic3oc8ih9kh3ic4", "ic has two values"),
        ("ic3oc8ih2kh9", "no output"),
        ("ic3oc8ih9kh3n\"open", "name"),
        ("ic3oc8ih9kh3n\"a\"mb4", "name"),
        ("ic3oc8ih9kh3n\"a*many\"", "count"),
    ] {
        let error = format!(
            "{:#}",
            Suite::parse(&format!("# title\n\n{line}"), false).unwrap_err()
        );
        assert!(
            error.starts_with("line 3: ") && error.contains(mention),
            "{line}: {error}"
        );
    }
    assert!(
        Suite::parse("# nothing\n", false)
            .unwrap_err()
            .to_string()
            .starts_with("no layers")
    );
}

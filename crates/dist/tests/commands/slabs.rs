//! Files that `conv-run` takes in several slabs.

use conv_gemm::{Conv, Layout, PaddingMode, Run, Workspace};

use crate::folder::Folder;
use crate::run::result;

#[test]
fn slabs_of_a_file_have_the_bits_of_one_run() {
    type Change = fn(Conv) -> Conv;
    let circular: Change = |conv| conv.padding(4).padding_mode(PaddingMode::Circular);
    let layers: [(&[u64], &[u64], &str, Change); 5] = [
        (
            &[1, 2, 1300, 1000],
            &[2, 2, 9, 9],
            "--pad 4 --pad-mode circular",
            circular,
        ),
        (
            &[1, 2, 2, 700_000],
            &[2, 2, 9, 9],
            "--pad 4 --pad-mode circular --algo direct",
            |conv| {
                conv.padding(4)
                    .padding_mode(PaddingMode::Circular)
                    .algorithm(conv_gemm::Algorithm::Direct)
            },
        ),
        (
            &[2, 300, 300, 16],
            &[16, 16, 3, 3],
            "--layout nhwc",
            |conv| conv.layout(Layout::Nhwc),
        ),
        (&[700, 4, 30, 30], &[4, 4, 3, 3], "", |conv| conv),
        (
            &[1, 3, 40, 60, 60],
            &[3, 3, 3, 3, 3],
            "--transposed --stride 2",
            |conv| conv.transposed().stride(2),
        ),
    ];
    let folder = Folder::new();
    for (input, weight, flags, change) in layers {
        let sizes = |shape: &[u64]| shape.iter().map(|&size| size as usize).collect::<Vec<_>>();
        let images = folder.save_random("x.npy", input);
        let conv = change(Conv::new(
            &folder.save_random("w.npy", weight),
            &sizes(weight),
        ));
        let plan = conv
            .plan(&sizes(if flags.contains("nhwc") {
                &input[1..3]
            } else {
                &input[2..]
            }))
            .unwrap();
        let shape: Vec<_> = plan
            .output_shape(input[0] as usize)
            .into_iter()
            .map(|size| size as u64)
            .collect();
        let mut expected = folder.save_random("r.npy", &shape);
        plan.run_with(
            Run::new(&images, &mut expected).accumulate(),
            &mut Workspace::new(),
        )
        .unwrap();
        assert!(
            result::<f32>(&folder, &format!("{flags} --residual r.npy --threads 1")) == expected,
            "{input:?}"
        );
    }
}

//! One thing to time: a layer, and the settings that it runs under.

use std::fmt::Write;

use conv_dist::suite::Problem;
use conv_gemm::Precision;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Convolution,
    Transposed,
    /// A matrix product, held as a point-wise layer of M pixels, K channels and N filters.
    Product,
}

/// A point of a sweep. A size of `None` is the suite's own, and the words are values of
/// conv-bench's flags.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Settings {
    pub batch: Option<usize>,
    pub size: Option<usize>,
    pub channels: Option<usize>,
    pub filter: Option<usize>,
    pub dtype: String,
    pub layout: String,
    pub algo: String,
    /// Runs of earlier releases lack it.
    #[serde(default, with = "by_name")]
    pub precision: Precision,
    pub isa: String,
    pub threads: usize,
    pub ranks: usize,
    pub cold: bool,
    /// Whether the threads are simulated. Sweeps never do that, so it is not saved.
    #[serde(skip)]
    pub is_simulated: bool,
}

/// A precision as conv-bench's flag spells it.
mod by_name {
    use conv_gemm::Precision;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(
        precision: &Precision,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_str(precision)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Precision, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}

impl Settings {
    /// The name and value of each axis that can be swept.
    pub fn axes(&self) -> [(&'static str, String); 11] {
        let number = |size: Option<usize>| size.map(|size| size.to_string()).unwrap_or_default();
        [
            ("batch", number(self.batch)),
            ("size", number(self.size)),
            ("channels", number(self.channels)),
            ("filter", number(self.filter)),
            ("dtype", self.dtype.clone()),
            ("layout", self.layout.clone()),
            ("algo", self.algo.clone()),
            ("isa", self.isa.clone()),
            ("threads", self.threads.to_string()),
            ("ranks", self.ranks.to_string()),
            ("precision", self.precision.to_string()),
        ]
    }

    /// Such as "dtype f32, threads 2", for the axes that are `wanted`.
    pub fn label(&self, wanted: impl Fn(&str) -> bool) -> String {
        let axes = self
            .axes()
            .into_iter()
            .filter(|(name, value)| wanted(name) && !value.is_empty());
        axes.map(|(name, value)| format!("{name} {value}"))
            .join(", ")
    }

    /// The threads of all the ranks.
    pub fn workers(&self) -> usize {
        self.threads * self.ranks
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    pub suite: String,
    pub name: String,
    pub count: usize,
    pub kind: Kind,
    pub problem: Problem,
    pub settings: Settings,
}

impl Case {
    /// M, N and K of a product.
    pub fn product_sizes(&self) -> [usize; 3] {
        [
            self.problem.axes[0].input,
            self.problem.filters,
            self.problem.channels,
        ]
    }

    /// What its descriptor does not tell, such as "nhwc int8 transposed".
    pub fn variety(&self) -> String {
        format!(
            "{} {}{}",
            self.settings.layout,
            self.settings.dtype,
            if self.problem.transposed {
                " transposed"
            } else {
                ""
            }
        )
    }

    /// A line of a suite file, or MxNxK for a product.
    pub fn descriptor(&self) -> String {
        if self.kind == Kind::Product {
            return self.product_sizes().map(|size| size.to_string()).join("x");
        }
        let Problem {
            batch,
            channels,
            filters,
            groups,
            axes,
            ..
        } = &self.problem;
        let mut line = format!("g{groups}mb{batch}_ic{channels}oc{filters}");
        for ((axis, output), a) in axes
            .iter()
            .zip(self.problem.output_size())
            .zip("dhw"[3 - axes.len()..].chars())
        {
            let input = axis.input;
            let kernel = axis.kernel;
            let stride = axis.stride;
            let gap = axis.dilation - 1;
            let _ = write!(
                line,
                "_i{a}{input}o{a}{output}k{a}{kernel}s{a}{stride}d{a}{gap}p{a}{}",
                axis.pads[0]
            );
        }
        line
    }
}

#[test]
fn a_descriptor_reads_back_as_the_same_problem() {
    let lines =
        "ic3oc8ih9iw12kh3kw5sh2ph1\ng2mb3ic4oc6iw20kw4dw1sw3\nic2oc2id5kd3pd1\nic2oc2ih8oh8kh4";
    for transposed in [false, true] {
        let parse = |text: &str| {
            conv_dist::suite::Suite::parse(text, transposed)
                .unwrap()
                .layers
        };
        for layer in parse(lines) {
            let suite = String::new();
            let kind = Kind::Convolution;
            let settings = Settings::default();
            let case = Case {
                suite,
                name: layer.name,
                count: 1,
                kind,
                problem: layer.problem,
                settings,
            };
            assert_eq!(parse(&case.descriptor())[0].problem, case.problem);
        }
    }
}

//! `serde` for a [`Network`]: its graph as it was described, with its weights and its calibration,
//! but nothing that is planned or packed. Every later release reads what an earlier one wrote.

use std::borrow::Cow;

use conv_gemm::Precision;
use conv_pack::Format;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::network::Network;
use super::plan::Number;
use crate::graph::node::Nodes;
use crate::int8::calibration::Calibration;

/// The versions of the format. New ones go to the end.
#[derive(Serialize, Deserialize)]
enum Stored<'a> {
    V1 {
        format: Format,
        graph: Cow<'a, Nodes>,
        options: Vec<Setting<'a>>,
    },
}

/// An option that is not the default. New ones go to the end.
#[derive(Serialize, Deserialize)]
enum Setting<'a> {
    Unfused,
    Calibration(Cow<'a, Calibration>),
    Precision(Precision),
}

impl<T: Number> Serialize for Network<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let core = &self.core;
        let options = [
            (!core.fuses).then_some(Setting::Unfused),
            core.calibration
                .as_ref()
                .map(|calibration| Setting::Calibration(Cow::Borrowed(calibration))),
            (core.precision != Precision::Full).then_some(Setting::Precision(core.precision)),
        ];
        let options = options.into_iter().flatten().collect();
        Stored::V1 {
            format: T::FORMAT,
            graph: Cow::Borrowed(&core.graph),
            options,
        }
        .serialize(serializer)
    }
}

impl<'de, T: Number> Deserialize<'de> for Network<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Stored::V1 {
            format,
            graph,
            options,
        } = Stored::deserialize(deserializer)?;
        if format != T::FORMAT {
            return Err(de::Error::custom(format!(
                "a network of {format:?}, where {:?} is expected",
                T::FORMAT
            )));
        }
        let mut network = Network::of(graph.into_owned()).map_err(de::Error::custom)?;
        for option in options {
            network = match option {
                Setting::Precision(precision) => network.precision(precision),
                Setting::Unfused => network.unfused(),
                Setting::Calibration(calibration) => network
                    .with_calibration(&calibration)
                    .map_err(de::Error::custom)?,
            };
        }
        Ok(network)
    }
}

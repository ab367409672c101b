//! Reads suites of layers: one problem descriptor a line, in the notation of oneDNN's benchdnn.

mod problem;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub use problem::{Axis, Problem};

/// A line of a suite.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    /// The layer's name without the count, or the descriptor if it has none.
    pub name: String,
    /// How many times the network has the layer.
    pub count: usize,
    /// The layer's sizes.
    pub problem: Problem,
}

/// The layers of a file.
#[derive(Debug, Default)]
pub struct Suite {
    /// The layers that can run, in the file's order.
    pub layers: Vec<Layer>,
    /// A notice for each layer that was left out.
    pub skipped: Vec<String>,
}

impl Suite {
    /// Reads a file. The notation does not say whether its layers are transposed.
    pub fn read(path: &Path, transposed: bool) -> Result<Self> {
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        // A byte-order mark overrides the encoding, so this reads UTF-16 too.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        Self::parse(&text, transposed).with_context(|| path.display().to_string())
    }

    /// Reads the text of a file.
    pub fn parse(text: &str, transposed: bool) -> Result<Self> {
        let mut suite = Self::default();
        for (line, number) in text
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n")
            .split(['\n', '\r'])
            .zip(1..)
        {
            let descriptor = without_comment(line).trim();
            if descriptor.is_empty() {
                continue;
            }
            match layer(descriptor, transposed).with_context(|| format!("line {number}"))? {
                Some(layer) => suite.layers.push(layer),
                None => suite.skipped.push(format!(
                    "skipping line {number}, whose leading pad is negative"
                )),
            }
        }
        ensure!(
            suite.layers.len() + suite.skipped.len() > 0,
            "no layers; expected lines like {EXAMPLE}"
        );
        Ok(suite)
    }
}

const EXAMPLE: &str = "mb1ic64oc64ih56kh3ph1n\"name\"";

fn without_comment(line: &str) -> &str {
    let mut quoted = false;
    let comment = line.find(|character| {
        quoted ^= character == '"';
        character == '#' && !quoted
    });
    &line[..comment.unwrap_or(line.len())]
}

/// `None` if a leading pad works out negative.
fn layer(descriptor: &str, transposed: bool) -> Result<Option<Layer>> {
    ensure!(
        !descriptor.starts_with('-'),
        "{} is an option of benchdnn; expected a layer like {EXAMPLE}",
        excerpt(descriptor)
    );
    // No field has an `n`, so the first one starts the name.
    let (sizes, label) = descriptor
        .split_once('n')
        .unwrap_or((descriptor, descriptor));
    let fields = Fields::parse(sizes, descriptor)?;
    let (name, count) = name_and_count(label)?;

    let letters = match ['d', 'h', 'w'].map(|letter| fields.has_axis(letter)) {
        [false, false, true] => "w",
        [false, true, false] => "hh",
        [false, true, true] => "hw",
        [true, false, false] => "ddd",
        [true, true, true] => "dhw",
        [false, false, false] => bail!("no spatial sizes; expected a layer like {EXAMPLE}"),
        _ => bail!("a 3-D layer gives the d axis alone, or all of d, h and w"),
    };
    let batch = fields.get("mb").unwrap_or(2) as usize;
    let groups = fields.get("g").unwrap_or(1) as usize;
    let channels = fields.required("ic")? as usize;
    let filters = fields.required("oc")? as usize;
    let axes = letters
        .chars()
        .map(|letter| fields.axis(letter, transposed))
        .collect::<Result<Option<_>>>()?;
    Ok(axes.map(|axes| Layer {
        name,
        count,
        problem: Problem {
            batch,
            channels,
            filters,
            groups,
            transposed,
            axes,
        },
    }))
}

fn name_and_count(label: &str) -> Result<(String, usize)> {
    let name = match label.strip_prefix('"').map(|rest| rest.split_once('"')) {
        None if !label.contains(char::is_whitespace) => label.to_owned(),
        Some(Some((name, after))) if after.is_empty() || after.starts_with('*') => {
            [name, after].concat()
        }
        _ => bail!(
            "cannot read the name {}; expected n\"name\" or nname to end the line",
            excerpt(label)
        ),
    };
    let Some((stem, count)) = name.rsplit_once('*') else {
        return Ok((name, 1));
    };
    Ok((
        stem.to_owned(),
        count
            .parse()
            .with_context(|| format!("expected a count after the * of {}", excerpt(&name)))?,
    ))
}

/// The start of a text, quoted and escaped, as the file may not be a suite at all.
fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

/// The numbers of a descriptor by key. They fit 32 bits, so that no arithmetic on them overflows.
struct Fields<'a>(BTreeMap<&'a str, i64>);

impl<'a> Fields<'a> {
    /// `sizes` is the part of `descriptor` before the name.
    fn parse(sizes: &'a str, descriptor: &str) -> Result<Self> {
        let mut fields = BTreeMap::new();
        let mut rest = sizes.trim_start_matches('_');
        while !rest.is_empty() {
            let (key, tail) = rest.split_at(
                rest.find(|c: char| !c.is_ascii_lowercase())
                    .unwrap_or(rest.len()),
            );
            let least = match key.as_bytes() {
                [b'p', b'd' | b'h' | b'w'] => i32::MIN,
                b"mb" | [b'd', b'd' | b'h' | b'w'] => 0,
                b"g" | b"ic" | b"oc" | [b'i' | b'o' | b'k' | b's', b'd' | b'h' | b'w'] => 1,
                _ => bail!(
                    "unknown field at {}; expected g, mb, ic, oc, n, or one of i, o, k, s, d, p \
                     before d, h or w",
                    excerpt(&descriptor[sizes.len() - rest.len()..])
                ),
            };
            let (digits, tail) = tail.split_at(
                tail.find(|c: char| !c.is_ascii_digit() && c != '-')
                    .unwrap_or(tail.len()),
            );
            let value = digits.parse::<i32>().ok().filter(|&value| value >= least);
            let value = value.with_context(|| {
                format!(
                    "{key} is {digits:?}; expected {} to {}",
                    least.max(0),
                    i32::MAX
                )
            })?;
            let earlier = fields.insert(key, i64::from(value));
            ensure!(
                earlier.is_none_or(|earlier| earlier == i64::from(value)),
                "{key} has two values; expected one layer a line"
            );
            rest = tail.trim_start_matches('_');
        }
        Ok(Self(fields))
    }

    /// A negative pad counts as missing.
    fn get(&self, key: &str) -> Option<i64> {
        self.0.get(key).copied().filter(|&value| value >= 0)
    }

    fn required(&self, key: &str) -> Result<i64> {
        self.get(key)
            .with_context(|| format!("{key} is missing; expected a layer like {EXAMPLE}"))
    }

    /// Spelling out a default does not bring an axis into being.
    fn has_axis(&self, letter: char) -> bool {
        let defaults = [('i', 0), ('o', 0), ('k', 0), ('s', 1), ('d', 0), ('p', 0)];
        defaults.iter().any(|(field, default)| {
            self.get(&format!("{field}{letter}"))
                .is_some_and(|value| value != *default)
        })
    }

    fn axis(&self, letter: char, transposed: bool) -> Result<Option<Axis>> {
        let [input, output, kernel, stride, gap, pad] =
            ['i', 'o', 'k', 's', 'd', 'p'].map(|field| format!("{field}{letter}"));
        let mut input = self.required(&input)?;
        let kernel = self.required(&kernel)?;
        let stride = self.get(&stride).unwrap_or(1);
        let dilation = self.get(&gap).unwrap_or(0) + 1;
        let reach = (kernel - 1) * dilation + 1;
        let (output, pad) = match (self.get(&output), self.get(&pad)) {
            (Some(output), pad) => (output, pad),
            (None, pad) => {
                let pad = pad.unwrap_or(0);
                let output = if transposed {
                    (input - 1) * stride + reach - 2 * pad
                } else {
                    (input - reach + 2 * pad) / stride + 1
                };
                ensure!(
                    output > 0,
                    "a filter that reaches over {reach} with p{letter}{pad} leaves no output of \
                     i{letter}{input}"
                );
                (output, Some(pad))
            }
        };
        let (coarse, fine) = if transposed {
            (input, output)
        } else {
            (output, input)
        };
        let both_pads = (coarse - 1) * stride - fine + reach;
        let leading = pad.unwrap_or(both_pads / 2);
        let trailing = both_pads - leading;
        if leading < 0 {
            return Ok(None);
        }
        let excess = (-trailing).max(0);
        if !transposed && excess >= stride {
            // Input that whole windows would fit in, but that the descriptor leaves unread.
            input = (input - excess).max(0);
        }
        Ok(Some(Axis {
            input: input as usize,
            kernel: kernel as usize,
            stride: stride as usize,
            dilation: dilation as usize,
            pads: [leading as usize, trailing.max(0) as usize],
            output_padding: if transposed { excess as usize } else { 0 },
        }))
    }
}

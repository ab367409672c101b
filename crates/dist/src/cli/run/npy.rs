//! Reads NumPy files, with errors that name them.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use conv_gemm::{Element, f16};
use npyz::{DType, NpyFile, Order, TypeChar};

use super::header;
use crate::aligned::Aligned;
use crate::cli::memory::elements;

/// A file whose header has been read.
pub struct Array {
    /// The flag and the path, for messages.
    pub label: String,
    pub shape: Vec<usize>,
    /// NumPy's name of the element type.
    pub dtype: String,
    file: NpyFile<BufReader<File>>,
}

impl Array {
    pub fn open(flag: &str, path: &Path) -> Result<Self> {
        let label = format!("{flag} {}", path.display());
        Self::read_header(label.clone(), path).with_context(|| format!("cannot read {label}"))
    }

    fn read_header(label: String, path: &Path) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(1 << 16, File::open(path)?);
        let metadata = reader.get_ref().metadata()?;
        let (header, header_len) = header::read(&mut reader)?;
        let file = NpyFile::with_header(header, reader);
        let shape: Vec<_> = file.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
        let promised = elements(&shape).saturating_mul(file.dtype().num_bytes().unwrap_or(0));
        let found = metadata.len().saturating_sub(header_len as u64);
        if metadata.is_file() && found < promised as u64 {
            let cause = format!("it is cut short: its shape {shape:?} takes {promised} bytes, and it has {found}");
            return Err(io::Error::other(cause));
        }
        Ok(Self { label, shape, dtype: dtype_name(&file.dtype()), file })
    }

    pub fn is_float(&self) -> bool {
        self.dtype.starts_with("float")
    }

    pub fn wrong_type<T>(&self, expected: &str) -> Result<T> {
        bail!("{} has type {}; expected {expected}", self.label, self.dtype)
    }

    /// Refuses a table where one value for each channel is due. Axes of size 1 do no harm.
    pub fn vector(self) -> Result<Self> {
        let long_axes = self.shape.iter().filter(|&&size| size != 1).count();
        ensure!(
            long_axes <= 1,
            "{} has shape {:?}; expected one value for each output channel",
            self.label,
            self.shape
        );
        Ok(self)
    }

    /// Any float, rounded to f32.
    pub fn floats(self) -> Result<Aligned<f32>> {
        match self.dtype.as_str() {
            "float16" => self.converted(|value: f16| Ok(value.to_f32_const())),
            "float32" => self.converted(Ok),
            "float64" => self.converted(|value: f64| Ok(value as f32)),
            _ => self.wrong_type("float16, float32 or float64"),
        }
    }

    /// Integers that fit 32 bits.
    pub fn integers(self) -> Result<Aligned<i32>> {
        match self.dtype.as_str() {
            "uint8" => self.converted(|value: u8| Ok(value.into())),
            "int8" => self.converted(|value: i8| Ok(value.into())),
            "int32" => self.converted(Ok),
            "int64" => self
                .converted(|value: i64| value.try_into().ok().with_context(|| format!("{value} does not fit 32 bits"))),
            _ => self.wrong_type("uint8, int8, int32 or int64"),
        }
    }

    /// Elements of type `T`, for which float64 passes as float32.
    pub fn values<T: Stored>(self) -> Result<Aligned<T>> {
        let expected = dtype_name(&T::default_dtype());
        match (self.dtype.as_str(), expected.as_str()) {
            ("float64", "float32") => self.converted(|value: f64| Ok(bytemuck::cast(value as f32))),
            (found, _) if found == expected => self.converted(Ok),
            _ => self.wrong_type(&expected),
        }
    }

    /// The elements in C order.
    fn converted<S: npyz::Deserialize, T: Pod>(self, convert: impl Fn(S) -> Result<T>) -> Result<Aligned<T>> {
        let Self { label, shape, file, .. } = self;
        let read = || {
            let mut tensor = Aligned::filled(elements(&shape), T::zeroed())?;
            let fortran = file.order() == Order::Fortran;
            for (index, value) in file.data::<S>()?.enumerate() {
                tensor[if fortran { c_index(index, &shape) } else { index }] =
                    convert(value.map_err(header::name_early_end)?)?;
            }
            anyhow::Ok(tensor)
        };
        read().with_context(|| format!("cannot read {label}"))
    }
}

/// Where an element of a Fortran-order array stands in C order.
fn c_index(fortran_index: usize, shape: &[usize]) -> usize {
    shape.iter().fold((0, fortran_index), |(index, rest), size| (index * size + rest % size, rest / size)).0
}

fn dtype_name(dtype: &DType) -> String {
    let DType::Plain(plain) = dtype else { return "record".to_owned() };
    let kind = match plain.type_char() {
        TypeChar::Float => "float",
        TypeChar::Int => "int",
        TypeChar::Uint => "uint",
        TypeChar::Complex => "complex",
        _ => return plain.to_string(),
    };
    format!("{kind}{}", plain.size_field() * 8)
}

/// An element type that both the library and NumPy have.
pub trait Stored: Element + npyz::AutoSerialize + npyz::Deserialize {}

impl<T: Element + npyz::AutoSerialize + npyz::Deserialize> Stored for T {}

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
use crate::cli::tell;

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

    pub fn is_byte(&self) -> bool {
        matches!(self.dtype.as_str(), "uint8" | "int8")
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

    /// Any numbers, rounded to f32, whose range must hold them.
    pub fn floats(self) -> Result<Aligned<f32>> {
        self.numbers(|value| {
            ensure!(!overflows_f32(value), "{value:e} is past the range of float32, which ends at {:e}", f32::MAX);
            Ok(value as f32)
        })
    }

    /// Refuses integers, which are more likely the file of the zero points.
    pub fn scales(self) -> Result<Aligned<f32>> {
        if self.is_float() { self.floats() } else { self.wrong_type("float16, float32 or float64") }
    }

    /// Integers that fit 32 bits.
    pub fn integers(self) -> Result<Aligned<i32>> {
        if self.is_float() {
            return self.wrong_type("integers");
        }
        self.numbers(|value| {
            ensure!(f64::from(value as i32) == value, "{value} does not fit 32 bits");
            Ok(value as i32)
        })
    }

    /// Elements of type `T`. Other numbers pass as float32, where a no-data value past its range becomes infinite.
    pub fn values<T: Stored>(self) -> Result<Aligned<T>> {
        let expected = dtype_name(&T::default_dtype());
        if self.dtype == expected {
            return self.converted(Ok);
        }
        if expected != "float32" {
            return self.wrong_type(&expected);
        }
        let label = self.label.clone();
        let mut overflows = 0_usize;
        let values = self.numbers(|value| {
            overflows += usize::from(overflows_f32(value));
            Ok(bytemuck::cast(value as f32))
        })?;
        if overflows > 0 {
            tell(format_args!(
                "note: {overflows} of the values of {label} are past the range of float32, and became infinite"
            ));
        }
        Ok(values)
    }

    /// Elements of type `T`, for which only float64 passes as float32.
    pub fn values_of_type<T: Stored>(self) -> Result<Aligned<T>> {
        let expected = dtype_name(&T::default_dtype());
        if self.dtype == expected || self.dtype == "float64" { self.values() } else { self.wrong_type(&expected) }
    }

    /// An f64 holds every float, and every integer of up to 53 bits.
    fn numbers<T: Pod>(self, mut convert: impl FnMut(f64) -> Result<T>) -> Result<Aligned<T>> {
        match self.dtype.as_str() {
            // The other conversions of `half` trap where the CPU has F16C and the system has AVX off.
            "float16" => self.converted(|value: f16| convert(value.to_f64_const())),
            "float32" => self.converted(|value: f32| convert(value.into())),
            "float64" => self.converted(convert),
            "uint8" => self.converted(|value: u8| convert(value.into())),
            "int8" => self.converted(|value: i8| convert(value.into())),
            "uint16" => self.converted(|value: u16| convert(value.into())),
            "int16" => self.converted(|value: i16| convert(value.into())),
            "uint32" => self.converted(|value: u32| convert(value.into())),
            "int32" => self.converted(|value: i32| convert(value.into())),
            "uint64" => self.converted(|value: u64| convert(value as f64)),
            "int64" => self.converted(|value: i64| convert(value as f64)),
            _ => self.wrong_type("floats or integers of up to 64 bits"),
        }
    }

    /// The elements in C order.
    fn converted<S: npyz::Deserialize, T: Pod>(self, mut convert: impl FnMut(S) -> Result<T>) -> Result<Aligned<T>> {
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

fn overflows_f32(value: f64) -> bool {
    value.is_finite() && (value as f32).is_infinite()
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

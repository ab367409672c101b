//! Reads NumPy files, with errors that name them.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use conv_gemm::f16;
use npyz::{DType, Endianness, Order, TypeChar};

use super::flags::Precision;
use super::header::{self, ElementType, Stored};
use crate::aligned::Aligned;
use crate::cli::tell;
use crate::excerpts::Excerpt;
use crate::shape::elements;

/// The elements that are converted at a time.
const CHUNK: usize = 16 << 10;
const NUMBERS: &str = "floats or integers of up to 64 bits";

trait Bytes: Read + Seek + Send {}

impl<T: Read + Seek + Send> Bytes for T {}

/// A file whose header has been read.
pub struct Array {
    #[cfg(feature = "mpi")]
    pub path: std::path::PathBuf,
    /// The flag and the path, for messages.
    pub label: String,
    pub shape: Vec<usize>,
    /// NumPy's name of the element type.
    pub dtype: String,
    /// Whether the file can be read in any order, as a pipe cannot.
    pub can_seek: bool,
    /// Whether a finite value that was read has become an infinity of f32.
    pub has_overflowed: bool,
    element_bytes: usize,
    is_swapped: bool,
    is_fortran: bool,
    bytes: Box<dyn Bytes>,
    /// Where the elements start in `bytes`.
    start: u64,
    /// The element that a read without a seek would get.
    next: usize,
}

impl Array {
    pub fn open(flag: &str, path: &Path) -> Result<Self> {
        let label = format!("{flag} {}", path.display());
        Self::read_header(label.clone(), path).with_context(|| format!("cannot read {label}"))
    }

    fn read_header(label: String, path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        let (header, header_len) = header::read(&mut file)?;
        let shape: Vec<_> = header
            .shape()
            .iter()
            .map(|&size| usize::try_from(size).unwrap_or(usize::MAX))
            .collect();
        let dtype = header.dtype();
        let element_bytes = dtype.num_bytes().unwrap_or(0);
        let promised = elements(&shape).saturating_mul(element_bytes);
        let found = metadata.len().saturating_sub(header_len as u64);
        if metadata.is_file() && found < promised as u64 {
            let cause = format!(
                "it is cut short: its shape {shape:?} takes {promised} bytes, and it has {found}"
            );
            return Err(io::Error::other(cause));
        }
        let foreign = if cfg!(target_endian = "big") {
            Endianness::Little
        } else {
            Endianness::Big
        };
        Ok(Self {
            #[cfg(feature = "mpi")]
            path: path.to_owned(),
            label,
            shape,
            dtype: dtype_name(&dtype),
            can_seek: metadata.is_file(),
            has_overflowed: false,
            element_bytes,
            is_swapped: matches!(&dtype, DType::Plain(plain) if plain.endianness() == foreign),
            is_fortran: header.order() == Order::Fortran,
            bytes: Box::new(file),
            start: header_len as u64,
            next: 0,
        })
    }

    pub fn is_float(&self) -> bool {
        self.dtype.starts_with("float")
    }

    /// The narrowest floats that lose nothing of the array's type, as far as any do.
    pub fn precision(&self) -> Result<Precision> {
        match self.dtype.as_str() {
            "float16" | "float32" | "uint8" | "int8" | "uint16" | "int16" => Ok(Precision::F32),
            "float64" | "uint32" | "int32" | "uint64" | "int64" => Ok(Precision::F64),
            _ => self.wrong_type(NUMBERS),
        }
    }

    pub fn is_byte(&self) -> bool {
        matches!(self.dtype.as_str(), "uint8" | "int8")
    }

    pub fn wrong_type<T>(&self, expected: &str) -> Result<T> {
        bail!(
            "{} has type {}; expected {expected}",
            self.label,
            self.dtype
        )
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
            ensure!(
                !overflows_f32(value),
                "{value:e} is past the range of float32, which ends at {:e}",
                f32::MAX
            );
            Ok(value as f32)
        })
    }

    /// Refuses integers, which are more likely the file of the zero points.
    pub fn scales(self) -> Result<Aligned<f32>> {
        if self.is_float() {
            self.floats()
        } else {
            self.wrong_type("float16, float32 or float64")
        }
    }

    /// Integers that fit 32 bits.
    pub fn integers(self) -> Result<Aligned<i32>> {
        if self.is_float() {
            return self.wrong_type("integers");
        }
        self.numbers(|value| {
            ensure!(
                f64::from(value as i32) == value,
                "{value} does not fit 32 bits"
            );
            Ok(value as i32)
        })
    }

    /// A residual has the output's type. The two wide floats pass for each other.
    pub fn check_residual(&self, output: ElementType) -> Result<()> {
        let expected = output.name();
        let both_wide = [&expected, &self.dtype]
            .iter()
            .all(|name| matches!(name.as_str(), "float32" | "float64"));
        if self.dtype == expected || both_wide {
            Ok(())
        } else {
            self.wrong_type(&expected)
        }
    }

    /// All the elements, as [`read`](Self::read) gives them.
    pub fn values<T: Stored>(self) -> Result<Aligned<T>> {
        self.whole(|array, values| array.read_values(0, T::TYPE, bytemuck::cast_slice_mut(values)))
    }

    /// Makes any part of the array readable. A pipe is emptied into a file without a name in
    /// `folder`.
    pub fn seekable(mut self, folder: &Path) -> Result<Self> {
        let label = self.label.clone();
        self.reorder()
            .with_context(|| format!("cannot read {label}"))?;
        if self.can_seek {
            return Ok(self);
        }
        let mut spool = || {
            let mut copy = tempfile::tempfile_in(folder)?;
            let len = elements(&self.shape).saturating_mul(self.element_bytes) as u64;
            io::copy(&mut self.bytes.by_ref().take(len), &mut copy)?;
            copy.rewind().map(|()| copy)
        };
        let copy =
            spool().with_context(|| format!("cannot copy {label} into {}", folder.display()))?;
        Ok(Array {
            bytes: Box::new(copy),
            start: 0,
            ..self
        })
    }

    /// Reads an excerpt. The elements must have the `wanted` type, unless that is f32 or f64, to
    /// which any number is converted. A no-data value past the range of f32 becomes infinite.
    pub fn read(&mut self, excerpt: &Excerpt, wanted: ElementType, to: &mut [u8]) -> Result<()> {
        let read = excerpt.stretches().try_for_each(|at| {
            let bytes = at.in_excerpt.start * wanted.bytes..at.in_excerpt.end * wanted.bytes;
            self.read_values(at.in_tensor.start, wanted, &mut to[bytes])
        });
        read.with_context(|| format!("cannot read {}", self.label))
    }

    pub fn note_overflow(&self) {
        tell(format_args!(
            "note: some values of {} are past the range of float32, and became infinite",
            self.label
        ));
    }

    fn numbers<T: Pod>(self, convert: impl FnMut(f64) -> Result<T>) -> Result<Aligned<T>> {
        self.whole(|array, values| array.read_numbers(0, values, convert))
    }

    fn whole<T: Pod>(
        mut self,
        read: impl FnOnce(&mut Self, &mut [T]) -> Result<()>,
    ) -> Result<Aligned<T>> {
        let all = || {
            self.reorder()?;
            let mut values = Aligned::filled(elements(&self.shape), T::zeroed())?;
            read(&mut self, &mut values).map(|()| values)
        };
        all().with_context(|| format!("cannot read {}", self.label))
    }

    /// Brings an array in Fortran order into memory, in C order.
    fn reorder(&mut self) -> Result<()> {
        if !self.is_fortran {
            return Ok(());
        }
        let count = elements(&self.shape);
        let size = self.element_bytes;
        let mut ordered = Aligned::filled(count.saturating_mul(size), 0)?;
        let mut file = io::BufReader::new(&mut self.bytes);
        for index in 0..count {
            file.read_exact(&mut ordered[c_index(index, &self.shape) * size..][..size])
                .map_err(header::name_early_end)?;
        }
        self.bytes = Box::new(Cursor::new(ordered));
        self.start = 0;
        self.is_fortran = false;
        self.can_seek = true;
        Ok(())
    }

    fn read_values(&mut self, first: usize, wanted: ElementType, to: &mut [u8]) -> Result<()> {
        let expected = wanted.name();
        if self.dtype == expected {
            return Ok(self.read_raw(first, to)?);
        }
        if expected == "float64" {
            return self.read_numbers(first, bytemuck::cast_slice_mut(to), Ok);
        }
        if expected != "float32" {
            return self.wrong_type(&expected);
        }
        let mut has_overflowed = self.has_overflowed;
        self.read_numbers(first, bytemuck::cast_slice_mut(to), |value| {
            has_overflowed |= overflows_f32(value);
            Ok(value as f32)
        })?;
        self.has_overflowed = has_overflowed;
        Ok(())
    }

    /// An f64 holds every float, and every integer of up to 53 bits.
    fn read_numbers<T>(
        &mut self,
        first: usize,
        to: &mut [T],
        mut convert: impl FnMut(f64) -> Result<T>,
    ) -> Result<()> {
        match self.dtype.as_str() {
            // The other conversions of `half` trap where the CPU has F16C and the system has AVX
            // off.
            "float16" => self.converted(first, to, |value: f16| convert(value.to_f64_const())),
            "float32" => self.converted(first, to, |value: f32| convert(value.into())),
            "float64" => self.converted(first, to, convert),
            "uint8" => self.converted(first, to, |value: u8| convert(value.into())),
            "int8" => self.converted(first, to, |value: i8| convert(value.into())),
            "uint16" => self.converted(first, to, |value: u16| convert(value.into())),
            "int16" => self.converted(first, to, |value: i16| convert(value.into())),
            "uint32" => self.converted(first, to, |value: u32| convert(value.into())),
            "int32" => self.converted(first, to, |value: i32| convert(value.into())),
            "uint64" => self.converted(first, to, |value: u64| convert(value as f64)),
            "int64" => self.converted(first, to, |value: i64| convert(value as f64)),
            _ => self.wrong_type(NUMBERS),
        }
    }

    fn converted<S: Pod, T>(
        &mut self,
        first: usize,
        to: &mut [T],
        mut convert: impl FnMut(S) -> Result<T>,
    ) -> Result<()> {
        let mut stored = vec![S::zeroed(); CHUNK.min(to.len())];
        for (index, to) in to.chunks_mut(CHUNK).enumerate() {
            self.read_raw(
                first + index * CHUNK,
                bytemuck::cast_slice_mut(&mut stored[..to.len()]),
            )?;
            for (to, &value) in to.iter_mut().zip(&stored) {
                *to = convert(value)?;
            }
        }
        Ok(())
    }

    /// Reads elements as they are stored. It seeks only if it must, so a pipe can be read from
    /// start to end.
    fn read_raw(&mut self, first: usize, to: &mut [u8]) -> io::Result<()> {
        if first != self.next {
            self.bytes.seek(SeekFrom::Start(
                self.start + (first * self.element_bytes) as u64,
            ))?;
        }
        self.next = first + to.len() / self.element_bytes;
        self.bytes.read_exact(to).map_err(header::name_early_end)?;
        // A loop for each size is many times as fast as one for all.
        match self.element_bytes {
            _ if !self.is_swapped => {}
            2 => reverse_each::<2>(to),
            4 => reverse_each::<4>(to),
            8 => reverse_each::<8>(to),
            _ => {}
        }
        Ok(())
    }
}

/// Reverses the bytes of each element.
fn reverse_each<const BYTES: usize>(elements: &mut [u8]) {
    elements
        .as_chunks_mut::<BYTES>()
        .0
        .iter_mut()
        .for_each(|element| element.reverse());
}

fn overflows_f32(value: f64) -> bool {
    value.is_finite() && (value as f32).is_infinite()
}

/// Where an element of a Fortran-order array stands in C order.
fn c_index(fortran_index: usize, shape: &[usize]) -> usize {
    let mut index = 0;
    let mut rest = fortran_index;
    for size in shape {
        index = index * size + rest % size;
        rest /= size;
    }
    index
}

fn dtype_name(dtype: &DType) -> String {
    let DType::Plain(plain) = dtype else {
        return "record".to_owned();
    };
    let kind = match plain.type_char() {
        TypeChar::Float => "float",
        TypeChar::Int => "int",
        TypeChar::Uint => "uint",
        TypeChar::Complex => "complex",
        _ => return plain.to_string(),
    };
    format!("{kind}{}", plain.size_field() * 8)
}

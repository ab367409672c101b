//! Writes and reads the header of a NumPy file, and names what is wrong with a file that has none.

use std::io::{self, Read};

use conv_gemm::{Element, bf16, f16};
use npyz::NpyHeader;

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy writes a longer header only for a record type. `npyz` would allocate whatever length a
/// file claims.
const LONGEST_TEXT: usize = u16::MAX as usize;
/// The dictionary, the shape and the unit of a date. The time to parse multiplies with each
/// bracket.
const MOST_BRACKETS: usize = 3;

/// An element type as NumPy knows it.
pub trait Stored: Element {
    const TYPE: ElementType;
}

#[derive(Clone, Copy)]
pub struct ElementType {
    /// The letter in NumPy's description of the type.
    kind: char,
    pub bytes: usize,
}

impl ElementType {
    /// NumPy's name of the type.
    pub fn name(self) -> String {
        let kind = match self.kind {
            'f' => "float",
            'i' => "int",
            'u' => "uint",
            _ => "void",
        };
        format!("{kind}{}", 8 * self.bytes)
    }
}

macro_rules! stored {
    ($($type:ty: $kind:literal),*) => {$(
        impl Stored for $type {
            const TYPE: ElementType = ElementType { kind: $kind, bytes: size_of::<$type>() };
        }
    )*};
}
// NumPy lacks bf16, and keeps it as raw bytes.
stored!(f32: 'f', f64: 'f', f16: 'f', bf16: 'V', u8: 'u', i8: 'i', i32: 'i');

/// All that stands before the elements of an array in C order.
pub fn of_array(element: ElementType, shape: &[usize]) -> Vec<u8> {
    const VERSION: [u8; 2] = [1, 0];
    let order = match element.bytes {
        1 => '|',
        _ if cfg!(target_endian = "big") => '>',
        _ => '<',
    };
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let text = format!(
        "{{'descr': '{order}{}{}', 'fortran_order': False, 'shape': ({sizes}), }}",
        element.kind, element.bytes
    );
    // The elements start on a multiple of 64 bytes.
    let before = MAGIC.len() + VERSION.len() + size_of::<u16>();
    let width = (before + text.len() + 1).next_multiple_of(64) - before - 1;
    let text = format!("{text:width$}\n");
    [
        MAGIC,
        &VERSION,
        &(text.len() as u16).to_le_bytes(),
        text.as_bytes(),
    ]
    .concat()
}

/// The header, and its length in bytes.
pub fn read(file: &mut impl Read) -> io::Result<(NpyHeader, usize)> {
    let mut start = Vec::new();
    file.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    if !MAGIC.starts_with(&start) {
        let found = if start.starts_with(b"PK") {
            "a ZIP archive, such as an .npz"
        } else {
            "not a NumPy file"
        };
        return Err(io::Error::other(format!(
            "it is {found}; expected one array, as numpy.save writes it"
        )));
    }
    let version = next_bytes(file, 2)?;
    let length = next_bytes(file, if version[0] == 1 { 2 } else { 4 })?;
    let text_len = length
        .iter()
        .rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    if text_len > LONGEST_TEXT {
        return Err(io::Error::other(format!(
            "its header claims {text_len} bytes; expected at most {LONGEST_TEXT}"
        )));
    }
    let text = next_bytes(file, text_len)?;
    if text.iter().filter(|byte| b"{[(".contains(byte)).count() > MOST_BRACKETS {
        return Err(io::Error::other(
            "its header nests brackets, as for a record type; expected an array of numbers",
        ));
    }
    let bytes = [start, version, length, text].concat();
    let header = NpyHeader::from_reader(&bytes[..]).map_err(|error| {
        // A syntax error goes on to quote the whole header.
        let cause: String = error
            .to_string()
            .chars()
            .take_while(|&letter| letter != '\n')
            .take(100)
            .collect();
        io::Error::other(format!("its header is not valid: {cause}"))
    })?;
    Ok((header, bytes.len()))
}

fn next_bytes(file: &mut impl Read, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    file.read_exact(&mut bytes).map_err(name_early_end)?;
    Ok(bytes)
}

/// The standard library's words for an early end speak of a buffer.
pub fn name_early_end(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        io::Error::other("it is cut short")
    } else {
        error
    }
}

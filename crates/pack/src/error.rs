/// Why a call was refused. The message names the values at fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A shape, length or parameter is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The problem is sound, but the algorithm or instruction set that was asked for cannot do it.
    #[error("{0}")]
    Unsupported(String),
    /// A size is past a limit, or its memory could not be allocated.
    #[error("{0}")]
    TooLarge(String),
    /// The caller's flag has ended the call early.
    #[error("the call was cancelled")]
    Cancelled,
}

impl Error {
    /// The choice that prints as `name`, or an error that lists them all.
    #[doc(hidden)]
    pub fn parse_choice<T: Copy + ToString>(what: &str, choices: &[T], name: &str) -> Result<T> {
        let names: Vec<String> = choices.iter().map(T::to_string).collect();
        let found = names
            .iter()
            .position(|known| known.eq_ignore_ascii_case(name))
            .map(|at| choices[at]);
        found.ok_or_else(|| {
            Error::Invalid(format!(
                "no {what} is called {name:?}: use one of {}",
                names.join(", ")
            ))
        })
    }
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}

/// The most that an axis may measure, padded or not, and the largest stride and filter reach. Sums
/// of a few of these cannot overflow.
const MAX_EXTENT: usize = isize::MAX as usize >> 7;

/// Refuses a length along an axis that is past the limit.
pub fn checked_extent(what: std::fmt::Arguments<'_>, extent: u128) -> Result<usize> {
    usize::try_from(extent)
        .ok()
        .filter(|&extent| extent <= MAX_EXTENT)
        .ok_or_else(|| {
            Error::TooLarge(format!(
                "{what} is too large: the limit along an axis is {MAX_EXTENT}"
            ))
        })
}

/// The most elements in a tensor. The limit leaves room to count its bytes, padded to whole
/// vectors, without further checks.
const MAX_ELEMENTS: usize = isize::MAX as usize >> 7;

/// The elements of a tensor of this shape.
pub fn checked_product(what: &str, shape: &[usize]) -> Result<usize> {
    // An axis of size 0 must not hide another that is too large.
    let bound = shape
        .iter()
        .try_fold(1_usize, |product, &size| product.checked_mul(size.max(1)));
    bound
        .filter(|&bound| bound <= MAX_ELEMENTS)
        .map(|_| shape.iter().product())
        .ok_or_else(|| {
            Error::TooLarge(format!(
                "{what} of shape {shape:?} is too large: the limit is {MAX_ELEMENTS} elements"
            ))
        })
}

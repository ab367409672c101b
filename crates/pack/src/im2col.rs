use std::ops::Range;

use half::{bf16, f16};

use crate::buffer::{Buffer, zeros};
use crate::conversion::{Bytes, Conversion};
use crate::cpu::{Routine, Simd};
use crate::tensor::{Rows, Strides, Tensor};
use crate::{Axis, Block, BlockSize, Element, Geometry, Isa, Result, checked_product, ensure};

/// An input type of [`Im2col::new`]. For `f64` there is [`Im2col::from_f64`], so that a number
/// without a type is `f32`.
pub trait Packable: Source<Operand = Self::Packed> {
    /// The type of the packed elements: `f32` for `f32`, `f16` and `bf16`, and `u8` for `u8`.
    type Packed: Element;
}

/// Any input type of [`Im2col`]: a [`Packable`] one, or `f64`.
pub trait Source: Element {
    /// The type of the packed elements.
    type Operand: Element;
    #[doc(hidden)]
    const CONVERSION: Conversion;
}

impl Source for f64 {
    type Operand = f64;
    const CONVERSION: Conversion = Conversion::F64;
}

macro_rules! packable {
    ($($type:ty => $packed:ty, $conversion:expr;)*) => {$(
        impl Packable for $type {
            type Packed = $packed;
        }

        impl Source for $type {
            type Operand = $packed;
            const CONVERSION: Conversion = $conversion;
        }
    )*};
}

packable! {
    f32 => f32, Conversion::F32;
    f16 => f32, Conversion::F16;
    bf16 => f32, Conversion::Bf16;
    u8 => u8, Conversion::Bytes(Bytes::new(false, 0));
}

/// Packs blocks of the virtual matrix that a [`Geometry`] defines over a batch of images.
///
/// A block may begin and end anywhere, also inside a tap or across images. See the [crate's
/// example](crate).
#[derive(Debug)]
pub struct Im2col<'a, T> {
    input: Input<'a, T>,
    buffer: Buffer,
    /// The packer's own row offsets.
    offsets: Vec<i32>,
    /// The last block that was added to the row offsets.
    summed: Option<Place>,
    wants_offsets: bool,
}

#[derive(Debug)]
struct Input<'a, T> {
    geometry: Geometry,
    images: &'a [T],
    rows: usize,
    block_size: BlockSize,
    tensor: Tensor<'a>,
}

/// Where a block lies in the virtual matrix of a group.
#[derive(Clone, Debug)]
struct Place {
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<'a, T: Packable> Im2col<'a, T> {
    /// A packer for any number of whole images. It allocates nothing yet.
    ///
    /// # Errors
    /// The slice is not a whole number of images, or the block size is 0 or too large.
    pub fn new(geometry: &Geometry, images: &'a [T], block_size: BlockSize) -> Result<Self> {
        Self::of(geometry, images, block_size)
    }
}

impl<'a> Im2col<'a, f64> {
    /// [`new`](Im2col::new) for `f64`, which its blocks hold too.
    ///
    /// # Errors
    /// The slice is not a whole number of images, or the block size is 0 or too large.
    pub fn from_f64(geometry: &Geometry, images: &'a [f64], block_size: BlockSize) -> Result<Self> {
        Self::of(geometry, images, block_size)
    }
}

impl<'a, T: Source> Im2col<'a, T> {
    fn of(geometry: &Geometry, images: &'a [T], block_size: BlockSize) -> Result<Self> {
        let len = images.len();
        let image_len = geometry.input_len();
        ensure!(
            len.is_multiple_of(image_len),
            "{len} input elements are not a whole number of images of {image_len}"
        );
        ensure!(
            checked_product("a block", &[block_size.rows, block_size.depth])? > 0,
            "{block_size:?} is empty"
        );
        let rows = checked_product(
            "a column of the virtual matrix",
            &[len / image_len, geometry.rows_per_image()],
        )?;
        let strides = Strides::dense(
            geometry.layout(),
            geometry.channels(),
            image_len / geometry.channels(),
        );
        let size = Axis::flattened(geometry.axes()).map(|axis| axis.input);
        let tensor = Tensor::new(bytemuck::cast_slice(images), T::CONVERSION, strides, size);
        let input = Input {
            geometry: geometry.clone(),
            images,
            rows,
            block_size,
            tensor,
        };
        Ok(Im2col {
            input,
            buffer: Buffer::default(),
            offsets: Vec::new(),
            summed: None,
            wants_offsets: false,
        })
    }

    /// Uses `isa` instead of the CPU's best instruction set.
    ///
    /// # Errors
    /// The CPU lacks it.
    pub fn with_isa(mut self, isa: Isa) -> Result<Self> {
        self.input.tensor = self.input.tensor.with_isa(isa)?;
        Ok(self)
    }

    /// The rows of the virtual matrix, over all images.
    pub fn rows(&self) -> usize {
        self.input.rows
    }

    /// The columns of the virtual matrix.
    pub fn depth(&self) -> usize {
        self.input.geometry.depth()
    }

    /// The largest block. A buffer for row offsets needs as many elements as this has rows.
    pub fn block_size(&self) -> BlockSize {
        self.input.block_size
    }

    /// The elements of a buffer that holds any block.
    pub fn buffer_len(&self) -> usize {
        self.input.block_size.rows * Input::<T>::padded(self.input.block_size.depth)
    }

    /// Packs a block of a group's virtual matrix into the packer's own buffer. A point-wise block
    /// that lies in the input as it is, with channels last, is a view of the input instead.
    ///
    /// # Errors
    /// The block is empty, larger than the block size or outside the matrix; row offsets were asked
    /// for, and it neither starts at column 0 nor continues the block before it; or the buffer
    /// cannot be allocated.
    pub fn pack(
        &mut self,
        group: usize,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<Block<'_, T::Operand>> {
        let place = self.input.check(group, rows, columns)?;
        let count = place.rows.len();
        let buffer_len = self.buffer_len();
        if self.wants_offsets {
            let continues = |last: &Place| {
                last.group == group
                    && last.rows == place.rows
                    && last.columns.end == place.columns.start
            };
            ensure!(
                place.columns.start == 0 || self.summed.as_ref().is_some_and(continues),
                "row offsets add up from column 0, but columns {:?} do not continue the block \
                 packed before",
                place.columns
            );
            if self.offsets.len() < count {
                self.offsets = zeros(count)?;
            }
        }
        let mut block = match self.input.view(&place) {
            Some(view) => view,
            None => {
                if self.buffer.bytes() == 0 {
                    self.buffer = Buffer::zeros::<T::Operand>(buffer_len)?;
                }
                self.input.copy(&place, self.buffer.as_mut_slice())?
            }
        };
        if self.wants_offsets {
            self.input
                .add_row_offsets(&place, &mut block, &mut self.offsets[..count]);
            self.summed = Some(place);
        }
        Ok(block)
    }

    /// Packs a block into the start of `buffer`, without gaps between its rows and without row
    /// offsets.
    ///
    /// # Errors
    /// The block is empty, larger than the block size or outside the matrix, or the buffer is too
    /// short for it.
    pub fn pack_into<'b>(
        &self,
        group: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        buffer: &'b mut [T::Operand],
    ) -> Result<Block<'b, T::Operand>> {
        self.input
            .copy(&self.input.check(group, rows, columns)?, buffer)
    }
}

impl Im2col<'_, u8> {
    /// The value that fills the padding. Default 0.
    #[must_use]
    pub fn with_zero_point(mut self, zero_point: u8) -> Self {
        self.input.tensor.conversion = Conversion::Bytes(Bytes::new(false, zero_point.into()));
        self
    }

    /// Makes [`pack`](Self::pack) sum each row, which a product needs when a weight zero point is
    /// not 0. The sums include the padding, add up over consecutive blocks of the same rows, start
    /// again at column 0, and wrap at 32 bits.
    #[must_use]
    pub fn with_row_offsets(mut self) -> Self {
        self.wants_offsets = true;
        self
    }

    /// As [`pack_into`](Self::pack_into), and adds the sum of each row to `row_offsets`. A block
    /// that starts at column 0 overwrites them instead.
    ///
    /// # Errors
    /// `pack_into` would refuse the block or the buffer, or there are fewer row offsets than rows.
    pub fn pack_with_offsets_into<'b>(
        &self,
        group: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        buffer: &'b mut [u8],
        row_offsets: &'b mut [i32],
    ) -> Result<Block<'b, u8>> {
        let place = self.input.check(group, rows, columns)?;
        let count = place.rows.len();
        ensure!(
            row_offsets.len() >= count,
            "{} row offsets are too few for {count} rows",
            row_offsets.len()
        );
        let mut block = self.input.copy(&place, buffer)?;
        self.input
            .add_row_offsets(&place, &mut block, &mut row_offsets[..count]);
        Ok(block)
    }
}

impl<'a, T: Source> Input<'a, T> {
    /// A depth rounded up to the interleave.
    fn padded(depth: usize) -> usize {
        depth.next_multiple_of(4_usize.div_ceil(size_of::<T::Operand>()))
    }

    fn check(&self, group: usize, rows: Range<usize>, columns: Range<usize>) -> Result<Place> {
        let groups = self.geometry.groups();
        ensure!(group < groups, "there is no group {group} among {groups}");
        let sides = [
            ("rows", &rows, self.rows, self.block_size.rows),
            (
                "columns",
                &columns,
                self.geometry.depth(),
                self.block_size.depth,
            ),
        ];
        for (what, range, all, most) in sides {
            ensure!(
                range.end <= all,
                "{what} {range:?} leave the virtual matrix, which has {all}"
            );
            ensure!(
                (1..=most).contains(&range.len()),
                "{what} {range:?}: a block has 1 to {most}"
            );
        }
        Ok(Place {
            group,
            rows,
            columns,
        })
    }

    /// The block as a view of the input, if it needs no copying.
    fn view(&self, place: &Place) -> Option<Block<'a, T::Operand>> {
        let rows = place.rows.len();
        let depth = place.columns.len();
        let strides = self.tensor.strides;
        let is_packed_already = self.geometry.is_pointwise()
            && strides.channel == 1
            && self.tensor.conversion.is_identity();
        (is_packed_already && Self::padded(depth) == depth).then(|| {
            let start = strides.at(
                0,
                place.rows.start,
                place.group * self.geometry.depth() + place.columns.start,
            );
            let data =
                bytemuck::cast_slice(&self.images[start..][..(rows - 1) * strides.pixel + depth]);
            Block {
                data,
                rows,
                depth,
                row_stride: strides.pixel,
                row_offsets: None,
            }
        })
    }

    fn copy<'b>(
        &self,
        place: &Place,
        buffer: &'b mut [T::Operand],
    ) -> Result<Block<'b, T::Operand>> {
        let rows = place.rows.len();
        let depth = Self::padded(place.columns.len());
        ensure!(
            buffer.len() >= rows * depth,
            "a buffer of {} is too short for {rows} rows of {depth}",
            buffer.len()
        );
        let data = &mut buffer[..rows * depth];
        data.chunks_exact_mut(depth)
            .for_each(|row| bytemuck::fill_zeroes(&mut row[place.columns.len()..]));

        let channels = self.geometry.channels() / self.geometry.groups();
        let group = place.group * channels..(place.group + 1) * channels;
        let to = Rows {
            data: bytemuck::cast_slice_mut(data),
            pitch: depth * size_of::<T::Operand>(),
        };
        let block = [place.rows.clone(), place.columns.clone()];
        self.tensor.copy_im2col(
            &Axis::flattened(self.geometry.axes()),
            group,
            channels,
            block,
            to,
        )?;
        Ok(Block {
            data,
            rows,
            depth,
            row_stride: depth,
            row_offsets: None,
        })
    }

    fn add_row_offsets<'b>(
        &self,
        place: &Place,
        block: &mut Block<'b, T::Operand>,
        offsets: &'b mut [i32],
    ) {
        for (row, offset) in block.data.chunks(block.row_stride).zip(&mut *offsets) {
            let bytes: &[u8] = bytemuck::cast_slice(&row[..block.depth]);
            let sum = self.tensor.cpu().with_words::<f32>().run(SumBytes(bytes));
            *offset = if place.columns.start == 0 {
                sum
            } else {
                offset.wrapping_add(sum)
            };
        }
        block.row_offsets = Some(offsets);
    }
}

struct SumBytes<'a>(&'a [u8]);

impl Routine for SumBytes<'_> {
    type Real = f32;
    type Output = i32;
    const ADDS_PRODUCTS: bool = false;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> i32 {
        simd.sum_bytes(std::iter::once(self.0), false)
    }
}

//! What every algorithm is given.

use conv_pack::cpu::Cpu;
use conv_pack::{Axis, Format, Layout, Margins, PaddingMode, Span};

use crate::kernel::word::InputType;

/// The most terms that a [long sum](Problem::has_long_sums) adds one by one.
pub const PARTIAL_SUM_TERMS: usize = 512;
/// A filter with more taps than this is large enough to have [long sums](Problem::has_long_sums).
const MANY_TAPS: usize = 64;

/// An ordinary convolution of one image, checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Problem {
    pub axes: [Axis; 3],
    /// With margins, the axes are those of an input that includes its padding, and has no other.
    pub margins: Option<Margins>,
    pub placement: [Placement; 3],
    pub groups: usize,
    /// The input channels of one group.
    pub channels: usize,
    /// The output channels of one group, times the phases. They are the *columns* of its product.
    pub filters: usize,
    /// Whether the phases of a filter lie side by side in the columns, and not the filters of a
    /// phase. On a single pixel, either is the order of the output in one of the layouts.
    pub phases_last: bool,
    /// The axes of one tap that are still to be [absorbed](Self::with_axes_absorbed).
    pub absorbed: [bool; 3],
    pub layout: Layout,
    pub input: Format,
    pub cpu: Cpu,
    /// Whether floats may be multiplied as [scaled](crate::kernel::scaled) words.
    pub may_scale: bool,
}

/// Where a problem's outputs lie along one axis of the layer's: output `o` of phase `p` at
/// `first + o * step + p * phase_step`. Those that fall outside its `size` are dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub first: isize,
    pub step: usize,
    pub phases: usize,
    pub phase_step: usize,
    pub size: usize,
    /// So many of the last phases lack the first tap.
    pub short: usize,
}

impl Placement {
    /// The placement of a layer that is not transposed.
    pub fn dense(axes: &[Axis; 3]) -> [Placement; 3] {
        axes.map(|axis| Placement {
            first: 0,
            step: 1,
            phases: 1,
            phase_step: 1,
            size: axis.output,
            short: 0,
        })
    }

    /// Where some outputs of a phase lie.
    #[inline]
    pub fn of(&self, outputs: Span, phase: usize) -> Span {
        let first =
            self.first + outputs.first * self.step as isize + (phase * self.phase_step) as isize;
        Span {
            first,
            count: outputs.count,
            step: if outputs.count > 1 {
                outputs.step * self.step
            } else {
                1
            },
        }
    }
}

impl Problem {
    /// This problem with its padding filled according to `mode`, if it reads any padding.
    pub fn padded_with(self, mode: PaddingMode) -> Problem {
        let end = |axis: &Axis| axis.position(axis.output - 1, axis.kernel - 1) + 1;
        let stays_inside = |axis: &Axis| axis.pad == 0 && end(axis) <= axis.input as isize;
        if mode == PaddingMode::Zeros || self.axes.iter().all(stays_inside) {
            return self;
        }
        let margins = Margins {
            mode,
            before: self.axes.map(|axis| axis.pad as usize),
            stored: self.axes.map(|axis| axis.input),
            interleaved: 1,
        };
        let axes = self.axes.map(|axis| Axis {
            input: (axis.pad + end(&axis)) as usize,
            pad: 0,
            ..axis
        });
        Problem {
            axes,
            margins: Some(margins),
            ..self
        }
    }

    /// This problem on the model of a CPU that decides every choice which could change the output's
    /// bits.
    pub fn for_deciding(&self) -> Problem {
        Problem {
            cpu: self.cpu.deciding(),
            ..*self
        }
    }

    pub fn kernel(&self) -> [usize; 3] {
        self.axes.map(|axis| axis.kernel)
    }

    pub fn taps(&self) -> usize {
        self.kernel().iter().product()
    }

    pub fn phases(&self) -> usize {
        self.placement.iter().map(|along| along.phases).product()
    }

    /// The filters of one group in each phase.
    pub fn phase_filters(&self) -> usize {
        self.filters / self.phases()
    }

    /// The columns from one phase to the next, and from one filter to the next.
    pub fn column_steps(&self) -> [usize; 2] {
        if self.phases_last {
            [1, self.phases()]
        } else {
            [self.phase_filters(), 1]
        }
    }

    /// Whether each pair of columns is the two phases of a filter that take turns along a line of
    /// the output.
    pub fn has_woven_phases(&self) -> bool {
        let Placement {
            step,
            phases,
            phase_step,
            ..
        } = self.placement[2];
        let take_turns = step == 2 && phases == 2 && phase_step == 1;
        let [columns_between_phases, _] = self.column_steps();
        take_turns && columns_between_phases == 1
    }

    /// Whether some columns lack a tap.
    pub fn is_ragged(&self) -> bool {
        self.placement.iter().any(|along| along.short > 0)
    }

    pub fn has_tap(&self, column: usize, mut tap: usize) -> bool {
        let [phase_step, _] = self.column_steps();
        let mut phase = column / phase_step % self.phases();
        self.placement
            .iter()
            .zip(self.kernel())
            .rev()
            .all(|(along, taps)| {
                let is_there =
                    !tap.is_multiple_of(taps) || phase % along.phases < along.phases - along.short;
                tap /= taps;
                phase /= along.phases;
                is_there
            })
    }

    pub fn output_size(&self) -> [usize; 3] {
        self.axes.map(|axis| axis.output)
    }

    pub fn output_pixels(&self) -> usize {
        self.output_size().iter().product()
    }

    pub fn input_pixels(&self) -> usize {
        self.axes
            .iter()
            .map(|axis| axis.input)
            .fold(1, usize::saturating_mul)
    }

    pub fn is_integer(&self) -> bool {
        self.input.bytes() == 1
    }

    /// Whether each output is added up from partial sums. Under a large filter the terms are often
    /// alike, and in a single running sum every addition would then round the same way.
    pub fn has_long_sums(&self) -> bool {
        !self.is_integer()
            && self.taps() > MANY_TAPS
            && self.taps() * self.channels > PARTIAL_SUM_TERMS
    }

    /// Whether its outputs are all of the layer's.
    pub fn is_dense(&self) -> bool {
        let dense = |(along, axis): (&Placement, &Axis)| {
            along.first == 0 && along.phases == 1 && along.size == axis.output
        };
        self.placement.iter().zip(&self.axes).all(dense)
    }

    /// Whether a kernel can read `channels` consecutive channels as this type from where they lie.
    pub fn lies_as(&self, wanted: InputType, channels: usize) -> bool {
        self.margins.is_none() && self.is_stored_as(wanted, channels)
    }

    /// [`lies_as`](Self::lies_as) for a kernel that finds its own way through the margins.
    pub fn is_stored_as(&self, wanted: InputType, channels: usize) -> bool {
        let stored = matches!(
            (wanted, self.input),
            (InputType::Float, Format::F32 | Format::F64)
                | (InputType::U8, Format::U8)
                | (InputType::I8, Format::I8)
        );
        stored && (self.layout == Layout::Nhwc || channels == 1)
    }

    /// The most pixels in the *window* of a block of this extent: the part of the input under it,
    /// without the padding.
    pub fn window_pixels(&self, extent: [usize; 4]) -> usize {
        let along = self.axes.iter().zip(&extent[1..]).map(|(axis, &outputs)| {
            let span = axis.window(&(0..outputs));
            span.count.min(axis.input.div_ceil(span.step))
        });
        along.fold(extent[0], usize::saturating_mul)
    }

    /// Whether each of the layer's outputs reads the input at its own place, and nothing else.
    pub fn is_point_wise(&self) -> bool {
        self.axes.iter().all(Axis::is_identity) && self.is_dense() && self.margins.is_none()
    }

    /// This problem as one long line of pixels if it is point-wise, and otherwise unchanged.
    pub fn flattened(self) -> Problem {
        let axes = Axis::flattened(&self.axes);
        if self.is_point_wise() {
            Problem {
                axes,
                placement: Placement::dense(&axes),
                ..self
            }
        } else {
            self
        }
    }
}

//! What a fused batch norm adds to a layer: a residual, ReLU and the mask. It shares no code with any adapter.

use crate::client::DType;
use crate::harness::{Allowed, Array, Expected, Operand, Placement, Precision, Trial};
use fastrand::Rng;

/// Which eight elements share a byte of the mask.
#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    Positions,
    Channels,
}

impl Packing {
    /// What a framework chooses for data of `ndim` dimensions.
    pub fn suiting(placement: Placement, ndim: usize) -> Self {
        let is_channels_last = matches!(placement, Placement::ChannelsLast | Placement::MisalignedChannelsLast);
        if is_channels_last || ndim == 2 { Self::Channels } else { Self::Positions }
    }

    pub fn other(self) -> Self {
        if self == Self::Channels { Self::Positions } else { Self::Channels }
    }

    pub fn mask_shape(self, data_shape: &[i64]) -> [i64; 3] {
        let (rows, channels, positions) = (data_shape[0], data_shape[1], data_shape[2..].iter().product::<i64>());
        match self {
            Self::Positions => [rows, channels, (positions + 7) / 8],
            Self::Channels => [rows, (channels + 7) / 8, positions],
        }
    }

    /// The mask's bytes in row-major order. `bit` takes an element's row-major position.
    fn pack(self, data_shape: &[i64], bit: impl Fn(usize) -> bool) -> Vec<u8> {
        let (channels, positions) = (data_shape[1] as usize, data_shape[2..].iter().product::<i64>() as usize);
        let [rows, middle, inner] = self.mask_shape(data_shape).map(|size| size as usize);
        let mut bytes = vec![0; rows * middle * inner];
        for flat in (0..rows * channels * positions).filter(|&flat| bit(flat)) {
            let (row, channel, position) = (flat / positions / channels, flat / positions % channels, flat % positions);
            match self {
                Self::Positions => bytes[(row * middle + channel) * inner + position / 8] |= 1 << (position % 8),
                Self::Channels => bytes[(row * middle + channel / 8) * inner + position] |= 1 << (channel % 8),
            }
        }
        bytes
    }

    fn mark(self, mask: &mut Operand) {
        if self == Self::Channels {
            mask.packed();
        }
    }
}

/// On one rank.
pub struct Fusion {
    packing: Packing,
    pub residual: Option<Array>,
    /// Before it is masked.
    pub grad_output: Array,
    /// The bits that the backward calls are given. They are random, so a kernel that works out its own is caught.
    is_kept: Vec<bool>,
}

impl Fusion {
    pub fn new(packing: Packing, has_residual: bool, grad_output: &Array, random: &mut Rng) -> Self {
        Self {
            packing,
            residual: has_residual.then(|| Array::uniform(random, grad_output.dtype, &grad_output.shape, -2.0, 2.0)),
            grad_output: grad_output.clone(),
            is_kept: grad_output.values.iter().map(|_| random.bool()).collect(),
        }
    }

    /// The gradient with `value` wherever the mask's bit is 0.
    pub fn gradient_masked_with(&self, value: f64) -> Array {
        let Array { dtype, shape, values } = &self.grad_output;
        Array::from_fn(*dtype, shape, |flat| if self.is_kept[flat] { values[flat] } else { value })
    }

    /// Adds the residual to the trial, and to the results of batch norm.
    pub fn add_residual(&self, trial: &mut Trial, normalized: &mut [Expected], precision: Precision) {
        let Some(residual) = &self.residual else { return };
        trial.input("residual", residual);
        for (sum, addend) in normalized.iter_mut().zip(&residual.values) {
            *sum = Expected::within(sum.value + addend, sum.error() + precision.formula(addend.abs()));
        }
    }

    /// Expects the mask for these values before ReLU. Where rounding decides a bit, either is right.
    pub fn expect_mask(&self, trial: &mut Trial, sums: &[Expected]) {
        let shape = &self.grad_output.shape;
        let bits = self.packing.pack(shape, |flat| sums[flat].value > 0.0 || sums[flat].value.is_nan());
        let undecided = self.packing.pack(shape, |flat| sums[flat].value.abs() < sums[flat].error());
        let bytes = bits.into_iter().zip(undecided).map(|(bits, undecided)| Allowed::Flags { bits, undecided });
        self.packing.mark(trial.output("mask", DType::U8, &self.packing.mask_shape(shape), bytes));
    }

    /// Gives a backward call its mask, in which the bits of no element are 1.
    pub fn give_mask(&self, trial: &mut Trial) {
        let shape = &self.grad_output.shape;
        let bytes = self.packing.pack(shape, |flat| !self.is_kept[flat]).into_iter().map(|dropped| f64::from(!dropped));
        self.packing.mark(trial.input("mask", &Array::new(DType::U8, &self.packing.mask_shape(shape), bytes)));
    }
}

pub fn relu(sum: Expected) -> Expected {
    if sum.value + sum.above <= 0.0 { Expected::exactly(0.0) } else { sum }
}

#[test]
fn bits_lie_where_the_header_says() {
    // The element [1, 9, 2, 3] has the position 13 of 15.
    let (shape, flat) = ([2, 10, 3, 5], (10 + 9) * 15 + 13);
    for (packing, byte, bit) in [(Packing::Positions, (10 + 9) * 2 + 1, 5), (Packing::Channels, (2 + 1) * 15 + 13, 1)] {
        let bytes = packing.pack(&shape, |other| other == flat);
        assert_eq!((bytes[byte], bytes.iter().filter(|&&byte| byte != 0).count()), (1 << bit, 1));
    }
}

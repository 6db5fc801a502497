//! The optimizer's arguments, and stochastic rounding.

use super::from_args;
use crate::abi::*;
use crate::{DType, Tensor};

/// The arguments that the two updating operators share, once they are valid.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub weights: &'a [&'a Tensor],
    /// Present for row-wise Adagrad, absent for SGD.
    pub states: Option<&'a [&'a Tensor]>,
    pub learning_rate: f32,
    pub eps: f32,
    /// Present for stochastic rounding of 16-bit weights.
    pub noise: Option<Noise>,
}

from_args!(Update: opdock_embedding_bags_apply_args, opdock_embedding_bags_backward_apply_args => |args| {
    // SAFETY: the schema makes both lists a `tensor[]`.
    let (weights, states) = unsafe { (args.weights.tensors(), args.states.map(|states| states.tensors())) };
    let narrow = weights.first().is_some_and(|table| table.dtype() != DType::F32);
    let noise = (narrow && args.rounding == OPDOCK_ROUNDING_STOCHASTIC).then(|| Noise::new(args.seed, args.step));
    Self { weights, states, learning_rate: args.learning_rate as f32, eps: args.eps as f32, noise }
});

/// Some rows of one table, and their gradients.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub table: usize,
    pub rows: &'a Tensor,
    pub gradients: &'a Tensor,
}

impl<'a> Piece<'a> {
    pub fn all(args: &opdock_embedding_bags_apply_args<'a>) -> impl ExactSizeIterator<Item = Self> + use<'a> {
        // SAFETY: the schema makes both lists a `tensor[]`.
        let (rows, gradients) = unsafe { (args.rows.tensors(), args.gradients.tensors()) };
        let map = args.piece_table_map;
        rows.iter().zip(gradients).enumerate().map(move |(piece, (rows, gradients))| Self {
            table: map.map_or(piece, |map| map.integers()[piece] as usize),
            rows,
            gradients,
        })
    }
}

/// A hash of the seed and the step, which `at` narrows to a table and then to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Noise(pub u64);

impl Noise {
    pub fn new(seed: i64, step: i64) -> Self {
        Self(0).at(seed as u64).at(step as u64)
    }

    /// Mixes with SplitMix64's constants.
    #[inline(always)]
    pub fn at(self, index: u64) -> Self {
        let bits = (self.0 ^ index).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ bits >> 31)
    }

    /// Uses 32-bit steps only, so that a loop over columns is vectorised.
    #[inline(always)]
    fn bits(self, column: u32) -> u32 {
        let bits = (self.0 as u32).wrapping_add(column.wrapping_mul(0x9e37_79b9));
        let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b) ^ (self.0 >> 32) as u32;
        (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35)
    }

    /// One of the two bf16 values around `value`, for this row's `column`.
    #[inline(always)]
    pub fn round_to_bf16(self, value: f32, column: u32) -> f32 {
        let rounded = f32::from_bits(value.to_bits().wrapping_add(self.bits(column) >> 16) & !0xffff);
        if value.is_nan() { value } else { rounded }
    }

    /// One of the two f16 values around `value`, for this row's `column`.
    #[inline(always)]
    pub fn round_to_f16(self, value: f32, column: u32) -> f32 {
        // Subnormals are spaced like the lowest normal numbers, so they are rounded among those.
        const LEAST_NORMAL: f32 = 1.0 / 16384.0;
        let shift = if value.abs() < LEAST_NORMAL { LEAST_NORMAL } else { 0.0 };
        let rounded = (value.abs() + shift).to_bits().wrapping_add(self.bits(column) >> 19) & !0x1fff;
        if value.is_nan() { value } else { (f32::from_bits(rounded) - shift).copysign(value) }
    }
}

//! The two layouts of a fused batch norm's mask, which `opdock_fused_batch_norm_elemt_args` defines.

use crate::tensor::Tensor;

/// Which eight elements share a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// Of one sample and channel: the mask is `[N, C, ceil(S / 8)]`.
    Positions,
    /// Of one sample and position: the mask is `[N, ceil(C / 8), S]`.
    Channels,
}

impl Packing {
    /// `None` if the mask has neither shape. The input has at least two dimensions.
    pub fn of(input: &Tensor, mask: &Tensor) -> Option<Self> {
        [Self::Channels, Self::Positions].into_iter().find(|packing| mask.shape() == packing.mask_shape(input))
    }

    /// The dimension of `[N, C, S]` that is packed.
    pub fn dimension(self) -> usize {
        match self {
            Self::Channels => 1,
            Self::Positions => 2,
        }
    }

    /// The input's shape as `[N, C, S]`.
    pub fn unpacked_shape(input: &Tensor) -> [i64; 3] {
        let shape = input.shape();
        // The sizes of an empty tensor may have any product.
        [shape[0], shape[1], shape[2..].iter().copied().fold(1, i64::saturating_mul)]
    }

    pub fn mask_shape(self, input: &Tensor) -> [i64; 3] {
        let mut shape = Self::unpacked_shape(input);
        shape[self.dimension()] = (shape[self.dimension()] as u64).div_ceil(8) as i64;
        shape
    }
}

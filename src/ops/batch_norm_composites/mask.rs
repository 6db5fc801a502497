//! A fused batch norm's mask, to and from a bool for each element.
//!
//! With the bools, the passes over the data have the data's shape, whatever its strides and however long a row is.

use opdock_sdk::compose::{Array, Pass, fill};
use opdock_sdk::program::Number;
use opdock_sdk::{Call, DType, Packing, Result, Tensor};

const BITS: i64 = 8;

/// Scratch memory with a bool for each bit of a mask.
pub struct Flags<'a> {
    /// Those that belong to an element, in the input's shape.
    pub of_elements: Array<'a>,
    /// All of them, in the mask's three dimensions.
    padded: Array<'a>,
    packed_dim: usize,
    /// How many along that dimension belong to an element.
    used: i64,
}

impl<'a> Flags<'a> {
    /// Allocates them for this input and mask, and does not initialise them.
    pub fn new(call: &'a Call, input: &Tensor, mask: &Tensor) -> Result<Self> {
        let packed_dim = Packing::of(input, mask).expect("the validator accepts no other mask").dimension();
        let used = Packing::unpacked_shape(input)[packed_dim];
        let mut shape = Vec::from(mask.shape());
        shape[packed_dim] = shape[packed_dim].saturating_mul(BITS);
        shape[packed_dim..].rotate_left(1);
        let padded = Array::scratch(call, DType::Bool, &shape)?.move_dim(2, packed_dim);
        let of_elements = padded.narrow(packed_dim, 0, used).view(input.shape()).expect("it only splits a dimension");
        Ok(Self { of_elements, padded, packed_dim, used })
    }

    pub fn unpack(call: &'a Call, input: &Tensor, mask: &'a Tensor) -> Result<Self> {
        let flags = Self::new(call, input, mask)?;
        let dim = flags.packed_dim;
        let pass = Pass::new(call);
        let byte = pass.load(&Array::of(mask).unsqueeze(dim + 1));
        let bit = byte >> pass.position(dim + 1, 4).cast(Number::I32) & 1_i64;
        pass.store(&flags.padded.windows(dim, [mask.shape()[dim], BITS], [BITS, 1]), bit.equal(1_i64));
        pass.map()?;
        Ok(flags)
    }

    pub fn pack(&self, call: &'a Call, mask: &Array<'a>) -> Result {
        let dim = self.packed_dim;
        let unused = self.padded.size(dim) - self.used;
        if unused > 0 {
            fill(call, &self.padded.narrow(dim, self.used, unused), 0.0)?;
        }
        let pass = Pass::new(call);
        let shifted = |bit| pass.load(&self.padded.stepped(dim, bit, mask.size(dim), BITS)).cast(Number::I32) << bit;
        pass.store(mask, (1..BITS).fold(shifted(0), |byte, bit| byte | shifted(bit)));
        pass.map()
    }
}

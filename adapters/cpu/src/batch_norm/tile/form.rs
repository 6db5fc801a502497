//! What a kernel is compiled for. What only costs a branch in its loop is left to run time, to keep the build short.

use crate::simd::{Element, Memory, Real, Simd, Vector};
use std::marker::PhantomData;

pub trait Form {
    type Scalar: Real;
    type Element: Element<Scalar = Self::Scalar>;
    type Vector: Memory<Self::Element> + Memory<Self::Scalar> + Vector<Scalar = Self::Scalar>;

    const BACKWARD: bool;
    const FUSED: bool;
    /// If not, every centre of a map is 0 and is not subtracted, which gives the same bits with an eighth less work.
    const CENTERED: bool;
    /// The elements in a [`Pair`]: a multiple of 8, so that their bits in a mask are whole bytes.
    const PAIR: usize = 2 * <Self::Vector as Vector>::LANES;
}

/// What a kernel takes at each step, in the order that is cheapest for its elements.
pub type Pair<F> = [<F as Form>::Vector; 2];

pub struct FormOf<T, S, const BACKWARD: bool, const FUSED: bool, const CENTERED: bool>(PhantomData<(T, S)>);

impl<T: Element, S: Simd, const BACKWARD: bool, const FUSED: bool, const CENTERED: bool> Form
    for FormOf<T, S, BACKWARD, FUSED, CENTERED>
{
    type Scalar = T::Scalar;
    type Element = T;
    type Vector = T::Vector<S>;

    const BACKWARD: bool = BACKWARD;
    const FUSED: bool = FUSED;
    const CENTERED: bool = CENTERED;
}

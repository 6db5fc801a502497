//! A nest of loops over one shape, and the step of each operand in each loop.

use opdock_sdk::abi::opdock_tensor;
pub use opdock_sdk::compose::Dims;
use opdock_sdk::{Output, Tensor};
use std::cmp::Reverse;
use std::marker::PhantomData;

/// The step of a tensor in dimension `dim` of the `ndim` to which it is broadcast.
pub fn step_of(tensor: &Tensor, dim: usize, ndim: usize) -> i64 {
    match (dim + tensor.shape().len()).checked_sub(ndim) {
        Some(own) if tensor.shape()[own] != 1 => tensor.strides()[own],
        _ => 0,
    }
}

/// `dims` from the longest step to the shortest.
pub fn outermost_first(dims: impl Iterator<Item = usize>, step: impl Fn(usize) -> i64) -> Dims<usize> {
    let mut dims = Dims::from_iter(dims);
    dims.sort_by_key(|&dim| Reverse(step(dim).unsigned_abs()));
    dims
}

pub struct Nest {
    pub shape: Dims,
    /// For each operand.
    pub steps: Vec<Dims>,
}

impl Nest {
    pub fn new(operands: usize) -> Self {
        Self { shape: Dims::default(), steps: vec![Dims::default(); operands] }
    }

    /// Adds the fewest inner loops that visit `dims` of `shape` in row-major order. `step(operand, dim)` is an
    /// operand's step in one of those. Loops of size 1 are left out.
    pub fn append(&mut self, shape: &[i64], dims: &[usize], step: impl Fn(usize, usize) -> i64) {
        let first = self.shape.len();
        for &dim in dims.iter().filter(|&&dim| shape[dim] != 1) {
            let size = shape[dim];
            let last = self.shape.len().wrapping_sub(1);
            // Only the steps of counters can wrap, and those are defined to.
            let continues = |(operand, steps): (usize, &Dims)| steps[last] == step(operand, dim).wrapping_mul(size);
            if self.shape.len() == first || !self.steps.iter().enumerate().all(continues) {
                self.append_single();
            }
            let last = self.shape.len() - 1;
            self.shape[last] *= size;
            self.steps.iter_mut().enumerate().for_each(|(operand, steps)| steps[last] = step(operand, dim));
        }
    }

    /// Adds an inner loop of size 1.
    pub fn append_single(&mut self) {
        self.shape.push(1);
        self.steps.iter_mut().for_each(|steps| steps.push(0));
    }

    /// Adds a loop of size 1 if there are only `count`.
    pub fn add_loop_if_only(&mut self, count: usize) {
        if self.shape.len() == count {
            self.append_single();
        }
    }
}

/// A tensor of the call under another shape and strides, which it borrows.
pub struct Restrided<'a>(opdock_tensor, PhantomData<&'a Tensor>);

impl<'a> Restrided<'a> {
    /// # Safety
    /// `shape` and `strides` have one length, and name only elements of `tensor`, with a count that does not overflow.
    pub unsafe fn new(tensor: &'a Tensor, shape: &'a [i64], strides: &'a [i64]) -> Self {
        let (ndim, shape, strides) = (shape.len() as i32, shape.as_ptr(), strides.as_ptr());
        Self(opdock_tensor { ndim, shape, strides, ..*tensor.raw() }, PhantomData)
    }

    pub fn input(&self) -> &Tensor {
        // SAFETY: `new` has the promises of a tensor as its contract.
        unsafe { Tensor::from_raw(&self.0) }
    }

    /// # Safety
    /// It was made from an output.
    pub unsafe fn output(&self) -> &Output {
        // SAFETY: its elements are those of an output.
        unsafe { Output::from_tensor(self.input()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// An operand's offsets, in the order in which the loops visit them.
    fn visits(shape: &[i64], steps: &[i64]) -> Vec<i64> {
        shape.iter().zip(steps).fold(vec![0], |outer, (&size, &step)| {
            outer.iter().flat_map(|offset| (0..size).map(move |position| offset + position * step)).collect()
        })
    }

    #[test]
    fn loops_merge_only_where_every_operand_continues() {
        let steps = [[12, 4, 4, 1], [0, 4, 0, 1]];
        let mut nest = Nest::new(2);
        nest.append(&[2, 3, 1, 4], &[0, 1, 2, 3], |operand, dim| steps[operand][dim]);
        assert_eq!((&*nest.shape, &*nest.steps[0], &*nest.steps[1]), (&[2, 12][..], &[12, 1][..], &[0, 1][..]));
    }

    proptest! {
        #![proptest_config(crate::runtime::strategies::seeded(256))]
        #[test]
        fn merged_loops_visit_the_same_offsets(dims in prop::collection::vec((1..4i64, [-4..7i64, -4..7]), 0..5)) {
            let shape = Vec::from_iter(dims.iter().map(|dim| dim.0));
            let mut nest = Nest::new(2);
            nest.append(&shape, &Vec::from_iter(0..shape.len()), |operand, dim| dims[dim].1[operand]);
            for operand in 0..2 {
                let steps = Vec::from_iter(dims.iter().map(|dim| dim.1[operand]));
                prop_assert_eq!(visits(&nest.shape, &nest.steps[operand]), visits(&shape, &steps));
            }
        }
    }
}

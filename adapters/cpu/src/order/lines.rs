//! A tensor as lines along one dimension, counted in row-major order over the others.

use crate::threads::Threads;
use opdock_sdk::{Call, Result, Tensor};
use std::ops::Range;
use std::sync::OnceLock;

/// Fewer elements do not repay waking a thread.
const ELEMENTS_PER_THREAD: usize = 1 << 14;

pub struct Line<T> {
    first: *mut T,
    step: isize,
    pub len: usize,
}

impl<T> Line<T> {
    /// `T` is the type of the elements of `tensor`, which is not empty.
    pub fn of(tensor: &Tensor, dim: usize, mut line: usize) -> Self {
        assert_eq!(tensor.element_size(), size_of::<T>());
        let mut first = tensor.address::<T>();
        for other in (0..tensor.shape().len()).rev().filter(|&other| other != dim) {
            let size = tensor.shape()[other] as usize;
            first = first.wrapping_offset((line % size) as isize * tensor.strides()[other] as isize);
            line /= size;
        }
        Self { first, step: tensor.strides()[dim] as isize, len: tensor.shape()[dim] as usize }
    }

    /// The address of one of the tensor's elements.
    #[inline(always)]
    pub fn at(&self, position: usize) -> *mut T {
        assert!(position < self.len);
        self.first.wrapping_offset(position as isize * self.step)
    }
}

/// Gives each line of `input`, which is not empty, to exactly one call of `task`.
pub fn share_lines(call: &Call, input: &Tensor, dim: usize, task: &(dyn Fn(Range<usize>) -> Result + Sync)) -> Result {
    let lines = input.len() / input.shape()[dim] as usize;
    let threads = Threads::of(call).at_most(lines.min(input.len() / ELEMENTS_PER_THREAD));
    let share = lines.div_ceil(threads.count());
    let failure = OnceLock::new();
    threads.parallel_for(lines.div_ceil(share), &|part| {
        if let Err(error) = task(part * share..lines.min((part + 1) * share)) {
            failure.get_or_init(|| error);
        }
    })?;
    failure.into_inner().map_or(Ok(()), Err)
}

//! A view of device memory that can be cut and rearranged without a launch.

use super::dims::Dims;
use crate::abi::{opdock_location, opdock_tensor};
use crate::call::{Call, Scratch};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::memory::Address;
use crate::program::{Element, Number};
use crate::tensor::{Output, Tensor, View, row_major_strides};
use std::marker::PhantomData;
use std::rc::Rc;

/// A tensor of the call, or scratch memory, or a view of either. Every method keeps to the elements that it had, and
/// panics on a dimension or range that it lacks. Scratch memory is freed with its last view.
#[derive(Clone)]
pub struct Array<'a> {
    location: opdock_location,
    start: Address,
    dtype: DType,
    shape: Dims,
    strides: Dims,
    is_writable: bool,
    _scratch: Option<Rc<Scratch<'a>>>,
    _tensor: PhantomData<&'a Tensor>,
}

impl<'a> Array<'a> {
    /// A view of the whole tensor, to be read.
    pub fn of(tensor: &'a Tensor) -> Self {
        Self {
            location: tensor.raw().device,
            start: tensor.start(),
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            strides: tensor.strides().into(),
            is_writable: false,
            _scratch: None,
            _tensor: PhantomData,
        }
    }

    /// A view of the whole output, to be read or written.
    pub fn of_output(output: &'a Output) -> Self {
        Self { is_writable: true, ..Self::of(output) }
    }

    /// Allocates scratch memory on the call's device. It is row-major, and not initialised.
    pub fn scratch(call: &'a Call, dtype: DType, shape: &[i64]) -> Result<Self> {
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.try_into().ok()?));
        let bytes =
            bytes.ok_or_else(|| Error::invalid(format!("scratch of {dtype}{shape:?} would overflow memory")))?;
        let scratch = call.scratch(bytes)?;
        let mut strides = Dims::from(shape);
        row_major_strides(shape, &mut strides);
        Ok(Self {
            location: call.location()?,
            start: Address::of(scratch.base()),
            dtype,
            shape: shape.into(),
            strides,
            is_writable: true,
            _scratch: Some(Rc::new(scratch)),
            _tensor: PhantomData,
        })
    }

    /// Scratch memory of this shape, with its dimensions in the same order in memory.
    pub fn scratch_like(&self, call: &'a Call, dtype: DType) -> Result<Self> {
        let order = self.memory_order();
        Ok(Self::scratch(call, dtype, self.permute(&order).shape())?.unpermute(&order))
    }

    /// Its dimensions, from the one with the longest stride to the one with the shortest.
    pub fn memory_order(&self) -> Dims<usize> {
        let mut order = Dims::from_iter(0..self.ndim());
        order.sort_by_key(|&dim| std::cmp::Reverse(self.strides[dim].unsigned_abs()));
        order
    }

    /// As `scratch_like`, with another size in one dimension.
    pub fn scratch_resized(&self, call: &'a Call, dtype: DType, dim: usize, size: i64) -> Result<Self> {
        let mut layout = self.clone();
        layout.shape[dim] = size;
        layout.scratch_like(call, dtype)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its dtype, as one that the primitives take. Panics on any other.
    pub fn element(&self) -> Element {
        Element::new(self.dtype).expect("the validator accepts no other dtype")
    }

    /// The type in which its values are computed.
    pub fn number(&self) -> Number {
        self.element().widened()
    }

    pub fn ndim(&self) -> usize {
        self.shape.len()
    }

    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    pub fn size(&self, dim: usize) -> i64 {
        self.shape[dim]
    }

    pub fn strides(&self) -> &[i64] {
        &self.strides
    }

    pub fn len(&self) -> i64 {
        if self.is_empty() { 0 } else { self.shape.iter().product() }
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Its descriptor, to be read.
    pub fn input(&self) -> impl std::ops::Deref<Target = Tensor> + use<'a> {
        Borrowed::<Tensor>::new(self)
    }

    /// Its descriptor, to be written. Panics if it is a view of an input.
    pub fn output(&self) -> impl std::ops::Deref<Target = Output> + use<'a> {
        assert!(self.is_writable, "an input cannot be written");
        Borrowed::<Output>::new(self)
    }

    /// A descriptor that borrows it, and so needs no allocation.
    pub(super) fn describe(&self) -> Descriptor<'_> {
        let raw = opdock_tensor {
            data: self.start.base,
            device: self.location,
            ndim: self.ndim() as i32,
            dtype: self.dtype.raw(),
            shape: self.shape.as_ptr(),
            strides: self.strides.as_ptr(),
            byte_offset: self.start.offset,
        };
        Descriptor { raw, is_writable: self.is_writable, _array: PhantomData }
    }

    /// `count` positions of a dimension, from `start`.
    pub fn narrow(&self, dim: usize, start: i64, count: i64) -> Self {
        self.stepped(dim, start, count, 1)
    }

    /// `count` positions of a dimension, from `start` and `step` apart. The step may be 0 or negative.
    pub fn stepped(&self, dim: usize, start: i64, count: i64, step: i64) -> Self {
        let mut view = self.clone();
        view.shape[dim] = count;
        if count != 0 {
            let last = i128::from(start) + i128::from(count - 1) * i128::from(step);
            let positions = 0..i128::from(self.shape[dim]);
            assert!(count > 0 && positions.contains(&start.into()) && positions.contains(&last));
            view.strides[dim] *= if count == 1 { 1 } else { step };
        }
        if !view.is_empty() {
            view.start = self.start.plus(start * self.strides[dim] * self.dtype.size() as i64);
        }
        view
    }

    /// The same bits as another type of the same size.
    pub fn reinterpret(&self, dtype: DType) -> Self {
        assert_eq!(dtype.size(), self.dtype.size());
        Self { dtype, ..self.clone() }
    }

    pub fn flip(&self, dim: usize) -> Self {
        self.stepped(dim, self.shape[dim] - 1, self.shape[dim], -1)
    }

    /// One position of a dimension, without that dimension.
    pub fn select(&self, dim: usize, position: i64) -> Self {
        let mut view = self.narrow(dim, position, 1);
        view.shape.remove(dim);
        view.strides.remove(dim);
        view
    }

    /// A view with a new dimension of size 1 at `dim`.
    pub fn unsqueeze(&self, dim: usize) -> Self {
        let mut view = self.clone();
        view.shape.insert(dim, 1);
        view.strides.insert(dim, 0);
        view
    }

    /// A view with `count` new dimensions of size 1 at `dim`.
    pub fn unsqueeze_many(&self, dim: usize, count: usize) -> Self {
        (0..count).fold(self.clone(), |view, _| view.unsqueeze(dim))
    }

    /// Reorders the dimensions: dimension `d` of the result is dimension `order[d]`.
    pub fn permute(&self, order: &[usize]) -> Self {
        assert!(order.len() == self.ndim() && (0..self.ndim()).all(|dim| order.contains(&dim)));
        let permuted = |values: &[i64]| order.iter().map(|&dim| values[dim]).collect();
        Self { shape: permuted(&self.shape), strides: permuted(&self.strides), ..self.clone() }
    }

    /// The reverse of `permute`.
    pub fn unpermute(&self, order: &[usize]) -> Self {
        let mut inverse = Dims::from(order);
        order.iter().enumerate().for_each(|(place, &dim)| inverse[dim] = place);
        self.permute(&inverse)
    }

    /// Dimension `from` becomes dimension `to`, and the others keep their order.
    pub fn move_dim(&self, from: usize, to: usize) -> Self {
        let mut order = Dims::from_iter((0..self.ndim()).filter(|&dim| dim != from));
        order.insert(to, from);
        self.permute(&order)
    }

    pub fn transpose(&self, first: usize, second: usize) -> Self {
        let mut view = self.clone();
        view.shape.swap(first, second);
        view.strides.swap(first, second);
        view
    }

    /// Broadcast to `shape`, as in NumPy.
    pub fn expand(&self, shape: &[i64]) -> Self {
        let added = shape.len() - self.ndim();
        let mut strides = Dims::from_iter(shape.iter().map(|_| 0));
        for dim in (0..self.ndim()).filter(|&dim| self.shape[dim] != 1) {
            assert_eq!(self.shape[dim], shape[added + dim]);
            strides[added + dim] = self.strides[dim];
        }
        Self { shape: shape.into(), strides, ..self.clone() }
    }

    /// Puts two dimensions in the place of `dim`. Their `[i, j]` is its position `i * steps[0] + j * steps[1]`.
    /// So `sizes` of `[count / 4, 4]` with `steps` of `[4, 1]` split it, and other steps give sliding windows.
    pub fn windows(&self, dim: usize, sizes: [i64; 2], steps: [i64; 2]) -> Self {
        let reach = |side: usize| i128::from(sizes[side] - 1) * i128::from(steps[side]);
        assert!(sizes.iter().chain(&steps).all(|&value| value >= 0));
        assert!(sizes.contains(&0) || reach(0) + reach(1) < self.shape[dim].into());
        let mut view = self.clone();
        view.shape[dim] = sizes[1];
        view.shape.insert(dim, sizes[0]);
        view.strides[dim] = steps[1].wrapping_mul(self.strides[dim]);
        view.strides.insert(dim, steps[0].wrapping_mul(self.strides[dim]));
        view
    }

    /// Puts two dimensions in the place of `dim`: `outer` equal parts of it, and the positions in a part.
    pub fn split(&self, dim: usize, outer: i64) -> Self {
        let inner = self.shape[dim].checked_div(outer).unwrap_or(0);
        assert_eq!(outer * inner, self.shape[dim]);
        self.windows(dim, [outer, inner], [inner, 1])
    }

    /// The same elements in row-major order under another shape, if strides can express that.
    pub fn view(&self, shape: &[i64]) -> Option<Self> {
        let mut strides = Dims::from_iter(shape.iter().map(|_| 0));
        if self.is_empty() {
            assert!(shape.contains(&0));
            return Some(Self { shape: shape.into(), strides, ..self.clone() });
        }
        assert_eq!(shape.iter().product::<i64>(), self.len());
        let mut old = self.shape.iter().zip(&*self.strides).rev().filter(|&(&size, _)| size != 1);
        // The evenly spaced positions that are taken from the old dimensions and not yet given to a new one.
        let (mut count, mut step) = (1, 0);
        for (&size, stride) in shape.iter().zip(&mut *strides).rev() {
            while count % size != 0 {
                let (&old_size, &old_stride) = old.next()?;
                if count == 1 {
                    step = old_stride;
                } else if old_stride != step * count {
                    return None;
                }
                count *= old_size;
            }
            *stride = step;
            count /= size;
            step = step.wrapping_mul(size);
        }
        Some(Self { shape: shape.into(), strides, ..self.clone() })
    }
}

pub(super) struct Descriptor<'a> {
    raw: opdock_tensor,
    is_writable: bool,
    _array: PhantomData<&'a Tensor>,
}

impl Descriptor<'_> {
    pub fn input(&self) -> &Tensor {
        // SAFETY: the array that it borrows has the shape and strides, and keeps the elements live.
        unsafe { Tensor::from_raw(&self.raw) }
    }

    /// Panics if it describes a view of an input.
    pub fn output(&self) -> &Output {
        assert!(self.is_writable, "an input cannot be written");
        // SAFETY: a writable array is a view of an output or of scratch memory.
        unsafe { Output::from_tensor(self.input()) }
    }
}

/// A descriptor that keeps its array's memory, and derefs to `T`.
struct Borrowed<'a, T> {
    view: View,
    _scratch: Option<Rc<Scratch<'a>>>,
    _access: PhantomData<&'a T>,
}

impl<'a, T> Borrowed<'a, T> {
    fn new(array: &Array<'a>) -> Self {
        // SAFETY: an array's elements are live for `'a` or as long as its scratch, and `output` checks who may write.
        let view = unsafe { View::new(array.location, array.start, array.dtype, &array.shape, Some(&array.strides)) };
        Self { view, _scratch: array._scratch.clone(), _access: PhantomData }
    }
}

impl std::ops::Deref for Borrowed<'_, Tensor> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.view
    }
}

impl std::ops::Deref for Borrowed<'_, Output> {
    type Target = Output;

    fn deref(&self) -> &Output {
        &self.view
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::HOST;

    fn offsets(array: &Array) -> Vec<isize> {
        let tensor = array.input();
        tensor.offsets().map(|offset| offset + tensor.start().offset as isize).collect()
    }

    #[test]
    fn a_view_keeps_the_order_of_the_elements_or_is_refused() {
        // SAFETY: the test only measures it.
        let whole = unsafe { View::new(HOST, Address::NULL, DType::U8, &[4, 6, 2], None) };
        let whole = Array::of(&whole);
        let mut made = 0;
        for array in
            [whole.clone(), whole.transpose(0, 1), whole.flip(0), whole.select(2, 0).unsqueeze(2).expand(&[4, 6, 2])]
        {
            for shape in [&[48][..], &[24, 2], &[2, 2, 12], &[4, 1, 3, 2, 2], &[8, 6], &[6, 4, 2], &[3, 16]] {
                let Some(view) = array.view(shape) else { continue };
                assert_eq!(offsets(&view), offsets(&array), "{:?} as {shape:?}", array.strides());
                made += 1;
            }
        }
        assert!(whole.transpose(0, 1).view(&[48]).is_none() && made > 10);
    }

    #[test]
    fn windows_and_steps_name_the_positions_that_they_say() {
        // SAFETY: the test only measures it.
        let line = unsafe { View::new(HOST, Address::NULL, DType::U8, &[7], None) };
        assert_eq!(offsets(&Array::of(&line).windows(0, [3, 2], [2, 1])), [0, 1, 2, 3, 4, 5]);
        assert_eq!(offsets(&Array::of(&line).stepped(0, 6, 3, -2)), [6, 4, 2]);
    }
}

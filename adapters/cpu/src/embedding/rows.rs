//! Arithmetic on whole rows, of any width.

use crate::simd::{CACHE_LINE, Element, Memory, Simd, Vector, prefetch_to_level_2};
use opdock_sdk::Tensor;
use opdock_sdk::embedding::ValueType;

/// f32, f16 or bf16.
pub trait Weight: Element<Scalar = f32> {}

impl<T: Element<Scalar = f32>> Weight for T {}

/// Evaluates `$body` with `$element` as the type that `$dtype` names.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            opdock_sdk::embedding::ValueType::F16 => {
                type $element = half::f16;
                $body
            }
            opdock_sdk::embedding::ValueType::BF16 => {
                type $element = half::bf16;
                $body
            }
            opdock_sdk::embedding::ValueType::F32 => {
                type $element = f32;
                $body
            }
        }
    };
}
pub(super) use with_element;

#[derive(Clone, Copy)]
pub struct Table {
    first: *mut u8,
    /// In elements.
    stride: isize,
    pub rows: u32,
    pub width: usize,
    pub dtype: ValueType,
}

// SAFETY: this only describes memory; whoever reads or writes a row keeps threads apart.
unsafe impl Sync for Table {}

impl Table {
    pub fn new(tensor: &Tensor) -> Self {
        let (rows, width) = (tensor.shape()[0] as u32, tensor.shape()[1] as usize);
        Self {
            first: tensor.address(),
            stride: tensor.strides()[0] as isize,
            rows,
            width,
            dtype: ValueType::of(tensor),
        }
    }

    /// Any `row` gives an address that is fit to prefetch.
    #[inline(always)]
    pub fn row<T>(self, row: u32) -> *mut T {
        self.first.cast::<T>().wrapping_offset((row as isize).wrapping_mul(self.stride))
    }
}

/// A row of a result or of a gradient, of any dtype and stride.
#[derive(Clone, Copy)]
pub struct Row {
    first: *mut u8,
    stride: isize,
    dtype: ValueType,
}

// SAFETY: as for `Table`.
unsafe impl Sync for Row {}

impl Row {
    pub fn first_of(tensor: &Tensor) -> Self {
        let stride = tensor.strides()[tensor.strides().len() - 1] as isize;
        Self { first: tensor.address(), stride, dtype: ValueType::of(tensor) }
    }

    #[inline(always)]
    pub fn offset(self, elements: isize) -> Self {
        Self { first: self.first.wrapping_offset(elements.wrapping_mul(self.dtype.size() as isize)), ..self }
    }

    #[inline(always)]
    pub fn prefetch(self, width: usize) {
        prefetch_row(self.first, width * self.dtype.size());
    }

    /// The first element, if the row is plain f32.
    #[inline(always)]
    pub fn as_floats(self) -> Option<*mut f32> {
        if self.stride == 1 && self.dtype == ValueType::F32 { Some(self.first.cast()) } else { None }
    }

    /// # Safety
    /// The row has as many elements as `values`, and no other thread uses them.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, values: &[f32]) {
        let Self { first, stride, dtype } = self;
        // SAFETY: the caller's promise.
        with_element!(dtype, T => unsafe {
            if stride == 1 {
                return convert::<S::F32, f32, T>(values.as_ptr(), first.cast(), values.len(), 1.0);
            }
            for (column, &value) in (0..).zip(values) {
                first.cast::<T>().offset(column * stride).write(T::narrow(value));
            }
        });
    }

    /// Reads the row, clamped to plus or minus `limit` unless that is 0, and then multiplied by `scale`.
    ///
    /// # Safety
    /// The row and `to` have `width` elements, and no other thread uses `to`.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, to: *mut f32, width: usize, limit: f32, scale: f32) {
        let Self { first, stride, dtype } = self;
        let early_scale = if limit == 0.0 { scale } else { 1.0 };
        // SAFETY: the caller's promise.
        unsafe {
            with_element!(dtype, T => if stride == 1 {
                convert::<S::F32, T, f32>(first.cast(), to, width, early_scale);
            } else {
                for column in 0..width {
                    let value = first.cast::<T>().offset(column as isize * stride).read();
                    to.add(column).write(value.widen() * early_scale);
                }
            });
            if limit != 0.0 {
                for value in std::slice::from_raw_parts_mut(to, width) {
                    *value = value.clamp(-limit, limit) * scale;
                }
            }
        }
    }
}

#[inline(always)]
pub fn prefetch_row<T>(first: *const T, width: usize) {
    // The same steps for every row, wherever it starts in a line, so that no branch is mispredicted.
    for offset in (0..width * size_of::<T>()).step_by(CACHE_LINE) {
        prefetch_to_level_2(first.wrapping_byte_add(offset));
    }
    prefetch_to_level_2(first.wrapping_add(width).wrapping_sub(1));
}

/// `to = from * scale`, over `width` elements of each.
///
/// # Safety
/// Both rows are valid, and separate.
#[inline(always)]
pub unsafe fn convert<V, From, To>(from: *const From, to: *mut To, width: usize, scale: f32)
where
    V: Vector<Scalar = f32> + Memory<From> + Memory<To>,
    From: Weight,
    To: Weight,
{
    let scale = V::splat(scale);
    // SAFETY: the caller's promise.
    unsafe {
        let Some(last) = width.checked_sub(V::LANES) else {
            return (V::load_first(from, width) * scale).store_first(to, width);
        };
        let mut column = 0;
        while column < last {
            (V::load(from.add(column)) * scale).store(to.add(column));
            column += V::LANES;
        }
        // This one may overlap the one before, which is faster than storing a part of it.
        (V::load(from.add(last)) * scale).store(to.add(last));
    }
}

/// # Safety
/// `row` has as many elements as `values`.
#[inline(always)]
pub unsafe fn dot<S: Simd, T: Weight>(row: *const T, values: &[f32]) -> f32 {
    let (lanes, width, values) = (S::F32::LANES, values.len(), values.as_ptr());
    let (mut sum, mut column) = (T::Vector::<S>::zero(), 0);
    // SAFETY: the caller's promise.
    unsafe {
        while column + lanes <= width {
            sum = T::Vector::<S>::load(row.add(column)).mul_add(Memory::load(values.add(column)), sum);
            column += lanes;
        }
        if column < width {
            let last = T::Vector::<S>::load_first(row.add(column), width - column);
            sum = last.mul_add(Memory::load_first(values.add(column), width - column), sum);
        }
    }
    sum.sum()
}

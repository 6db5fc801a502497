//! Validated views of tensor and list arguments.

use crate::DType;
use crate::abi::*;
use std::ffi::c_void;
use std::fmt;
use std::ops::Deref;

const MAX_DIMS: usize = OPDOCK_MAX_DIMS as usize;

/// `count` items at `items`, where C may pass NULL for none.
///
/// # Safety
/// Unless `count` is 0, `items` points to that many values that outlive `'a`.
#[inline]
pub(crate) unsafe fn slice<'a, T>(items: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(items, count) } }
}

/// A tensor with explicit strides, whose sizes do not overflow and whose memory is live.
#[repr(transparent)]
pub struct Tensor(opdock_tensor);

// SAFETY: the descriptor is immutable, and the data is reachable only through raw pointers.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// # Safety
    /// `raw` keeps the promises of this type.
    #[inline]
    pub unsafe fn from_raw(raw: &opdock_tensor) -> &Self {
        // SAFETY: `Tensor` is a transparent wrapper.
        unsafe { &*std::ptr::from_ref(raw).cast() }
    }

    #[inline]
    pub fn raw(&self) -> &opdock_tensor {
        &self.0
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    #[inline]
    pub fn shape(&self) -> &[i64] {
        // SAFETY: a validated tensor has `ndim` sizes.
        unsafe { slice(self.0.shape, self.0.ndim as usize) }
    }

    /// In elements.
    #[inline]
    pub fn strides(&self) -> &[i64] {
        // SAFETY: a validated tensor has `ndim` explicit strides.
        unsafe { slice(self.0.strides, self.0.ndim as usize) }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        // The early exit keeps the compiler from unrolling a loop that is nearly always short.
        self.shape().iter().try_fold(1usize, |product, &size| product.checked_mul(size as usize)).unwrap_or(0)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The address of the first element, on a device with flat addresses.
    #[inline]
    pub fn address<T>(&self) -> *mut T {
        self.0.data.wrapping_byte_add(self.0.byte_offset as usize).cast()
    }

    /// Whether the elements lie in row-major order with no gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1i64;
        let row_major = self.shape().iter().zip(self.strides()).rev().all(|(&size, &stride)| {
            let fits = size == 1 || stride == expected;
            expected = expected.wrapping_mul(size);
            fits
        });
        row_major || self.is_empty()
    }

    /// Each element's distance from the first, in elements, in row-major order.
    pub fn offsets(&self) -> impl ExactSizeIterator<Item = isize> + '_ {
        let mut index = [0; MAX_DIMS];
        let mut next = 0;
        (0..self.len()).map(move |_| {
            let current = next;
            for (dim, (&size, &stride)) in self.shape().iter().zip(self.strides()).enumerate().rev() {
                if index[dim] + 1 < size {
                    index[dim] += 1;
                    next += stride;
                    break;
                }
                next -= index[dim] * stride;
                index[dim] = 0;
            }
            current as isize
        })
    }
}

/// Such as `f32[2, 3]`.
impl fmt::Display for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{:?}", self.dtype(), self.shape())
    }
}

/// Fills `strides` for a row-major tensor of `shape`.
#[inline]
pub fn row_major_strides(shape: &[i64], strides: &mut [i64]) {
    let mut step = 1i64;
    for (stride, &size) in strides.iter_mut().zip(shape).rev() {
        *stride = step;
        step = step.wrapping_mul(size.max(1));
    }
}

/// A tensor descriptor made by a kernel, which owns its shape and strides but not its data.
pub struct View {
    raw: opdock_tensor,
    _dims: Vec<i64>,
}

impl View {
    /// `strides` of `None` means row-major.
    ///
    /// # Safety
    /// Every element lies in memory at `device` that stays live while the view is used.
    pub unsafe fn new(
        device: opdock_location,
        data: *mut c_void,
        byte_offset: u64,
        dtype: DType,
        shape: &[i64],
        strides: Option<&[i64]>,
    ) -> Self {
        let ndim = shape.len();
        assert!(ndim <= MAX_DIMS, "a tensor has at most {MAX_DIMS} dimensions");
        let mut dims = [shape, shape].concat();
        match strides {
            Some(strides) => dims[ndim..].copy_from_slice(strides),
            None => row_major_strides(shape, &mut dims[ndim..]),
        }
        let (shape, strides) = (dims.as_ptr(), dims[ndim..].as_ptr());
        Self { raw: opdock_tensor { data, device, ndim: ndim as i32, dtype, shape, strides, byte_offset }, _dims: dims }
    }
}

impl Deref for View {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        // SAFETY: the strides are explicit, and the maker of the view vouched for its memory.
        unsafe { Tensor::from_raw(&self.raw) }
    }
}

/// A validated list. The operator's schema says what its items are.
#[repr(transparent)]
pub struct List(opdock_list);

// SAFETY: the list and its items are immutable.
unsafe impl Sync for List {}

impl List {
    /// # Safety
    /// `items` are 8-byte values of the schema's type, and outlive the list.
    pub unsafe fn new<T>(items: &[T]) -> Self {
        let struct_size = size_of::<opdock_list>() as u64;
        Self(opdock_list { struct_size, count: items.len() as i64, items: items.as_ptr().cast() })
    }

    pub fn len(&self) -> usize {
        self.0.count as usize
    }

    pub fn is_empty(&self) -> bool {
        self.0.count == 0
    }

    pub fn integers(&self) -> &[i64] {
        // SAFETY: every kind of item is 8 aligned bytes, and any bits make an integer.
        unsafe { slice(self.0.items.cast(), self.len()) }
    }

    pub fn floats(&self) -> &[f64] {
        // SAFETY: every kind of item is 8 aligned bytes, and any bits make a float.
        unsafe { slice(self.0.items.cast(), self.len()) }
    }

    /// # Safety
    /// The schema gives this list the type `tensor[]`.
    pub unsafe fn tensors(&self) -> &[&Tensor] {
        // SAFETY: validation refuses a NULL or malformed item of a `tensor[]`.
        unsafe { slice(self.0.items.cast(), self.len()) }
    }
}

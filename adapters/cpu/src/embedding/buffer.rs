//! Scratch memory that parallel tasks divide among themselves.

use opdock_sdk::{Call, Result, Scratch};
use std::ops::Range;

/// Parts of a multiple of this many floats stay aligned, and off their neighbours' cache lines.
pub const FLOATS_PER_LINE: usize = 16;

/// Plain values that several threads write, each in a range of its own.
pub struct Shared<T> {
    base: *mut T,
    len: usize,
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

// SAFETY: the values are reached only through the unsafe methods, whose callers keep threads apart.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T: Copy> Shared<T> {
    pub fn len(self) -> usize {
        self.len
    }

    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { base: self.base.wrapping_add(range.start), len: range.len() }
    }

    /// The `index`th of the parts that have `len` values.
    pub fn nth(self, index: usize, len: usize) -> Self {
        self.part(index * len..(index + 1) * len)
    }

    pub fn bytes(self) -> Shared<u8> {
        Shared { base: self.base.cast(), len: self.len * size_of::<T>() }
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.base
    }

    /// # Safety
    /// The buffer is live, the values have been written, and nothing writes them during `'a`.
    #[inline(always)]
    pub unsafe fn get<'a>(self) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }
    }

    /// # Safety
    /// The buffer is live, the values have been written, and nothing else uses them during `'a`.
    #[inline(always)]
    pub unsafe fn get_mut<'a>(self) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.base, self.len) }
    }

    /// # Safety
    /// The buffer is live, and nothing else uses the values during `'a`.
    #[inline(always)]
    pub unsafe fn filled<'a>(self, value: T) -> &'a mut [T] {
        // SAFETY: the caller's promise, and the values are written before they are seen.
        unsafe {
            (0..self.len).for_each(|index| self.set(index, value));
            self.get_mut()
        }
    }

    /// # Safety
    /// The buffer is live, `index` is below its length, and no other thread uses that value.
    #[inline(always)]
    pub unsafe fn set(self, index: usize, value: T) {
        debug_assert!(index < self.len);
        // SAFETY: the caller's promise.
        unsafe { self.base.add(index).write(value) }
    }
}

/// Owns values from the call's allocator, which start unwritten.
pub struct Buffer<'a, T> {
    pub values: Shared<T>,
    _scratch: Scratch<'a>,
}

// SAFETY: the scratch is used only on drop, which a shared reference cannot do.
unsafe impl<T: Send> Sync for Buffer<'_, T> {}

impl<'a, T> Buffer<'a, T> {
    pub fn new(call: &'a Call, len: usize) -> Result<Self> {
        // A slice may not start at NULL, which is what 0 bytes would give.
        let scratch = call.scratch(len.max(1).saturating_mul(size_of::<T>()))?;
        Ok(Self { values: Shared { base: scratch.base().cast(), len }, _scratch: scratch })
    }
}

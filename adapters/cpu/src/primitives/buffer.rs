//! Temporary memory for one task.

use crate::simd::CACHE_LINE;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

/// Equal slots of uninitialised memory, each at the start of a cache line. Callers keep it to a few megabytes.
pub struct Buffer {
    memory: Box<[MaybeUninit<UnsafeCell<u8>>]>,
    slot_bytes: usize,
}

// SAFETY: the contents are reached only through raw pointers.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(slots: usize, slot_bytes: usize) -> Self {
        // An odd number of lines keeps the slots from sharing sets of the cache.
        let slot_bytes = (slot_bytes.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        // Aligning by hand is several times cheaper than asking the allocator to.
        let bytes = if slots == 0 { 0 } else { slots * slot_bytes + CACHE_LINE };
        Self { memory: Box::new_uninit_slice(bytes), slot_bytes }
    }

    pub fn slot(&self, index: usize) -> *mut u8 {
        debug_assert!((index + 1) * self.slot_bytes < self.memory.len());
        let start = self.memory.as_ptr().cast::<u8>().cast_mut();
        start.map_addr(|address| address.next_multiple_of(CACHE_LINE) + index * self.slot_bytes)
    }
}

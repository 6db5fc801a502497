//! Device memory and copies.

use super::context::Context;
use super::device::Device;
use super::ffi::{Result, output, to_result};
use opdock::capi::*;
use opdock_sdk::{Address, Direction, MemoryKind, ensure};
use std::ffi::c_void;
use std::ops::Range;

/// An allocation, freed in the order of the stream it was made on.
pub struct Buffer {
    context: Context,
    base: *mut c_void,
    bytes: usize,
    memory: MemoryKind,
}

// SAFETY: any thread may copy or free an allocation, and this type never reads through `base` itself.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Device memory whose contents are unspecified.
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        Self::allocate(context, bytes, 0, MemoryKind::Device)
    }

    /// Device memory that holds `contents`.
    pub fn holding(context: &Context, contents: &[u8]) -> Result<Self> {
        let buffer = Self::new(context, contents.len())?;
        buffer.write(0, contents)?;
        Ok(buffer)
    }

    /// An `alignment` of 0 is the library's default.
    pub fn allocate(context: &Context, bytes: usize, alignment: u64, memory: MemoryKind) -> Result<Self> {
        let raw = context.raw();
        // SAFETY: the call writes the base.
        let base = unsafe { output(|out| opdock_memory_allocate(&raw, bytes as u64, alignment, memory as i32, out)) }?;
        Ok(Self { context: context.clone(), base, bytes, memory })
    }

    /// The device's address or handle.
    pub fn base(&self) -> *mut c_void {
        self.base
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// Copies `contents` to `offset`, and waits.
    pub fn write(&self, offset: usize, contents: &[u8]) -> Result {
        // SAFETY: the wait comes before the borrow ends, even after a failure.
        unsafe { self.queue_write(&self.context, offset, contents) }.and(self.context.synchronize())
    }

    /// Waits, and gives the whole contents.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut contents = vec![0; self.bytes];
        self.read_into(0, &mut contents)?;
        Ok(contents)
    }

    /// Fills `to` from `offset`, and waits.
    pub fn read_into(&self, offset: usize, to: &mut [u8]) -> Result {
        // SAFETY: the wait comes before the borrow ends, even after a failure.
        unsafe { self.queue_read(&self.context, offset, to) }.and(self.context.synchronize())
    }

    /// # Safety
    /// `from` stays valid and unchanged until the copy completes.
    pub unsafe fn queue_write(&self, stream: &Context, offset: usize, from: *const [u8]) -> Result {
        let on_host = Address::of(from);
        // SAFETY: the device's range is checked, and the caller vouches for the host's.
        unsafe { copy(stream, self.start_of(offset, from.len())?, on_host, from.len(), Direction::ToDevice) }
    }

    /// # Safety
    /// `to` stays valid until the copy completes.
    pub unsafe fn queue_read(&self, stream: &Context, offset: usize, to: *mut [u8]) -> Result {
        let on_host = Address::of(to);
        // SAFETY: the device's range is checked, and the caller vouches for the host's.
        unsafe { copy(stream, on_host, self.start_of(offset, to.len())?, to.len(), Direction::ToHost) }
    }

    /// Queues a copy of a range of `from` to `offset`.
    pub fn queue_copy(&self, stream: &Context, offset: usize, from: &Self, range: Range<usize>) -> Result {
        let to = self.start_of(offset, range.len())?;
        let from = from.start_of(range.start, range.len())?;
        // SAFETY: both ranges are checked, and device memory is freed in stream order.
        unsafe { copy(stream, to, from, range.len(), Direction::OnDevice) }
    }

    /// As `queue_copy`, from a buffer of another device.
    ///
    /// # Safety
    /// `from` is kept until the copy completes.
    pub unsafe fn queue_peer_copy(&self, stream: &Context, offset: usize, from: &Self, range: Range<usize>) -> Result {
        let (raw, peer, bytes) = (stream.raw(), from.device().handle, range.len() as u64);
        let to = self.start_of(offset, range.len())?;
        let from = from.start_of(range.start, range.len())?;
        // SAFETY: both ranges are checked. This buffer is freed in stream order, and the caller keeps the other.
        to_result(unsafe {
            opdock_memory_copy_from_peer(&raw, to.base, to.offset, peer, from.base, from.offset, bytes)
        })
    }

    /// As dropping it, but a failure is returned.
    pub fn free(mut self) -> Result {
        self.release()
    }

    fn release(&mut self) -> Result {
        let base = std::mem::take(&mut self.base);
        if base.is_null() {
            return Ok(());
        }
        // SAFETY: `base` came from this context and kind of memory, and is now forgotten.
        to_result(unsafe { opdock_memory_free(&self.context.raw(), base, self.memory as i32) })
    }

    /// Where a range starts, unless it passes the end.
    fn start_of(&self, offset: usize, bytes: usize) -> Result<Address> {
        ensure!(offset.saturating_add(bytes) <= self.bytes, "{bytes} bytes at {offset} pass the end of a buffer");
        Ok(Address::new(self.base, offset as u64))
    }
}

/// # Safety
/// Both ranges stay valid until the copy completes.
unsafe fn copy(stream: &Context, to: Address, from: Address, bytes: usize, direction: Direction) -> Result {
    let raw = stream.raw();
    // SAFETY: the context is whole, and both ranges outlive the copy.
    to_result(unsafe {
        opdock_memory_copy(&raw, to.base, to.offset, from.base, from.offset, bytes as u64, direction as i32)
    })
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

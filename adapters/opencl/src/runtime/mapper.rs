//! Places a new buffer: in host memory, or on the device.

use crate::driver::{Buffer, Event, QueueObject, cl, cl_create};
use opdock_sdk::{Native, Result};
use opencl_sys::*;
use rustix::mm::{Advice, madvise};
use std::ptr::{null, null_mut};

const HUGE_PAGE: usize = 2 << 20;

/// Its queue has no other work, so that it waits for nobody.
pub struct Mapper(QueueObject);

impl Mapper {
    pub fn new(queue: QueueObject) -> Self {
        Self(queue)
    }

    /// Maps the whole of a buffer that nothing uses yet, and gives its address on the host.
    pub fn map(&self, buffer: &Buffer) -> Result<Native> {
        let queue = self.0.raw();
        let flags = CL_MAP_READ | CL_MAP_WRITE;
        let size = buffer.bytes()? as usize;
        // SAFETY: the range is the whole of a live buffer.
        unsafe {
            cl_create!(clEnqueueMapBuffer(queue, buffer.raw(), CL_BLOCKING, flags, 0, size, 0, null(), null_mut()))
        }
    }

    /// Makes the driver allocate a new buffer's memory now.
    /// A GPU's driver puts that off until the buffer is used, and its failure would then be that of a kernel.
    pub fn put_on_device(&self, buffer: &Buffer) -> Result {
        let flags = CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED;
        let mut raw = null_mut();
        // SAFETY: the list has one live buffer, and success gives one reference to the event.
        let migration = unsafe {
            cl!(clEnqueueMigrateMemObjects(self.0.raw(), 1, &buffer.raw(), flags, 0, null(), &mut raw))?;
            Event::from_raw(raw)
        };
        migration.wait()
    }

    /// Asks for huge pages under a CPU's new buffer. Without them, its first write and every strided walk are slow.
    pub fn ask_for_huge_pages(&self, buffer: &Buffer) -> Result {
        let size = buffer.bytes()? as usize;
        let start = self.map(buffer)?;
        let skipped = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
        let whole_pages = size.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is inside the mapping, and the advice changes no contents. A refusal only costs speed.
        unsafe {
            _ = madvise(start.wrapping_byte_add(skipped), whole_pages, Advice::LinuxHugepage);
            cl!(clEnqueueUnmapMemObject(self.0.raw(), buffer.raw(), start, 0, null(), null_mut()))?;
        }
        self.0.queue().finish()
    }
}

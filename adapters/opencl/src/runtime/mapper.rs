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

    /// The whole of a buffer that nothing uses yet.
    pub fn map(&self, buffer: &Buffer) -> Result<Native> {
        let (queue, flags, size) = (self.0.raw(), CL_MAP_READ | CL_MAP_WRITE, buffer.bytes()? as usize);
        // SAFETY: the range is the whole of a live buffer.
        unsafe {
            cl_create!(clEnqueueMapBuffer(queue, buffer.raw(), CL_BLOCKING, flags, 0, size, 0, null(), null_mut()))
        }
    }

    /// A GPU's driver puts off an allocation until the buffer is used. Its failure would then be that of a kernel.
    pub fn put_on_device(&self, buffer: &Buffer) -> Result {
        let (flags, mut raw) = (CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, null_mut());
        // SAFETY: the list has one live buffer, and success gives one reference to the event.
        let migration = unsafe {
            cl!(clEnqueueMigrateMemObjects(self.0.raw(), 1, &buffer.raw(), flags, 0, null(), &mut raw))?;
            Event::from_raw(raw)
        };
        migration.wait()
    }

    /// For a CPU's new buffer. With small pages, the first write to it and every strided walk take much longer.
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

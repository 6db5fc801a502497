//! Pinned memory: a buffer that the driver allocates on the host, and that stays mapped until it is freed.

use super::mapper::Mapper;
use crate::driver::{Buffer, Context, Handle, Queue, cl};
use crate::sync::lock;
use opdock_sdk::{Error, Native, Result};
use opencl_sys::*;
use std::collections::HashMap;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

pub struct Pinned {
    context: &'static Context,
    mapper: &'static Mapper,
    /// Each buffer and where it is mapped, by the aligned address that the caller has.
    mapped: Mutex<HashMap<Handle, (Buffer, Handle)>>,
}

impl Pinned {
    pub fn new(context: &'static Context, mapper: &'static Mapper) -> Self {
        Self { context, mapper, mapped: Mutex::default() }
    }

    pub fn allocate(&self, bytes: u64, alignment: u64) -> Result<Native> {
        let buffer = Buffer::new(self.context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, bytes + alignment)?;
        let start = self.mapper.map(&buffer)?;
        let aligned = start.map_addr(|address| address.next_multiple_of(alignment as usize));
        lock(&self.mapped).insert(Handle(aligned), (buffer, Handle(start)));
        Ok(aligned)
    }

    /// # Safety
    /// Only work that is already on `queue` uses the memory again.
    pub unsafe fn free(&self, base: Native, queue: Queue) -> Result {
        let removed = lock(&self.mapped).remove(&Handle(base));
        let (buffer, start) = removed.ok_or_else(|| Error::invalid("it is not pinned memory of this device"))?;
        // SAFETY: the buffer is mapped there, and the driver keeps it until this command has run.
        unsafe { cl!(clEnqueueUnmapMemObject(queue.raw(), buffer.raw(), start.0, 0, null(), null_mut())) }?;
        queue.flush()
    }
}

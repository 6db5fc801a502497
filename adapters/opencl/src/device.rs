//! A chip as the library's device. Memory is a `cl_mem`, and a stream a `cl_command_queue`.

use crate::driver::{self, Buffer, Event, QueueObject, cl};
use crate::runtime::LazyChip;
use crate::sync::lock;
use opdock_sdk::{
    AsyncDevice, Device, Direction, Error, EventHandle, MemoryKind, Native, Result, StreamHandle, Transfer,
};
use opencl_sys::CL_NON_BLOCKING;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

/// The library's event, which can be recorded again. OpenCL's stands for one moment, so this holds the latest.
type Recording = Mutex<Option<Arc<Event>>>;

fn recording(event: EventHandle<'_>) -> Result<&Recording> {
    driver::check_process()?;
    // SAFETY: the handle is live, and `event_create` made it.
    Ok(unsafe { &*event.raw().cast() })
}

fn latest(event: EventHandle) -> Result<Option<Arc<Event>>> {
    Ok(lock(recording(event)?).clone())
}

// SAFETY: each allocation is a buffer of its own, which the pool gives out again only in stream order.
unsafe impl Device for LazyChip {
    fn allocate(&self, bytes: u64, alignment: u64, memory: MemoryKind, stream: StreamHandle) -> Result<Native> {
        let chip = self.open()?;
        let queue = chip.queue(stream);
        match memory {
            MemoryKind::Device => chip.pool.allocate(bytes, queue).map(Buffer::into_raw),
            MemoryKind::Pinned => chip.pool.with_room(bytes, queue, || chip.pinned.allocate(bytes, alignment)),
        }
    }

    unsafe fn free(&self, base: Native, memory: MemoryKind, stream: StreamHandle) -> Result {
        // What a forked child drops is its parent's to free.
        let Ok(chip) = self.open() else { return Ok(()) };
        // SAFETY: `allocate` gave this memory, and this is its last use.
        unsafe {
            match memory {
                MemoryKind::Device => chip.pool.free(Buffer::from_raw(base), chip.queue(stream)),
                MemoryKind::Pinned => chip.pinned.free(base, chip.queue(stream)),
            }
        }
    }

    unsafe fn copy(&self, transfer: Transfer, stream: StreamHandle) -> Result {
        let queue = self.open()?.queue(stream);
        let Transfer { to, from, bytes, direction } = transfer;
        let (to_at, from_at) = (to.offset as usize, from.offset as usize);
        let bytes = bytes as usize;
        let raw = queue.raw();
        // SAFETY: both ranges outlive the copy, and the queue is live.
        unsafe {
            match direction {
                Direction::ToDevice => {
                    let host = from.flat();
                    cl!(clEnqueueWriteBuffer(raw, to.base, CL_NON_BLOCKING, to_at, bytes, host, 0, null(), null_mut()))
                }
                Direction::ToHost => {
                    let (source, host) = (from.base, to.flat());
                    cl!(clEnqueueReadBuffer(raw, source, CL_NON_BLOCKING, from_at, bytes, host, 0, null(), null_mut()))
                }
                Direction::OnDevice => {
                    cl!(clEnqueueCopyBuffer(raw, from.base, to.base, from_at, to_at, bytes, 0, null(), null_mut()))
                }
            }
        }?;
        queue.flush()
    }

    /// OpenCL does not say what other processes use, so only this one's memory is taken from the total.
    fn memory_info(&self) -> Result<(u64, u64)> {
        let used = self.if_open()?.map_or(0, |chip| chip.pool.used_bytes());
        Ok((self.properties.memory_bytes - used, self.properties.memory_bytes))
    }
}

impl AsyncDevice for LazyChip {
    fn stream_create(&self) -> Result<Native> {
        QueueObject::new(self.open()?.context, self.properties.device).map(QueueObject::into_raw)
    }

    unsafe fn stream_destroy(&self, stream: Native) -> Result {
        let Ok(chip) = self.open() else { return Ok(()) };
        // SAFETY: `stream_create` made it, and this is its last use.
        let object = unsafe { QueueObject::from_raw(stream) };
        chip.pool.forget(object.queue());
        chip.faults.forget(object.queue());
        object.queue().flush()
    }

    fn stream_synchronize(&self, stream: StreamHandle) -> Result {
        self.if_open()?.map_or(Ok(()), |chip| chip.synchronize(chip.queue(stream)))
    }

    fn event_create(&self) -> Result<Native> {
        Ok(Box::into_raw(Box::<Recording>::default()).cast())
    }

    unsafe fn event_destroy(&self, event: Native) -> Result {
        if driver::check_process().is_ok() {
            // SAFETY: `event_create` made it, and this is its last use.
            drop(unsafe { Box::<Recording>::from_raw(event.cast()) });
        }
        Ok(())
    }

    fn event_record(&self, event: EventHandle, stream: StreamHandle) -> Result {
        let marker = self.open()?.queue(stream).mark()?;
        *lock(recording(event)?) = Some(Arc::new(marker));
        Ok(())
    }

    fn event_query(&self, event: EventHandle) -> Result<bool> {
        latest(event)?.map_or(Ok(true), |marker| marker.is_done())
    }

    fn event_synchronize(&self, event: EventHandle) -> Result {
        latest(event)?.map_or(Ok(()), |marker| marker.wait())
    }

    fn event_wait(&self, event: EventHandle, stream: StreamHandle) -> Result {
        latest(event)?.map_or(Ok(()), |marker| self.open()?.queue(stream).wait_for(&marker))
    }

    fn event_elapsed(&self, start: EventHandle, end: EventHandle) -> Result<f64> {
        let time = |event| latest(event)?.ok_or_else(|| Error::invalid("the event was never recorded"))?.end_time();
        Ok(time(end)?.wrapping_sub(time(start)?) as i64 as f64 / 1e9)
    }
}

//! Indices out of range, which a kernel finds after its call has returned. The next wait for its queue reports one.
//!
//! Each queue has a record of its own, since OpenCL leaves it undefined to read a buffer that another queue writes.

use crate::driver::{Buffer, Context, Handle, Queue, QueueObject, cl};
use crate::sync::lock;
use opdock_sdk::Result;
use opdock_sdk::index::OutOfRange;
use opencl_sys::{CL_BLOCKING, CL_NON_BLOCKING};
use std::collections::HashMap;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// `Fault` in kernels/faults.cl: whether it is claimed, which index tensor, the index, and the size that it exceeds.
type Words = [i64; 4];
static NO_FAULT: Words = [0; 4];

pub struct Faults {
    context: &'static Context,
    records: Mutex<HashMap<Handle, Arc<Record>>>,
}

struct Record {
    buffer: Buffer,
    /// A kernel that could write it has been queued since it was last read.
    may_be_written: AtomicBool,
    reading: Mutex<()>,
    _queue: QueueObject,
}

impl Faults {
    pub fn new(context: &'static Context) -> Self {
        Self { context, records: Mutex::default() }
    }

    /// Gives `launch` the buffer for its kernel's `__global Fault *` argument.
    pub fn watch(&self, queue: Queue, launch: impl FnOnce(&Buffer) -> Result) -> Result {
        let record = self.record(queue)?;
        let outcome = launch(&record.buffer);
        record.may_be_written.store(true, Ordering::SeqCst);
        outcome
    }

    fn record(&self, queue: Queue) -> Result<Arc<Record>> {
        let mut records = lock(&self.records);
        if let Some(record) = records.get(&queue.id()) {
            return Ok(record.clone());
        }
        let record = Arc::new(Record {
            buffer: Buffer::holding(self.context, &NO_FAULT)?,
            may_be_written: AtomicBool::new(false),
            reading: Mutex::new(()),
            _queue: queue.retain()?,
        });
        records.insert(queue.id(), record.clone());
        Ok(record)
    }

    /// The first fault in the work queued so far. It waits for that work if there may be one.
    pub fn take(&self, queue: Queue) -> Result {
        let Some(record) = lock(&self.records).get(&queue.id()).cloned() else { return Ok(()) };
        let _alone = lock(&record.reading);
        if !record.may_be_written.swap(false, Ordering::SeqCst) {
            return Ok(());
        }
        let mut words = NO_FAULT;
        let (queue, buffer) = (queue.raw(), record.buffer.raw());
        let size = size_of::<Words>();
        let target = words.as_mut_ptr().cast();
        // SAFETY: the buffer and `words` have that size, and the call returns when the copy is done.
        unsafe { cl!(clEnqueueReadBuffer(queue, buffer, CL_BLOCKING, 0, size, target, 0, null(), null_mut())) }?;
        let [claimed, item, value, limit] = words;
        if claimed == 0 {
            return Ok(());
        }
        let zeros = NO_FAULT.as_ptr().cast();
        // SAFETY: the zeros have that size, and are permanent.
        unsafe { cl!(clEnqueueWriteBuffer(queue, buffer, CL_NON_BLOCKING, 0, size, zeros, 0, null(), null_mut())) }?;
        Err(OutOfRange { item: item as usize, value, size: limit }.into())
    }

    pub fn forget(&self, queue: Queue) {
        lock(&self.records).remove(&queue.id());
    }
}

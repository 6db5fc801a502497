//! The driver's objects, each released when its owner is dropped. The driver keeps one alive while queued work uses it.

use super::api::{api, cl, cl_create, cl_info};
use opdock_sdk::abi::OPDOCK_DEVICE_ERROR;
use opdock_sdk::{Error, Result};
use opencl_sys::*;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};

/// A handle that any thread may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub *mut c_void);

// SAFETY: OpenCL is thread-safe, except for a kernel's arguments, which `Kernel` locks.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

macro_rules! owners {
    ($($name:ident: $release:ident,)*) => {$(
        pub struct $name(Handle);

        impl $name {
            /// # Safety
            /// `raw` is such an object, and the caller gives up one reference to it.
            pub unsafe fn from_raw(raw: *mut c_void) -> Self {
                Self(Handle(raw))
            }

            #[inline]
            pub fn raw(&self) -> *mut c_void {
                self.0.0
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: this gives back our own reference.
                unsafe { (api().$release)(self.raw()) };
            }
        }
    )*};
}

owners! {
    Context: clReleaseContext,
    QueueObject: clReleaseCommandQueue,
    Buffer: clReleaseMemObject,
    Event: clReleaseEvent,
    ProgramObject: clReleaseProgram,
    KernelObject: clReleaseKernel,
}

impl Buffer {
    pub fn new(context: &Context, flags: cl_mem_flags, bytes: u64) -> Result<Self> {
        // SAFETY: no host memory is given, and success gives one reference.
        unsafe {
            cl_create!(clCreateBuffer(context.raw(), flags, bytes as usize, null_mut())).map(|it| Self::from_raw(it))
        }
    }

    /// A buffer that starts as a copy of `words`.
    pub fn holding(context: &Context, words: &[i64]) -> Result<Self> {
        let flags = CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR;
        let source = words.as_ptr().cast_mut().cast();
        // SAFETY: the driver only reads the words, before it returns, and success gives one reference.
        unsafe {
            cl_create!(clCreateBuffer(context.raw(), flags, size_of_val(words), source)).map(|it| Self::from_raw(it))
        }
    }

    pub fn bytes(&self) -> Result<u64> {
        // SAFETY: the answer is a size.
        unsafe { cl_info!(usize, clGetMemObjectInfo(self.raw(), CL_MEM_SIZE)) }.map(|bytes| bytes as u64)
    }

    pub fn into_raw(self) -> cl_mem {
        ManuallyDrop::new(self).raw()
    }
}

impl QueueObject {
    /// In order, and with the timestamps that events need.
    pub fn new(context: &Context, device: Handle) -> Result<Self> {
        // SAFETY: the driver checks that the device is the context's, and success gives one reference.
        unsafe {
            cl_create!(clCreateCommandQueue(context.raw(), device.0, CL_QUEUE_PROFILING_ENABLE))
                .map(|it| Self::from_raw(it))
        }
    }

    pub fn queue(&self) -> Queue<'_> {
        Queue(self.0, PhantomData)
    }

    pub fn into_raw(self) -> cl_command_queue {
        ManuallyDrop::new(self).raw()
    }
}

/// A live command queue, which someone else owns.
#[derive(Clone, Copy)]
pub struct Queue<'a>(Handle, PhantomData<&'a ()>);

impl Queue<'_> {
    /// # Safety
    /// `raw` is an in-order queue that outlives the result.
    #[inline]
    pub unsafe fn from_raw(raw: cl_command_queue) -> Self {
        Self(Handle(raw), PhantomData)
    }

    #[inline]
    pub fn raw(self) -> cl_command_queue {
        self.0.0
    }

    #[inline]
    pub fn id(self) -> Handle {
        self.0
    }

    /// While the result lives, no other queue can get this one's handle.
    pub fn retain(self) -> Result<QueueObject> {
        // SAFETY: the queue is live, and success gives one more reference.
        unsafe { cl!(clRetainCommandQueue(self.raw())).map(|()| QueueObject::from_raw(self.raw())) }
    }

    /// Starts what is queued. A driver may otherwise hold it back until the next wait.
    #[inline]
    pub fn flush(self) -> Result {
        // SAFETY: the queue is live.
        unsafe { cl!(clFlush(self.raw())) }
    }

    pub fn finish(self) -> Result {
        // SAFETY: the queue is live.
        unsafe { cl!(clFinish(self.raw())) }
    }

    /// As `finish`, but it also learns of work that a GPU gave up, which a driver need show only in events.
    pub fn finish_and_check(self) -> Result {
        let outcome = self.mark().and_then(|marker| self.finish().and_then(|()| marker.is_done()));
        let hint = "The device may have been reset, as it is after a kernel that runs too long";
        outcome.map(drop).map_err(|cause| Error::new(OPDOCK_DEVICE_ERROR, format!("{cause}. {hint}")))
    }

    /// An event that completes after the work queued so far.
    pub fn mark(self) -> Result<Event> {
        let mut raw = null_mut();
        // SAFETY: the queue is live, and success gives one reference.
        let event = unsafe {
            cl!(clEnqueueMarkerWithWaitList(self.raw(), 0, null(), &mut raw))?;
            Event::from_raw(raw)
        };
        // Another queue may wait only for an event that has been flushed.
        self.flush().map(|()| event)
    }

    /// Makes later work wait for `event`.
    pub fn wait_for(self, event: &Event) -> Result {
        // SAFETY: the list has one live event.
        unsafe { cl!(clEnqueueBarrierWithWaitList(self.raw(), 1, &event.raw(), null_mut())) }
    }
}

impl Event {
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the answer is an integer.
        let status = unsafe { cl_info!(cl_int, clGetEventInfo(self.raw(), CL_EVENT_COMMAND_EXECUTION_STATUS)) }?;
        super::api::check("queued work", status.min(CL_SUCCESS)).map(|()| status == CL_COMPLETE)
    }

    pub fn wait(&self) -> Result {
        // SAFETY: the list has one live event.
        unsafe { cl!(clWaitForEvents(1, &self.raw())) }
    }

    /// When it completed, in the device's nanoseconds.
    pub fn end_time(&self) -> Result<u64> {
        // SAFETY: the answer has 64 bits.
        unsafe { cl_info!(u64, clGetEventProfilingInfo(self.raw(), CL_PROFILING_COMMAND_END)) }
    }
}

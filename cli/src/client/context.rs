//! Streams and events.

use super::{Device, Result, check, output};
use opdock::capi::*;
use opdock_sdk::abi::*;
use std::ptr::{null, null_mut};
use std::rc::Rc;

/// A device and one of its streams.
#[derive(Clone)]
pub struct Context {
    device: Rc<Device>,
    stream: Option<Rc<Stream>>,
}

struct Stream(*mut opdock_stream);

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the last user of the stream is gone.
        unsafe { opdock_stream_destroy(self.0) };
    }
}

impl Context {
    /// On the device's default stream.
    pub fn new(device: &Device) -> Self {
        Self { device: Rc::new(device.clone()), stream: None }
    }

    /// On `cpu`.
    pub fn host() -> Result<Self> {
        Device::find("cpu").map(|device| Self::new(&device))
    }

    /// On a new stream of the same device, which is destroyed with its last context or buffer.
    pub fn with_new_stream(&self) -> Result<Self> {
        // SAFETY: the call writes the handle.
        let stream = unsafe { output(|out| opdock_stream_create(self.device.handle, out)) }?;
        Ok(Self { device: self.device.clone(), stream: Some(Rc::new(Stream(stream))) })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn synchronize(&self) -> Result {
        // SAFETY: the context is whole.
        check(unsafe { opdock_context_synchronize(&self.raw()) })
    }

    pub(super) fn raw(&self) -> opdock_context {
        opdock_context {
            struct_size: size_of::<opdock_context>() as u64,
            device: self.device.handle,
            stream: self.stream.as_ref().map_or(null(), |stream| stream.0),
            user: null_mut(),
            scratch_allocate: None,
            scratch_free: None,
            output_allocate: None,
            parallel_for: None,
            threads: 0,
        }
    }
}

pub struct Event(*mut opdock_event);

impl Event {
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the call writes the handle.
        unsafe { output(|out| opdock_event_create(device.handle, out)) }.map(Self)
    }

    pub fn record(&self, context: &Context) -> Result {
        // SAFETY: both handles are live.
        check(unsafe { opdock_event_record(&context.raw(), self.0) })
    }

    /// Makes later work on the context's stream wait for this event.
    pub fn hold_back(&self, context: &Context) -> Result {
        // SAFETY: both handles are live.
        check(unsafe { opdock_event_wait(&context.raw(), self.0) })
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the handle is live, and the call writes the answer.
        unsafe { output(|out| opdock_event_query(self.0, out)) }.map(|done| done != 0)
    }

    pub fn synchronize(&self) -> Result {
        // SAFETY: the handle is live.
        check(unsafe { opdock_event_synchronize(self.0) })
    }

    pub fn seconds_until(&self, end: &Self) -> Result<f64> {
        // SAFETY: both handles are live, and the call writes the time.
        unsafe { output(|out| opdock_event_elapsed(self.0, end.0, out)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { opdock_event_destroy(self.0) };
    }
}

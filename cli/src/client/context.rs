//! Streams and events.

use super::device::Device;
use super::ffi::{Result, output, to_result};
use opdock::capi::*;
use opdock_sdk::Error;
use opdock_sdk::abi::*;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::Arc;

/// A device and one of its streams.
#[derive(Clone)]
pub struct Context {
    device: Arc<Device>,
    stream: Option<Arc<Stream>>,
}

struct Stream(*mut opdock_stream);

// SAFETY: any thread may use a stream at any time.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the last user of the stream is gone.
        unsafe { opdock_stream_destroy(self.0) };
    }
}

impl Context {
    /// On the device's default stream.
    pub fn new(device: &Device) -> Self {
        Self { device: Arc::new(device.clone()), stream: None }
    }

    /// On `cpu`.
    pub fn host() -> Result<Self> {
        Ok(Self::new(&Device::find("cpu")?))
    }

    /// On a new stream of the same device, which is destroyed with its last context or buffer.
    pub fn with_new_stream(&self) -> Result<Self> {
        // SAFETY: the call writes the handle.
        let stream = unsafe { output(|out| opdock_stream_create(self.device.handle, out)) }?;
        Ok(Self { device: self.device.clone(), stream: Some(Arc::new(Stream(stream))) })
    }

    /// As dropping the last user of a stream, but a failure is returned.
    pub fn destroy_stream(self) -> Result {
        let Some(stream) = self.stream.and_then(Arc::into_inner) else {
            return Err(Error::invalid("the stream is the default one, or is still in use"));
        };
        // SAFETY: this was its last user, and it is not dropped.
        to_result(unsafe { opdock_stream_destroy(ManuallyDrop::new(stream).0) })
    }

    /// Whether the adapter's own handle for the stream is NULL, as that of the default stream is.
    pub fn has_null_handle(&self) -> Result<bool> {
        let Some(stream) = &self.stream else { return Ok(true) };
        // SAFETY: the stream is live, and the call writes the handle.
        Ok(unsafe { output(|out| opdock_stream_native(stream.0, out)) }?.is_null())
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn synchronize(&self) -> Result {
        // SAFETY: the context is whole.
        to_result(unsafe { opdock_context_synchronize(&self.raw()) })
    }

    /// Makes later work on the stream wait for the event.
    pub fn wait_for(&self, event: &Event) -> Result {
        // SAFETY: both handles are live.
        to_result(unsafe { opdock_event_wait(&self.raw(), event.0) })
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

// SAFETY: any thread may use an event at any time.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the call writes the handle.
        unsafe { output(|out| opdock_event_create(device.handle, out)) }.map(Self)
    }

    /// A new event for the work queued on the stream so far.
    pub fn recorded_on(stream: &Context) -> Result<Self> {
        let event = Self::new(stream.device())?;
        event.record(stream)?;
        Ok(event)
    }

    pub fn record(&self, stream: &Context) -> Result {
        // SAFETY: both handles are live.
        to_result(unsafe { opdock_event_record(&stream.raw(), self.0) })
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the handle is live, and the call writes the answer.
        let done = unsafe { output(|out| opdock_event_query(self.0, out)) }?;
        Ok(done != 0)
    }

    pub fn synchronize(&self) -> Result {
        // SAFETY: the handle is live.
        to_result(unsafe { opdock_event_synchronize(self.0) })
    }

    pub fn seconds_until(&self, end: &Self) -> Result<f64> {
        // SAFETY: both handles are live, and the call writes the time.
        unsafe { output(|out| opdock_event_elapsed(self.0, end.0, out)) }
    }

    /// As dropping it, but a failure is returned.
    pub fn destroy(self) -> Result {
        // SAFETY: the handle is live, and is not dropped.
        to_result(unsafe { opdock_event_destroy(ManuallyDrop::new(self).0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { opdock_event_destroy(self.0) };
    }
}

//! Streams and events. Their handles are the driver's own, so a framework's `cudaStream_t` works as it is.

use crate::driver::*;
use crate::gpu::LazyGpu;
use opdock_sdk::{AsyncDevice, Native, Result};
use std::ptr::null_mut;

impl AsyncDevice for LazyGpu {
    fn stream_create(&self) -> Result<Native> {
        let (_entered, mut stream) = (self.enter()?, null_mut());
        // SAFETY: the output is writable.
        unsafe { cu!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(stream.cast())
    }

    fn stream_destroy(&self, stream: Native) -> Result {
        let _entered = self.enter()?;
        // SAFETY: the host passes only this device's handles.
        unsafe { cu!(cuStreamDestroy_v2(stream.cast())) }
    }

    fn stream_synchronize(&self, stream: Native) -> Result {
        let (gpu, _current) = self.enter()?;
        // SAFETY: the host passes only this device's handles.
        unsafe { cu!(cuStreamSynchronize(stream.cast())) }?;
        gpu.faults.take()
    }

    fn event_wait(&self, event: Native, stream: Native) -> Result {
        let _entered = self.enter()?;
        // SAFETY: the host passes only this device's handles.
        unsafe { cu!(cuStreamWaitEvent(stream.cast(), event.cast(), 0)) }
    }

    fn event_create(&self) -> Result<Native> {
        let (_entered, mut event) = (self.enter()?, null_mut());
        // SAFETY: the output is writable.
        unsafe { cu!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DEFAULT as u32)) }?;
        Ok(event.cast())
    }

    fn event_destroy(&self, event: Native) -> Result {
        let _entered = self.enter()?;
        // SAFETY: the host passes only this device's handles.
        unsafe { cu!(cuEventDestroy_v2(event.cast())) }
    }

    fn event_record(&self, event: Native, stream: Native) -> Result {
        let _entered = self.enter()?;
        // SAFETY: the host passes only this device's handles.
        unsafe { cu!(cuEventRecord(event.cast(), stream.cast())) }
    }

    fn event_query(&self, event: Native) -> Result<bool> {
        let _entered = self.enter()?;
        // Frameworks poll from other threads, which must not break a capture.
        let _relaxed = RelaxedCapture::enter()?;
        // SAFETY: the host passes only this device's handles.
        match unsafe { cuEventQuery(event.cast()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    fn event_synchronize(&self, event: Native) -> Result {
        let (gpu, _current) = self.enter()?;
        // SAFETY: the host passes only this device's handles.
        unsafe { cu!(cuEventSynchronize(event.cast())) }?;
        gpu.faults.take()
    }

    fn event_elapsed(&self, start: Native, end: Native) -> Result<f64> {
        let (_entered, mut milliseconds) = (self.enter()?, 0.0);
        // SAFETY: the output is writable, and the host passes only this device's handles.
        unsafe { cu!(cuEventElapsedTime(&mut milliseconds, start.cast(), end.cast())) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

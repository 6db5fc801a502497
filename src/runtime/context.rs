//! A caller's `opdock_context`, checked.

use super::descriptor::{Descriptor, Space};
use super::device::{DEFAULT_ALIGNMENT, Device};
use super::stream::Stream;
use crate::ffi::{Handle, callback_result, read_struct};
use opdock_sdk::abi::*;
use opdock_sdk::{Call, DType, Error, MemoryKind, Native, Result, StreamHandle, Transfer, View, ensure};
use std::ptr::{null, null_mut};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// Always of this version's size.
    pub raw: &'a opdock_context,
    pub device: &'static Device,
    /// The adapter's own handle.
    pub stream: Native,
}

impl<'a> Context<'a> {
    /// Accepts a valid context of this version's size. `with` takes any other, or says what is wrong with it.
    ///
    /// # Safety
    /// `raw` is NULL or a context that outlives `'a`.
    #[inline(always)]
    pub unsafe fn accept_quickly(raw: *const opdock_context) -> Option<Self> {
        // SAFETY: a context starts with its size, and its handles are NULL or ours.
        unsafe {
            if *raw.cast::<u64>().as_ref()? != size_of::<opdock_context>() as u64 {
                return None;
            }
            let raw = &*raw;
            let device = Device::try_handle(raw.device)?;
            if raw.stream.is_null() {
                return Some(Self { raw, device, stream: null_mut() });
            }
            let stream = Stream::try_handle(raw.stream)?;
            std::ptr::eq(stream.device, device).then_some(Self { raw, device, stream: stream.native })
        }
    }

    /// Checks a context of any version's size, and runs `body` with it.
    ///
    /// # Safety
    /// `raw` is NULL or a context.
    pub unsafe fn with<T>(raw: *const opdock_context, body: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        let resized;
        // SAFETY: a context starts with its size, and its handles are NULL or ours.
        let context = unsafe {
            match Context::accept_quickly(raw) {
                Some(context) => context,
                None => {
                    resized = read_struct(raw, "context")?;
                    Context::check_handles(&resized)?
                }
            }
        };
        body(&context)
    }

    /// # Safety
    /// The device and the stream of `raw` are NULL or handles.
    unsafe fn check_handles(raw: &'a opdock_context) -> Result<Self> {
        // SAFETY: this is NULL or a handle.
        let device = unsafe { Device::from_handle(raw.device, "context.device") }?;
        if raw.stream.is_null() {
            return Ok(Self { raw, device, stream: null_mut() });
        }
        // SAFETY: this is a handle.
        let stream = unsafe { Stream::from_handle(raw.stream, "context.stream") }?;
        ensure!(
            std::ptr::eq(stream.device, device),
            "context.stream belongs to {}, but context.device is {}",
            stream.device.name,
            device.name
        );
        Ok(Self { raw, device, stream: stream.native })
    }

    /// The context of a call to one of the library's own composites.
    #[inline]
    pub fn of(call: &'a Call) -> Self {
        // SAFETY: a kernel is given only a checked context.
        unsafe { Self::from_checked(call.context(), call.stream()) }
    }

    /// # Safety
    /// These are the `raw` and the `stream` of a `Context`.
    #[inline]
    pub unsafe fn from_checked(raw: &'a opdock_context, stream: Native) -> Self {
        // SAFETY: the handle was checked, and devices are permanent.
        Self { raw, device: unsafe { &*raw.device.cast() }, stream }
    }

    /// The default stream of `device`, with no callbacks.
    pub fn plain(device: &'static Device) -> Self {
        Self { raw: &device.plain_context, device, stream: null_mut() }
    }

    /// # Safety
    /// Both ranges are valid until the copy completes.
    pub unsafe fn copy(&self, transfer: Transfer) -> Result {
        // SAFETY: the ranges outlive the copy, and the stream is the device's.
        unsafe { self.device.copy(transfer, self.stream) }
    }

    /// Makes copies, and waits for the stream. It waits after a failure too, for the copies already queued.
    ///
    /// # Safety
    /// Every range is valid until this returns.
    pub unsafe fn copy_and_wait(&self, transfers: impl IntoIterator<Item = Transfer>) -> Result {
        // SAFETY: the wait comes before the ranges can end.
        let queued = transfers.into_iter().try_for_each(|transfer| unsafe { self.copy(transfer) });
        // A failure of earlier work is reported only once, so it goes before that of a copy.
        self.synchronize().and(queued)
    }

    #[inline]
    pub fn stream_handle(&self) -> StreamHandle<'a> {
        // SAFETY: the stream was checked to be the device's, and a caller keeps it for as long as the context.
        unsafe { StreamHandle::new(self.stream) }
    }

    pub fn synchronize(&self) -> Result {
        self.device.synchronize(self.stream)
    }

    pub fn scratch_allocate(&self, bytes: u64) -> Result<Native> {
        ensure!(
            self.raw.scratch_allocate.is_some() == self.raw.scratch_free.is_some(),
            "a context has both scratch_allocate and scratch_free, or neither"
        );
        let (Some(allocate), 1..) = (self.raw.scratch_allocate, bytes) else {
            return self.device.allocate(bytes, DEFAULT_ALIGNMENT, MemoryKind::Device, self.stream);
        };
        let mut base = null_mut();
        // SAFETY: the output is writable.
        callback_result(unsafe { allocate(self.raw.user, bytes, DEFAULT_ALIGNMENT, &mut base) })
            .map_err(|error| error.context("context.scratch_allocate"))?;
        ensure!(!base.is_null(), "context.scratch_allocate succeeded but gave NULL");
        Ok(base)
    }

    /// # Safety
    /// `base` came from `scratch_allocate` on this context, and is not used again.
    pub unsafe fn scratch_free(&self, base: Native) -> Result {
        // SAFETY: `base` goes back to the allocator that `scratch_allocate` chose.
        unsafe {
            match self.raw.scratch_free {
                Some(free) if !base.is_null() => callback_result(free(self.raw.user, base)),
                _ => self.device.free(base, MemoryKind::Device, self.stream),
            }
        }
    }

    /// Asks the caller for the `new tensor` argument at index `argument`.
    pub fn output_allocate(&self, argument: i64, dtype: DType, shape: &[i64]) -> Result<View> {
        let missing = || Error::invalid("the operator makes a new tensor, so it needs context.output_allocate");
        let allocate = self.raw.output_allocate.ok_or_else(missing)?;
        let mut made = null();
        // SAFETY: the shape has `ndim` sizes, and the callback gives NULL or a tensor that lives for the call.
        let view = unsafe {
            let status = allocate(self.raw.user, argument, dtype.raw(), shape.len() as i32, shape.as_ptr(), &mut made);
            callback_result(status).and_then(|()| self.check_new_tensor(made))
        };
        let view = view.map_err(|error| error.context("context.output_allocate"))?;
        ensure!(
            view.dtype() == dtype && view.shape() == shape && view.is_contiguous(),
            "context.output_allocate: expected a row-major {dtype}{shape:?}, got {} with strides {:?}",
            *view,
            view.strides()
        );
        Ok(view)
    }

    /// # Safety
    /// `tensor` is NULL or a tensor whose memory outlives the view.
    unsafe fn check_new_tensor(&self, tensor: *const opdock_tensor) -> Result<View> {
        // SAFETY: the pointers are NULL or valid, and the view is made after the check.
        unsafe {
            let tensor = tensor.as_ref().ok_or_else(|| Error::invalid("the tensor is NULL"))?;
            let descriptor = Descriptor::read(tensor)?;
            descriptor.check(Space::of(self.device, tensor.device.device_type == OPDOCK_LOCATION_HOST), true)?;
            Ok(descriptor.to_view())
        }
    }
}

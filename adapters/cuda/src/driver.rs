//! The driver's results as errors, and guards for the state that it keeps for each thread.

pub use cudarc::driver::sys::*;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::{null, null_mut};

/// Calls a driver function, inside `unsafe`, and names it in the error.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), $crate::driver::$function($($argument),*))
    };
}
pub(crate) use cu;

#[inline]
pub fn check(function: &str, result: CUresult) -> Result {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(function, result)) }
}

#[cold]
fn failure(function: &str, result: CUresult) -> Error {
    let mut text = null();
    // SAFETY: the driver gives permanent C text, or NULL for a code that it does not know.
    let text = unsafe {
        cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }.to_string_lossy()
    };
    let (status, hint) = match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => (OPDOCK_OUT_OF_MEMORY, ""),
        CUresult::CUDA_ERROR_NOT_INITIALIZED => {
            (OPDOCK_DEVICE_ERROR, "; CUDA does not work in a process forked from one that had used it")
        }
        _ => (OPDOCK_DEVICE_ERROR, ""),
    };
    Error::new(status, format!("{function}: {text} (CUDA error {}){hint}", result as u32))
}

/// A driver object, which any thread may use.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub T);

// SAFETY: the driver's API is thread-safe, and its handles belong to no thread.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// Makes a context current on this thread, and puts the caller's back when dropped.
pub struct CurrentContext {
    pushed: bool,
    _on_this_thread: PhantomData<*const ()>,
}

impl CurrentContext {
    /// # Safety
    /// `context` is retained.
    pub unsafe fn enter(context: CUcontext) -> Result<Self> {
        let mut current = null_mut();
        // SAFETY: the output is writable, and the caller vouches for the context.
        unsafe {
            cu!(cuCtxGetCurrent(&mut current))?;
            if current != context {
                cu!(cuCtxPushCurrent_v2(context))?;
            }
        }
        Ok(Self { pushed: current != context, _on_this_thread: PhantomData })
    }
}

impl Drop for CurrentContext {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this pops what `enter` pushed on this thread.
            unsafe { cuCtxPopCurrent_v2(&mut null_mut()) };
        }
    }
}

/// Lets this thread make calls, such as allocating, that would otherwise break any thread's graph capture.
/// They are safe for work that no graph needs to repeat.
pub struct RelaxedCapture(CUstreamCaptureMode, PhantomData<*const ()>);

impl RelaxedCapture {
    pub fn enter() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the mode is writable.
        unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self(mode, PhantomData))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the mode is writable.
        unsafe { cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

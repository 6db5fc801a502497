//! The table of functions, and their results as errors.

use libloading::Library;
use opdock_sdk::abi::*;
use opdock_sdk::fork::Generation;
use opdock_sdk::{Error, Result};
use opencl_sys::cl_function_types::*;
use opencl_sys::*;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::OnceLock;

/// The loader that every vendor's driver registers with.
const LOADER: &str = "libOpenCL.so.1";

/// Takes the function pointer out of one of `opencl_sys`'s `Option`s.
pub trait Optional {
    type Function;
}

impl<F> Optional for Option<F> {
    type Function = F;
}

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: <$type as Optional>::Function,)*
            loaded_in: Generation,
        }

        /// # Safety
        /// `library` is an OpenCL loader, and is never unloaded.
        unsafe fn look_up(library: &Library) -> Result<Api> {
            let lacks = |name| Error::unsupported(format!("{LOADER} lacks {name}, and OpenCL 1.2 or later is needed"));
            Ok(Api {
                // SAFETY: the types are those of Khronos's header.
                $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| lacks(stringify!($name)))?,)*
                loaded_in: Generation::current(),
            })
        }
    };
}

functions! {
    clGetPlatformIDs: clGetPlatformIDs_t,
    clGetPlatformInfo: clGetPlatformInfo_t,
    clGetDeviceIDs: clGetDeviceIDs_t,
    clGetDeviceInfo: clGetDeviceInfo_t,
    clCreateContext: clCreateContext_t,
    clReleaseContext: clReleaseContext_t,
    clCreateCommandQueue: clCreateCommandQueue_t,
    clRetainCommandQueue: clRetainCommandQueue_t,
    clReleaseCommandQueue: clReleaseCommandQueue_t,
    clFlush: clFlush_t,
    clFinish: clFinish_t,
    clCreateBuffer: clCreateBuffer_t,
    clGetMemObjectInfo: clGetMemObjectInfo_t,
    clReleaseMemObject: clReleaseMemObject_t,
    clEnqueueReadBuffer: clEnqueueReadBuffer_t,
    clEnqueueWriteBuffer: clEnqueueWriteBuffer_t,
    clEnqueueCopyBuffer: clEnqueueCopyBuffer_t,
    clEnqueueMapBuffer: clEnqueueMapBuffer_t,
    clEnqueueUnmapMemObject: clEnqueueUnmapMemObject_t,
    clEnqueueMigrateMemObjects: clEnqueueMigrateMemObjects_t,
    clEnqueueMarkerWithWaitList: clEnqueueMarkerWithWaitList_t,
    clEnqueueBarrierWithWaitList: clEnqueueBarrierWithWaitList_t,
    clEnqueueNDRangeKernel: clEnqueueNDRangeKernel_t,
    clGetEventInfo: clGetEventInfo_t,
    clGetEventProfilingInfo: clGetEventProfilingInfo_t,
    clWaitForEvents: clWaitForEvents_t,
    clReleaseEvent: clReleaseEvent_t,
    clCreateProgramWithSource: clCreateProgramWithSource_t,
    clCreateProgramWithBinary: clCreateProgramWithBinary_t,
    clBuildProgram: clBuildProgram_t,
    clGetProgramInfo: clGetProgramInfo_t,
    clGetProgramBuildInfo: clGetProgramBuildInfo_t,
    clReleaseProgram: clReleaseProgram_t,
    clCreateKernel: clCreateKernel_t,
    clGetKernelWorkGroupInfo: clGetKernelWorkGroupInfo_t,
    clSetKernelArg: clSetKernelArg_t,
    clReleaseKernel: clReleaseKernel_t,
}

static API: OnceLock<Api> = OnceLock::new();

/// Opens OpenCL's loader, and looks up its functions. The error says why there is no OpenCL.
pub fn load() -> Result {
    // SAFETY: the file is the system's OpenCL loader, and stays loaded.
    let api = unsafe {
        let missing = |_| Error::unsupported(format!("OpenCL's loader ({LOADER}) is not installed"));
        look_up(&ManuallyDrop::new(Library::new(LOADER).map_err(missing)?))?
    };
    API.get_or_init(|| api);
    Ok(())
}

#[inline]
pub fn api() -> &'static Api {
    API.get().expect("no device is registered before the driver is loaded")
}

/// Refuses a forked child, in which the driver's threads are gone and any call might hang.
#[inline]
pub fn check_process() -> Result {
    if api().loaded_in.is_current() {
        return Ok(());
    }
    Err(Error::new(OPDOCK_DEVICE_ERROR, "OpenCL does not work in a process forked from one that had looked for it"))
}

/// Calls a function that returns a status, inside `unsafe`, and names it in the error.
macro_rules! cl {
    ($function:ident($($argument:expr),*)) => {{
        use $crate::driver::expansion::{api, check};
        check(stringify!($function), (api().$function)($($argument),*))
    }};
}
pub(crate) use cl;

/// As `cl!`, for a function that returns an object and has its status as a last argument.
macro_rules! cl_create {
    ($function:ident($($argument:expr),*)) => {{
        use $crate::driver::expansion::{api, check};
        let mut status = 0;
        let object = (api().$function)($($argument,)* &mut status);
        check(stringify!($function), status).map(|()| object)
    }};
}
pub(crate) use cl_create;

/// As `cl!`, for a `clGet...Info`: `cl_info!(u64, ...)` gives one number, and `text` or `bytes` any length.
macro_rules! cl_info {
    (bytes, $function:ident($($argument:expr),*)) => {
        $crate::driver::expansion::query(|size, value, needed| {
            $crate::driver::cl!($function($($argument,)* size, value, needed))
        })
    };
    (text, $function:ident($($argument:expr),*)) => {
        $crate::driver::cl_info!(bytes, $function($($argument),*))
            .map(|bytes| String::from_utf8_lossy(&bytes).trim_end_matches('\0').trim().to_owned())
    };
    ($type:ty, $function:ident($($argument:expr),*)) => {{
        let mut value = <$type>::default();
        let (size, place) = (size_of::<$type>(), (&raw mut value).cast());
        $crate::driver::cl!($function($($argument,)* size, place, std::ptr::null_mut())).map(|()| value)
    }};
}
pub(crate) use cl_info;

/// Asks for an answer's size, and then for the answer.
pub fn query(ask: impl Fn(usize, *mut c_void, *mut usize) -> Result) -> Result<Vec<u8>> {
    let mut size = 0;
    ask(0, null_mut(), &mut size)?;
    let mut bytes = vec![0; size];
    ask(size, bytes.as_mut_ptr().cast(), null_mut())?;
    Ok(bytes)
}

#[inline]
pub fn check(function: &str, status: cl_int) -> Result {
    if status == CL_SUCCESS { Ok(()) } else { Err(failure(function, status)) }
}

#[cold]
fn failure(function: &str, code: cl_int) -> Error {
    macro_rules! names {
        ($($name:ident)*) => { match code { $($name => stringify!($name),)* _ => "failed" } };
    }
    let name = names!(
        CL_DEVICE_NOT_FOUND CL_DEVICE_NOT_AVAILABLE CL_COMPILER_NOT_AVAILABLE CL_MEM_OBJECT_ALLOCATION_FAILURE
        CL_OUT_OF_RESOURCES CL_OUT_OF_HOST_MEMORY CL_PROFILING_INFO_NOT_AVAILABLE CL_BUILD_PROGRAM_FAILURE
        CL_MAP_FAILURE CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST CL_INVALID_VALUE CL_INVALID_CONTEXT
        CL_INVALID_COMMAND_QUEUE CL_INVALID_MEM_OBJECT CL_INVALID_BINARY CL_INVALID_BUILD_OPTIONS
        CL_INVALID_KERNEL_NAME CL_INVALID_ARG_SIZE CL_INVALID_KERNEL_ARGS CL_INVALID_WORK_GROUP_SIZE
        CL_INVALID_BUFFER_SIZE
    );
    let is_memory = matches!(code, CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY | CL_INVALID_BUFFER_SIZE);
    let status = if is_memory { OPDOCK_OUT_OF_MEMORY } else { OPDOCK_DEVICE_ERROR };
    Error::new(status, format!("{function}: {name} (OpenCL error {code})"))
}

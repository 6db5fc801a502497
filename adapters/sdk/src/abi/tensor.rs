use std::ffi::c_void;

/// The most dimensions a tensor may have.
pub const OPDOCK_MAX_DIMS: i32 = 16;

/// Type code: signed integer.
pub const OPDOCK_DTYPE_INT: u8 = 0;
/// Type code: unsigned integer.
pub const OPDOCK_DTYPE_UINT: u8 = 1;
/// Type code: IEEE floating point.
pub const OPDOCK_DTYPE_FLOAT: u8 = 2;
/// Type code: bfloat16.
pub const OPDOCK_DTYPE_BFLOAT: u8 = 4;
/// Type code: a pair of floats, with `bits` counting both.
pub const OPDOCK_DTYPE_COMPLEX: u8 = 5;
/// Type code: one byte that holds 0 or 1.
pub const OPDOCK_DTYPE_BOOL: u8 = 6;

/// Location type: host memory (`kDLCPU`).
pub const OPDOCK_LOCATION_HOST: i32 = 1;
/// Location type: CUDA device memory (`kDLCUDA`).
pub const OPDOCK_LOCATION_CUDA: i32 = 2;
/// Location type, since 1.1: an OpenCL buffer, whose `data` is a `cl_mem` (`kDLOpenCL`).
pub const OPDOCK_LOCATION_OPENCL: i32 = 4;
/// Location type: a device with no DLPack number of its own (`kDLExtDev`).
pub const OPDOCK_LOCATION_EXTENSION: i32 = 12;

/// An element type, laid out as DLPack's `DLDataType`. Frozen.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct opdock_dtype {
    /// An `OPDOCK_DTYPE_*` code, or any other of DLPack's.
    pub code: u8,
    /// 8, 16, 32, 64 or 128.
    pub bits: u8,
    /// Always 1.
    pub lanes: u16,
}

/// Where memory lives, laid out as DLPack's `DLDevice`. Frozen.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct opdock_location {
    /// An `OPDOCK_LOCATION_*` type, or any other of DLPack's.
    pub device_type: i32,
    /// The device's index among those of its kind; 0 for the host.
    pub device_id: i32,
}

/// A borrowed view of memory, laid out as DLPack's `DLTensor`. Frozen.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct opdock_tensor {
    /// An address, or the handle that the device's `allocate` gave. May be NULL when there are no elements.
    pub data: *mut c_void,
    pub device: opdock_location,
    pub ndim: i32,
    pub dtype: opdock_dtype,
    /// `ndim` sizes.
    pub shape: *const i64,
    /// `ndim` steps in elements, of any sign. NULL means row-major; a kernel never sees NULL unless `ndim` is 0.
    pub strides: *const i64,
    /// From `data` to the first element. Only the device's adapter adds the two.
    pub byte_offset: u64,
}

/// Scalar kind: `integer` holds the value.
pub const OPDOCK_SCALAR_INTEGER: i64 = 0;
/// Scalar kind: `real` holds the value.
pub const OPDOCK_SCALAR_REAL: i64 = 1;
/// Scalar kind: `integer` holds 0 or 1.
pub const OPDOCK_SCALAR_BOOL: i64 = 2;
/// Scalar kind: `real` and `imaginary` hold the value.
pub const OPDOCK_SCALAR_COMPLEX: i64 = 3;

/// A number whose type is known only at the call.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct opdock_scalar {
    pub struct_size: u64,
    /// An `OPDOCK_SCALAR_*` kind.
    pub kind: i64,
    pub integer: i64,
    pub real: f64,
    pub imaginary: f64,
}

/// A list argument, in host memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct opdock_list {
    pub struct_size: u64,
    pub count: i64,
    /// `count` items of the schema's type: `int64_t`, `double` or `const opdock_tensor *`.
    pub items: *const c_void,
}

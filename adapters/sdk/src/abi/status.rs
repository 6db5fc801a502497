/// Changes only when the ABI breaks. The library refuses an adapter of another major version.
pub const OPDOCK_ABI_MAJOR: u32 = 1;
/// Grows when functions, fields or operators are added.
pub const OPDOCK_ABI_MINOR: u32 = 1;

/// `OPDOCK_OK`, or a failure whose message `opdock_last_error` holds. Treat an unknown value as a failure.
pub type opdock_status = i32;

/// Success.
pub const OPDOCK_OK: i32 = 0;
/// The call was refused and has written nothing.
pub const OPDOCK_INVALID_ARGUMENT: i32 = 1;
/// A valid request that nothing implements. From a kernel: it declines this call and has written nothing.
pub const OPDOCK_UNSUPPORTED: i32 = 2;
/// No device, operator or file has that name.
pub const OPDOCK_NOT_FOUND: i32 = 3;
/// The name is taken by something different.
pub const OPDOCK_ALREADY_EXISTS: i32 = 4;
/// An allocation failed.
pub const OPDOCK_OUT_OF_MEMORY: i32 = 5;
/// The file is not a working adapter.
pub const OPDOCK_LOAD_FAILED: i32 = 6;
/// The adapter or file was made for another major version.
pub const OPDOCK_VERSION_MISMATCH: i32 = 7;
/// The device or its driver failed.
pub const OPDOCK_DEVICE_ERROR: i32 = 8;
/// Tensor data, such as an index, lies outside its range.
pub const OPDOCK_OUT_OF_RANGE: i32 = 9;
/// A rank did not arrive in time.
pub const OPDOCK_TIMEOUT: i32 = 10;
/// Another rank died, left or failed.
pub const OPDOCK_PEER_FAILED: i32 = 11;
/// Ranks made different calls, or a compared result differs from the host's.
pub const OPDOCK_MISMATCH: i32 = 12;
/// The group was aborted.
pub const OPDOCK_ABORTED: i32 = 13;
/// The operating system refused a request.
pub const OPDOCK_SYSTEM_ERROR: i32 = 14;
/// A bug in opdock or in an adapter.
pub const OPDOCK_INTERNAL: i32 = 15;
/// A kernel dispatched another operator, which was refused or is unsupported. Its outputs may be half-written.
pub const OPDOCK_STEP_REFUSED: i32 = 16;

/// Log level: a failure that no call can return.
pub const OPDOCK_LOG_ERROR: i32 = 1;
/// Log level: something works, but probably not as intended.
pub const OPDOCK_LOG_WARNING: i32 = 2;
/// Log level: what was loaded and chosen.
pub const OPDOCK_LOG_INFO: i32 = 3;
/// Log level: detail for adapter authors.
pub const OPDOCK_LOG_DEBUG: i32 = 4;

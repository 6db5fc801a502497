//! Everything that crosses the C boundary: statuses and messages, handles, versioned structs, and text.

use super::*;
use crate::device::Device;
use crate::group::Group;
use crate::metrics::Metrics;
use crate::op::Op;
use crate::registrar::Registrar;
use crate::stream::{Event, Stream};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, catch_panic, ensure};
use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Larger than any version of any struct, so a size past it was never set.
const MAX_STRUCT_SIZE: u64 = 4096;

#[derive(Default)]
struct LastError {
    message: CString,
    /// Set until the message is read, so that a callback which fails silently is not given an old one.
    unread: Option<opdock_status>,
}

thread_local!(static LAST_ERROR: RefCell<LastError> = RefCell::default());

/// The body of every exported function.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Result) -> opdock_status {
    match catch_panic(body) {
        Ok(()) => OPDOCK_OK,
        Err(error) => fail(error),
    }
}

#[cold]
pub fn fail(error: Error) -> opdock_status {
    let last = LastError { message: error.c_message(), unread: Some(error.status()) };
    // A thread that is exiting has nowhere to keep the message, and still gets the status.
    let _ = LAST_ERROR.try_with(|slot| slot.replace(last));
    error.status()
}

pub fn last_error() -> *const c_char {
    let read = |slot: &RefCell<LastError>| {
        let mut last = slot.borrow_mut();
        last.unread = None;
        last.message.as_ptr()
    };
    LAST_ERROR.try_with(read).unwrap_or(c"".as_ptr())
}

/// The status of a callback, with the message that it left.
#[inline(always)]
pub fn callback_result(status: opdock_status) -> Result {
    if status == OPDOCK_OK { Ok(()) } else { Err(callback_error(status)) }
}

#[cold]
fn callback_error(status: opdock_status) -> Error {
    let take = |slot: &RefCell<LastError>| {
        let mut last = slot.borrow_mut();
        (last.unread.take() == Some(status)).then(|| last.message.to_string_lossy().into_owned())
    };
    let message = LAST_ERROR.try_with(take).ok().flatten();
    Error::new(status, message.unwrap_or_else(|| format!("{}, with no message", status_name(status).to_string_lossy())))
}

/// The first field of whatever a handle points to, which catches a handle of the wrong type.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Tag {
    Device = 0x0bd0_c001,
    Op,
    Stream,
    Event,
    Group,
    Registrar,
    Metrics,
}

/// A `#[repr(C)]` type that starts with its `Tag`, and that C sees as the opaque type `Opaque`.
pub trait Handle: Sized {
    type Opaque;
    const TAG: Tag;
    const TYPE_NAME: &'static str;

    /// # Safety
    /// `handle` is NULL or a handle of any type that outlives `'a`.
    #[inline(always)]
    unsafe fn try_handle<'a>(handle: *const Self::Opaque) -> Option<&'a Self> {
        // SAFETY: the caller's promise; every handle starts with a tag, and the tag gives its type.
        unsafe { (*handle.cast::<u32>().as_ref()? == Self::TAG as u32).then(|| &*handle.cast()) }
    }

    /// # Safety
    /// As for `try_handle`.
    #[inline(always)]
    unsafe fn from_handle<'a>(handle: *const Self::Opaque, name: &str) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::try_handle(handle) }
            .ok_or_else(|| bad_handle(name, (!handle.is_null()).then_some(Self::TYPE_NAME)))
    }

    /// Only for a handle that `from_handle` has accepted, as it has those in validated arguments.
    #[inline]
    fn from_validated(handle: &Self::Opaque) -> &Self {
        // SAFETY: references to opaque types are made only from checked handles.
        unsafe { &*std::ptr::from_ref(handle).cast() }
    }

    #[inline]
    fn handle(&self) -> *const Self::Opaque {
        std::ptr::from_ref(self).cast()
    }

    /// Gives the value to the caller, to be taken back by `take_handle`.
    fn into_handle(self) -> *mut Self::Opaque {
        Box::into_raw(Box::new(self)).cast()
    }

    /// `None` for NULL.
    ///
    /// # Safety
    /// `handle` is NULL or came from `into_handle`, and is not used again.
    unsafe fn take_handle(handle: *mut Self::Opaque, name: &str) -> Result<Option<Self>> {
        if handle.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        unsafe { Self::from_handle(handle, name).map(|_| Some(*Box::from_raw(handle.cast()))) }
    }
}

#[cold]
fn bad_handle(name: &str, expected: Option<&str>) -> Error {
    Error::invalid(
        expected.map_or_else(|| format!("{name} is NULL"), |expected| format!("{name} is not an {expected}")),
    )
}

macro_rules! handles {
    ($($type:ident: $opaque:ident),* $(,)?) => {
        $(impl Handle for $type {
            type Opaque = $opaque;
            const TAG: Tag = Tag::$type;
            const TYPE_NAME: &'static str = stringify!($opaque);
        })*
    };
}

handles! {
    Device: opdock_device,
    Op: opdock_op,
    Stream: opdock_stream,
    Event: opdock_event,
    Group: opdock_group,
    Registrar: opdock_registrar,
    Metrics: opdock_metrics,
}

/// A struct that starts with `struct_size`, and is valid when all zeros.
pub trait Versioned: Copy {
    /// Its size in the release that introduced it. This never changes, however the struct grows.
    const FIRST_SIZE: u64;
}

macro_rules! versioned {
    ($($type:ty = $first_size:literal),* $(,)?) => {
        $(impl Versioned for $type {
            const FIRST_SIZE: u64 = $first_size;
        }
        const _: () = assert!(size_of::<$type>() >= $first_size);)*
    };
}

versioned! {
    opdock_adapter_info = 40,
    opdock_argument_info = 32,
    opdock_context = 72,
    opdock_device_desc = 168,
    opdock_device_info = 56,
    opdock_group_desc = 80,
    opdock_group_info = 112,
    opdock_kernel_desc = 64,
    opdock_list = 24,
    opdock_logger = 40,
    opdock_metric_info = 56,
    opdock_op_desc = 40,
    opdock_op_info = 40,
    opdock_replay_info = 32,
    opdock_route_info = 80,
    opdock_scalar = 40,
    opdock_store = 40,
    opdock_transport_desc = 104,
}

/// # Safety
/// `pointer` is NULL or starts with its own size.
unsafe fn stated_size<T: Versioned>(pointer: *const T, name: &str) -> Result<usize> {
    ensure!(!pointer.is_null(), "{name} is NULL");
    // SAFETY: the caller's promise.
    let size = unsafe { pointer.cast::<u64>().read_unaligned() };
    ensure!(
        (T::FIRST_SIZE..=MAX_STRUCT_SIZE).contains(&size),
        "{name}.struct_size must be the struct's size ({} in this version), got {size}",
        size_of::<T>()
    );
    Ok(size as usize)
}

/// Copies a struct of any version: a shorter one is extended with zeros, and a longer one must end in zeros.
///
/// # Safety
/// `pointer` is NULL or starts with its own size.
pub unsafe fn read_struct<T: Versioned>(pointer: *const T, name: &str) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise; at most `size_of::<T>()` bytes are copied, and zeros are a valid `T`.
    unsafe {
        let bytes = std::slice::from_raw_parts(pointer.cast::<u8>(), stated_size(pointer, name)?);
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if unknown.iter().any(|&byte| byte != 0) {
            return Err(Error::unsupported(format!("{name} sets a field that is newer than this library")));
        }
        value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        value.as_mut_ptr().cast::<u64>().write(size_of::<T>() as u64);
        Ok(value.assume_init())
    }
}

/// Fills in a caller's struct, up to the size that it states. Fields that this version lacks become zero.
///
/// # Safety
/// `out` is NULL or writable, and starts with its own size.
pub unsafe fn write_struct<T: Versioned>(out: *mut T, name: &str, value: T) -> Result {
    // SAFETY: the caller's promise; the size field itself is left as it is.
    unsafe {
        let (size, fields) = (stated_size(out, name)?, out.cast::<u8>().add(8));
        fields.write_bytes(0, size - 8);
        fields.copy_from_nonoverlapping((&raw const value).cast::<u8>().add(8), size.min(size_of::<T>()) - 8);
    }
    Ok(())
}

/// The `user` of a table of callbacks. Dropping it calls the table's `release`.
pub struct User {
    user: *mut c_void,
    release: opdock_release_fn,
}

// SAFETY: the ABI lets callbacks be called from any thread.
unsafe impl Send for User {}
// SAFETY: as above.
unsafe impl Sync for User {}

impl User {
    #[inline]
    pub fn get(&self) -> *mut c_void {
        self.user
    }
}

impl Drop for User {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: this is the one call of `release` for this `user`.
            unsafe { release(self.user) };
        }
    }
}

/// Copies a table of callbacks and takes over its `user`.
///
/// # Safety
/// `pointer` is NULL or starts with its own size, `user` and `release`.
pub unsafe fn read_table<T: Versioned>(pointer: *const T, name: &str) -> Result<(T, User)> {
    // SAFETY: the caller's promise, and every table's first size covers those three fields.
    unsafe {
        stated_size(pointer, name)?;
        let fields = pointer.cast::<*mut c_void>();
        let user = User { user: fields.add(1).read(), release: fields.add(2).cast::<opdock_release_fn>().read() };
        Ok((read_struct(pointer, name)?, user))
    }
}

/// An output parameter, checked before any work is done.
///
/// # Safety
/// `pointer` is NULL or writable for `'a`.
pub unsafe fn output<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| Error::invalid(format!("{name} is NULL")))
}

/// Writes what `make` gives to an output parameter named `out`.
///
/// # Safety
/// `out` is NULL or writable.
pub unsafe fn give<T>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result {
    // SAFETY: the caller's promise.
    let out = unsafe { output(out, "out") }?;
    out.write(make()?);
    Ok(())
}

/// # Safety
/// `pointer` is NULL or holds `count` values that outlive `'a`.
pub unsafe fn items<'a, T>(pointer: *const T, count: i64, name: &str) -> Result<&'a [T]> {
    ensure!((0..=i64::MAX / size_of::<T>() as i64).contains(&count), "{name} cannot have {count} items");
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(!pointer.is_null(), "{name} is NULL");
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count as usize) })
}

/// # Safety
/// `pointer` is NULL or C text that outlives `'a`.
pub unsafe fn c_str<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    ensure!(!pointer.is_null(), "{name} is NULL");
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(pointer) })
}

/// # Safety
/// `pointer` is NULL or C text that outlives `'a`.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { c_str(pointer, name) }?.to_str().map_err(|cause| Error::invalid(format!("{name} is not UTF-8: {cause}")))
}

/// # Safety
/// `pointer` is NULL or C text that outlives `'a`.
pub unsafe fn c_path<'a>(pointer: *const c_char, name: &str) -> Result<&'a Path> {
    // SAFETY: the caller's promise.
    Ok(OsStr::from_bytes(unsafe { c_str(pointer, name) }?.to_bytes()).as_ref())
}

pub use opdock_sdk::c_text;

/// The item at an index that the caller chose.
pub fn nth<'a, T>(items: &'a [T], index: i64, what: &str) -> Result<&'a T> {
    let missing = || Error::new(OPDOCK_NOT_FOUND, format!("there is no {what} {index}; there are {}", items.len()));
    items.get(index as usize).ok_or_else(missing)
}

pub fn status_name(status: opdock_status) -> &'static CStr {
    match status {
        OPDOCK_OK => c"OPDOCK_OK",
        OPDOCK_INVALID_ARGUMENT => c"OPDOCK_INVALID_ARGUMENT",
        OPDOCK_UNSUPPORTED => c"OPDOCK_UNSUPPORTED",
        OPDOCK_NOT_FOUND => c"OPDOCK_NOT_FOUND",
        OPDOCK_ALREADY_EXISTS => c"OPDOCK_ALREADY_EXISTS",
        OPDOCK_OUT_OF_MEMORY => c"OPDOCK_OUT_OF_MEMORY",
        OPDOCK_LOAD_FAILED => c"OPDOCK_LOAD_FAILED",
        OPDOCK_VERSION_MISMATCH => c"OPDOCK_VERSION_MISMATCH",
        OPDOCK_DEVICE_ERROR => c"OPDOCK_DEVICE_ERROR",
        OPDOCK_OUT_OF_RANGE => c"OPDOCK_OUT_OF_RANGE",
        OPDOCK_TIMEOUT => c"OPDOCK_TIMEOUT",
        OPDOCK_PEER_FAILED => c"OPDOCK_PEER_FAILED",
        OPDOCK_MISMATCH => c"OPDOCK_MISMATCH",
        OPDOCK_ABORTED => c"OPDOCK_ABORTED",
        OPDOCK_SYSTEM_ERROR => c"OPDOCK_SYSTEM_ERROR",
        OPDOCK_INTERNAL => c"OPDOCK_INTERNAL",
        _ => c"an unknown status",
    }
}

/// Runs `body` with the caller's context, checked.
///
/// # Safety
/// `context` is NULL or a context.
pub unsafe fn with_context(
    context: *const opdock_context,
    body: impl FnOnce(&crate::context::Context) -> Result,
) -> opdock_status {
    let mut spare = MaybeUninit::uninit();
    // SAFETY: the caller's promise.
    guard(|| body(&unsafe { crate::context::Context::read(context, &mut spare) }?))
}

/// The body of a plain C function for the built-in operator `$operator`. Each slot is a pointer, an `i64`, or the
/// bits of an `f64`.
macro_rules! dispatch_builtin {
    ($operator:ty, $context:expr, [$($slot:expr),*]) => {{
        use opdock_sdk::Operator;
        static OP: std::sync::OnceLock<&'static $crate::op::Op> = std::sync::OnceLock::new();
        $crate::capi::boundary::guard(|| {
            let op = match OP.get() {
                Some(op) => *op,
                None => {
                    $crate::loader::initialize()?;
                    let op = $crate::registry::read().op(&<$operator>::NAME.to_string_lossy())?;
                    *OP.get_or_init(|| op)
                }
            };
            let words: [u64; <$operator>::ARGS_SIZE as usize / 8] = [<$operator>::ARGS_SIZE, $($slot as u64),*];
            // SAFETY: the caller keeps the header's rules, and the slots are in the schema's order.
            unsafe { $crate::capi::boundary::dispatch_words(op, $context, words.as_ptr()) }
        })
    }};
}
pub(crate) use dispatch_builtin;

/// One copy of the dispatch path for all plain C functions.
///
/// # Safety
/// As for `dispatch`.
#[inline(never)]
pub unsafe fn dispatch_words(op: &'static Op, context: *const opdock_context, words: *const u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { crate::dispatch::dispatch(op, context, words) }
}

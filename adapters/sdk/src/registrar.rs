//! An adapter's entry point, and what it registers.

use crate::abi::*;
use crate::device::{describe, with_streams};
use crate::host::{check, host, remember};
use crate::program::Opcodes;
use crate::{AsyncDevice, Call, Device, DeviceInfo, Operator, Result, Transport, c_text, guard, transport_desc};
use std::ffi::c_void;

/// The form of a kernel, a composite and a validator.
type Kernel<O> = for<'a> fn(&Call, &<O as Operator>::Args<'a>) -> Result;

/// What a kernel for `map` or `map_reduce` can be given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Abilities {
    /// The library rewrites the other instructions with these.
    pub opcodes: Opcodes,
    /// Whether the library must split each program, as for `OPDOCK_KERNEL_SINGLE_STEPS`.
    pub single_steps: bool,
}

pub struct Registrar(*mut opdock_registrar);

impl Registrar {
    /// Leaves a remark that `opdock info` shows, such as why there is no device.
    pub fn note(&mut self, note: &str) -> Result {
        // SAFETY: the registrar is live during the entry point, and the host copies the text.
        check(unsafe { (host().adapter_note)(self.0, c_text(note).as_ptr()) })
    }

    /// Adds a device whose work is complete when its methods return.
    pub fn device<D: Device>(&mut self, info: DeviceInfo, device: D) -> Result {
        self.add_device(info, device, |desc| desc)
    }

    /// Adds a device with streams and events.
    pub fn async_device<D: AsyncDevice>(&mut self, info: DeviceInfo, device: D) -> Result {
        self.add_device(info, device, with_streams::<D>)
    }

    fn add_device<D: Device>(
        &mut self,
        info: DeviceInfo,
        device: D,
        extend: fn(opdock_device_desc) -> opdock_device_desc,
    ) -> Result {
        let (kind, description) = (c_text(info.kind), c_text(info.description));
        let desc = extend(describe(device, info, &kind, &description));
        // SAFETY: the registrar is live during the entry point, and the host copies the description.
        check(unsafe { (host().device_register)(self.0, &desc) })
    }

    /// Defines the operator `O`, whose calls `validate` checks before any kernel runs.
    pub fn define<O: Operator>(&mut self, validate: Kernel<O>) -> Result {
        let schema = c_text(O::SCHEMA);
        let desc = opdock_op_desc {
            struct_size: size_of::<opdock_op_desc>() as u64,
            user: validate as *mut c_void,
            release: None,
            schema: schema.as_ptr(),
            validate: Some(run::<O>),
        };
        // SAFETY: the registrar is live during the entry point, and the host copies the description.
        check(unsafe { (host().op_define)(self.0, &desc) })
    }

    /// Adds the kernel of `O` for devices of `kind`.
    pub fn kernel<O: Operator>(&mut self, kind: &str, kernel: Kernel<O>) -> Result {
        self.add_kernel::<O>(c_text(kind).as_ptr(), kernel, 0, 0)
    }

    /// Adds the kernel of `map` or `map_reduce` for devices of `kind`.
    pub fn program_kernel<O: Operator>(&mut self, kind: &str, abilities: Abilities, kernel: Kernel<O>) -> Result {
        let flags = if abilities.single_steps { OPDOCK_KERNEL_SINGLE_STEPS } else { 0 };
        self.add_kernel::<O>(c_text(kind).as_ptr(), kernel, flags, abilities.opcodes.0)
    }

    /// Whether the library knows the five primitives. One with ABI version 1.0 refuses kernels for them.
    pub fn has_primitives(&self) -> bool {
        host().abi_minor >= 1
    }

    /// Adds the implementation of `O` that serves any device by dispatching other operators.
    pub fn composite<O: Operator>(&mut self, kernel: Kernel<O>) -> Result {
        self.add_kernel::<O>(std::ptr::null(), kernel, 0, 0)
    }

    /// Adds the implementation of `O` that serves any device which has the five primitives.
    pub fn composite_of_primitives<O: Operator>(&mut self, kernel: Kernel<O>) -> Result {
        self.add_kernel::<O>(std::ptr::null(), kernel, OPDOCK_KERNEL_NEEDS_PRIMITIVES, 0)
    }

    fn add_kernel<O: Operator>(
        &mut self,
        device_kind: *const std::ffi::c_char,
        kernel: Kernel<O>,
        flags: u64,
        opcodes: u64,
    ) -> Result {
        let desc = opdock_kernel_desc {
            struct_size: size_of::<opdock_kernel_desc>() as u64,
            user: kernel as *mut c_void,
            release: None,
            op: O::NAME.as_ptr(),
            device_kind,
            run: Some(run::<O>),
            args_size: O::ARGS_SIZE,
            flags,
            opcodes,
        };
        // SAFETY: the registrar is live during the entry point, and the host copies the description.
        check(unsafe { (host().kernel_register)(self.0, &desc) })
    }

    pub fn transport<T: Transport>(&mut self, transport: T) -> Result {
        // SAFETY: the registrar is live during the entry point, and the host copies the description.
        check(unsafe { (host().transport_register)(self.0, &transport_desc(transport)) })
    }
}

unsafe extern "C" fn run<O: Operator>(
    user: *mut c_void,
    call: *const opdock_call,
    args: *const c_void,
) -> opdock_status {
    // SAFETY: `user` is the function registered with this callback, and the host has validated `args` for `O`.
    guard(|| unsafe { std::mem::transmute::<*mut c_void, Kernel<O>>(user)(Call::from_raw(call), &*args.cast()) })
}

/// The body of an entry point: declares the adapter `name`, then calls `register`.
///
/// # Safety
/// `host` and `registrar` are what the library passed to the entry point.
pub unsafe fn run_entry(
    host: *const opdock_host,
    registrar: *mut opdock_registrar,
    name: &str,
    register: impl FnOnce(&mut Registrar) -> Result,
) -> opdock_status {
    // SAFETY: the table is permanent, and `adapter_declare` has its place in every version.
    let status =
        unsafe { ((*host).adapter_declare)(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, c_text(name).as_ptr()) };
    if status != OPDOCK_OK {
        return status;
    }
    // SAFETY: the host accepted this major version, so its table holds at least our entries.
    remember(unsafe { &*host });
    guard(|| register(&mut Registrar(registrar)))
}

/// Exports the entry point of the adapter `name`, which calls `register: fn(&mut Registrar) -> Result`.
#[macro_export]
macro_rules! export_adapter {
    ($name:expr, $register:expr) => {
        /// # Safety
        /// Only libopdock calls this.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn opdock_adapter_init(
            host: *const $crate::abi::opdock_host,
            registrar: *mut $crate::abi::opdock_registrar,
        ) -> $crate::abi::opdock_status {
            // SAFETY: both arguments come straight from the library.
            unsafe { $crate::run_entry(host, registrar, $name, $register) }
        }
    };
}

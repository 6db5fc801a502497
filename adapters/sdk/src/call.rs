//! What a kernel can ask of the host during its call.

use crate::abi::*;
use crate::device::{Device, is_registered};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::host::{check, log};
use crate::memory::{Address, Native, Transfer};
use crate::ops::operator::Operator;
use crate::program::Program;
use crate::tensor::{Output, View};
use std::ffi::CStr;
use std::ops::Deref;
use std::ptr::{from_ref, null, null_mut};

#[repr(transparent)]
pub struct Call(opdock_call);

impl Call {
    /// # Safety
    /// `raw` is what the host passed to a kernel that is still running.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *const opdock_call) -> &'a Self {
        // SAFETY: `Call` is a transparent wrapper.
        unsafe { &*raw.cast() }
    }

    #[inline]
    pub fn raw(&self) -> &opdock_call {
        &self.0
    }

    #[inline]
    fn host(&self) -> &opdock_host {
        // SAFETY: the host's table is permanent.
        unsafe { &*self.0.host }
    }

    #[inline]
    pub fn context(&self) -> &opdock_context {
        // SAFETY: the host passes a whole context that lives for the call.
        unsafe { &*self.0.context }
    }

    /// The adapter's own handle for the stream.
    #[inline]
    pub fn stream(&self) -> Native {
        self.0.stream
    }

    /// The value that was registered as the device.
    ///
    /// # Safety
    /// Devices of this kernel's kind are registered with the type `D`.
    #[inline]
    pub unsafe fn device<D>(&self) -> &'static D {
        // SAFETY: the registrar leaks the device and makes it the `user`.
        unsafe { &*self.0.device_user.cast() }
    }

    /// The value that was registered as the device, if it is a `D`. Unlike `device`, this takes a lock.
    pub fn try_device<D: Device>(&self) -> Result<&'static D> {
        crate::ensure!(is_registered::<D>(self.0.device_user), "the device is not a {}", std::any::type_name::<D>());
        // SAFETY: this very value was registered as a `D`.
        Ok(unsafe { self.device() })
    }

    /// Runs another operator on the same device and stream.
    ///
    /// ```
    /// # use opdock_sdk::{Call, Result, ops::*};
    /// fn composite(call: &Call, args: &opdock_batch_norm_elemt_args) -> Result {
    ///     call.dispatch::<BatchNormElemt>(&opdock_batch_norm_elemt_args { input: args.output, ..*args })
    /// }
    /// ```
    ///
    /// An input cannot be passed on as an output:
    ///
    /// ```compile_fail,E0308
    /// # use opdock_sdk::{Call, Result, ops::*};
    /// fn composite(call: &Call, args: &opdock_batch_norm_elemt_args) -> Result {
    ///     call.dispatch::<BatchNormElemt>(&opdock_batch_norm_elemt_args { output: args.input, ..*args })
    /// }
    /// ```
    ///
    /// Nor can a list of inputs be passed on as a list of outputs:
    ///
    /// ```compile_fail,E0308
    /// # use opdock_sdk::{Call, Result, ops::*};
    /// fn composite(call: &Call, args: &opdock_send_receive_args) -> Result {
    ///     call.dispatch::<SendReceive>(&opdock_send_receive_args { receives: args.sends, ..*args })
    /// }
    /// ```
    ///
    /// ```
    /// # use opdock_sdk::{Call, Result, ops::*};
    /// fn composite(call: &Call, args: &opdock_send_receive_args) -> Result {
    ///     call.dispatch::<SendReceive>(&opdock_send_receive_args { receives: args.receives, ..*args })
    /// }
    /// ```
    pub fn dispatch<O: Operator>(&self, args: &O::Args<'_>) -> Result {
        // SAFETY: an operator's arguments start with their size.
        let stated_size = unsafe { from_ref(args).cast::<u64>().read() };
        crate::ensure!(stated_size == O::ARGS_SIZE, "struct_size must be {}, got {stated_size}", O::ARGS_SIZE);
        let mut op = null();
        // SAFETY: the name is C text, and `Operator` promises that the arguments fit its schema.
        unsafe {
            check((self.host().op_find)(O::NAME.as_ptr(), &mut op))?;
            check((self.host().dispatch)(op, self.0.context, from_ref(args).cast()))
        }
    }

    /// The program with these instructions, or the reason why they are invalid.
    pub fn program(&self, instructions: &[opdock_instruction]) -> Result<&'static Program> {
        let mut program = null();
        // SAFETY: the count is the slice's, and success gives a permanent program.
        unsafe {
            check((self.host_since_1_1()?.program_create)(
                instructions.as_ptr(),
                instructions.len() as i64,
                &mut program,
            ))?;
            Ok(Program::from_raw(&*program))
        }
    }

    /// The program as C-like statements, as `opdock_host.program_source` describes them.
    pub fn program_source(&self, program: &Program) -> Result<&'static str> {
        let mut source = null();
        // SAFETY: success gives permanent C text.
        unsafe {
            check((self.host_since_1_1()?.program_source)(program.raw(), &mut source))?;
            Ok(CStr::from_ptr(source).to_str().expect("source is ASCII"))
        }
    }

    /// The macros that a program's source uses, each of which a dialect may define first.
    pub fn source_prelude(&self) -> Result<&'static str> {
        // SAFETY: it gives permanent C text.
        Ok(unsafe { CStr::from_ptr((self.host_since_1_1()?.source_prelude)()) }.to_str().expect("source is ASCII"))
    }

    /// Where the device's tensors are.
    pub fn location(&self) -> Result<opdock_location> {
        let mut location = opdock_location::default();
        // SAFETY: the context is this call's.
        check(unsafe { (self.host_since_1_1()?.context_location)(self.0.context, &mut location) })?;
        Ok(location)
    }

    fn host_since_1_1(&self) -> Result<&opdock_host> {
        if self.host().abi_minor < 1 {
            return Err(Error::unsupported("the library has ABI version 1.0, which has no primitives"));
        }
        Ok(self.host())
    }

    /// Temporary device memory, freed in stream order when dropped.
    pub fn scratch(&self, bytes: usize) -> Result<Scratch<'_>> {
        let mut base = null_mut();
        // SAFETY: the context is this call's.
        check(unsafe { (self.host().scratch_allocate)(self.0.context, bytes as u64, &mut base) })?;
        Ok(Scratch { call: self, base })
    }

    /// Makes the `new tensor` argument at index `argument`. The view cannot outlive the call.
    pub fn allocate_output(
        &self,
        argument: usize,
        dtype: DType,
        shape: &[i64],
    ) -> Result<impl Deref<Target = Output> + use<'_>> {
        let mut strides = vec![0; shape.len()];
        let mut out = std::mem::MaybeUninit::uninit();
        // SAFETY: both arrays have `ndim` values, and success fills in `out` with live memory of that shape.
        unsafe {
            check((self.host().output_allocate)(
                self.0.context,
                argument as i64,
                dtype.raw(),
                shape.len() as i32,
                shape.as_ptr(),
                strides.as_mut_ptr(),
                out.as_mut_ptr(),
            ))?;
            let out = out.assume_init();
            Ok(View::new(out.device, Address::new(out.data, out.byte_offset), dtype, shape, None))
        }
    }

    /// Queues a copy on the call's stream.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy completes.
    pub unsafe fn copy(&self, transfer: Transfer) -> Result {
        let Transfer { to, from, bytes, direction } = transfer;
        let copy = self.host().memory_copy;
        // SAFETY: the context is this call's, and the ranges outlive the copy.
        check(unsafe { copy(self.0.context, to.base, to.offset, from.base, from.offset, bytes, direction as i32) })
    }

    /// Waits for the call's stream.
    pub fn synchronize(&self) -> Result {
        // SAFETY: the context is this call's.
        check(unsafe { (self.host().context_synchronize)(self.0.context) })
    }

    /// The number of ranks in `group`; 1 without one.
    pub fn group_size(&self, group: Option<&opdock_group>) -> Result<usize> {
        let mut size = 1;
        if let Some(group) = group {
            // SAFETY: a reference to a group comes only from validated arguments.
            check(unsafe { (self.host().group_size)(group, &mut size) })?;
        }
        Ok(size as usize)
    }
}

pub struct Scratch<'a> {
    call: &'a Call,
    base: Native,
}

impl Scratch<'_> {
    /// The device's address or handle; NULL for 0 bytes.
    pub fn base(&self) -> Native {
        self.base
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // SAFETY: `base` came from `scratch_allocate` with this context.
        if let Err(error) = check(unsafe { (self.call.host().scratch_free)(self.call.0.context, self.base) }) {
            log(OPDOCK_LOG_ERROR, &format!("freeing scratch memory: {error}"));
        }
    }
}

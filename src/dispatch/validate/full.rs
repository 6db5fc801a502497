//! Checks every slot of a call against the schema, and says what is wrong.

use super::overlap::{self, Footprint, Footprints};
use crate::dispatch::call::ValidCall;
use crate::ffi::{Handle, read_struct, text};
use crate::group::Group;
use crate::registry::Op;
use crate::runtime::{Context, Descriptor, Device, Space};
use crate::schema::{Access, Args, ArgsBuffer, MAX_ARGUMENTS, Replaced, Type};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, ensure};
use std::mem::MaybeUninit;

const MAX_LIST_NUMBERS: i64 = 1 << 24;
const MAX_LIST_TENSORS: i64 = 1 << 20;

/// A slot for each argument of an operator, whose pointers are NULL or can be followed.
pub struct UncheckedArgs<'a> {
    op: &'static Op,
    buffer: &'a ArgsBuffer,
}

/// What checking the slots learns about their tensors.
struct Findings {
    footprints: Footprints,
    all_have_strides: bool,
}

impl<'a> UncheckedArgs<'a> {
    /// # Safety
    /// `buffer` has a slot for each argument, and every pointer in it is NULL or points to a value of its type.
    pub unsafe fn new(op: &'static Op, buffer: &'a ArgsBuffer) -> Self {
        Self { op, buffer }
    }

    /// Gives `run` the call, with explicit strides for all of its tensors, unless it is invalid.
    pub fn check<T>(&self, context: Context, run: impl FnOnce(ValidCall) -> Result<T>) -> Result<T> {
        let op = self.op;
        let mut findings = Findings { footprints: Footprints::NONE, all_have_strides: true };
        for (index, argument) in op.schema.arguments.iter().enumerate() {
            self.check_slot(index, context.device, &mut findings)
                .map_err(|error| error.context(format_args!("argument '{}'", argument.name)))?;
        }
        let check_overlap_and_run = |args: Args| {
            overlap::check(op, context.device, args, &findings.footprints)?;
            run(ValidCall { op, context, args })
        };
        // SAFETY: every slot has passed its check.
        unsafe {
            if findings.all_have_strides {
                check_overlap_and_run(Args::new(&op.schema, self.buffer.words()))
            } else if op.slots.has_tensor_lists {
                self.with_strides_on_heap(check_overlap_and_run)
            } else {
                self.with_strides_on_stack(check_overlap_and_run)
            }
        }
    }

    fn check_slot(&self, index: usize, device: &Device, findings: &mut Findings) -> Result {
        let argument = &self.op.schema.arguments[index];
        let slot = self.buffer.slots()[index];
        if argument.access == Access::New {
            ensure!(slot == 0, "the slot of a new tensor must be 0");
            return Ok(());
        }
        if slot == 0 {
            ensure!(argument.optional || argument.type_.is_number(), "it is NULL");
            return Ok(());
        }
        let mut check_tensor = |tensor: &opdock_tensor| {
            // SAFETY: a tensor's pointers can be followed too.
            let descriptor = unsafe { Descriptor::read(tensor) }?;
            findings.all_have_strides &= descriptor.has_strides();
            let space = Space::of(device, argument.host);
            let is_written = argument.is_written();
            let extent = descriptor.check(space, is_written)?;
            findings.footprints.push(Footprint { allocation: space.allocation_at(tensor.data), extent, is_written });
            Ok::<_, Error>(extent)
        };
        // SAFETY: the slot points to a value of the argument's type.
        unsafe {
            match argument.type_ {
                Type::I64 | Type::F64 => {}
                Type::Tensor => {
                    let extent = check_tensor(&*(slot as *const opdock_tensor))?;
                    findings.footprints.set_argument(index, extent);
                }
                Type::TensorList => {
                    for (item, tensor) in list_items::<Option<_>>(slot, MAX_LIST_TENSORS)?.iter().enumerate() {
                        let tensor = tensor.ok_or_else(|| Error::invalid(format!("item {item} is NULL")))?;
                        check_tensor(tensor).map_err(|error| error.context(format_args!("item {item}")))?;
                    }
                }
                Type::I64List | Type::F64List => _ = list_items::<u64>(slot, MAX_LIST_NUMBERS)?,
                Type::Group => _ = Group::from_handle(slot as *const _, "it")?,
                Type::Program => crate::program::check_handle(slot as *const _)?,
                Type::String => _ = text(slot as *const _, "it")?,
                Type::Scalar => {
                    let kind = read_struct(slot as *const opdock_scalar, "scalar")?.kind;
                    let known = OPDOCK_SCALAR_INTEGER..=OPDOCK_SCALAR_COMPLEX;
                    ensure!(known.contains(&kind), "unknown scalar kind {kind}");
                }
            }
        }
        Ok(())
    }

    /// Runs `then` with a copy of each tensor that lacks strides. It allocates nothing.
    ///
    /// # Safety
    /// Every slot has passed its check, and none is a list of tensors.
    #[inline(never)]
    unsafe fn with_strides_on_stack<T>(&self, then: impl FnOnce(Args) -> Result<T>) -> Result<T> {
        let mut buffer = self.buffer.clone();
        let mut copies = [const { MaybeUninit::uninit() }; MAX_ARGUMENTS];
        let mut strides = [const { MaybeUninit::uninit() }; MAX_ARGUMENTS];
        for ((slot, copy), strides) in self.op.slots.tensors.iter().zip(&mut copies).zip(&mut strides) {
            let index = usize::from(slot.index);
            // SAFETY: the slot is NULL or a tensor.
            let Some(tensor) = (unsafe { (buffer.slots()[index] as *const opdock_tensor).as_ref() }) else { continue };
            // SAFETY: a tensor's pointers can be followed too.
            let descriptor = unsafe { Descriptor::read(tensor) }?;
            if !descriptor.has_strides() {
                let copy = copy.write(descriptor.with_strides_in(strides.write(Default::default())));
                buffer.set(index, &raw const *copy as u64);
            }
        }
        // SAFETY: every slot has passed its check, and every tensor now has strides.
        then(unsafe { Args::new(&self.op.schema, buffer.words()) })
    }

    /// Runs `then` with a copy of every tensor, each with strides.
    ///
    /// # Safety
    /// Every slot has passed its check.
    #[inline(never)]
    unsafe fn with_strides_on_heap<T>(&self, then: impl FnOnce(Args) -> Result<T>) -> Result<T> {
        let schema = &self.op.schema;
        let mut views = Vec::new();
        // SAFETY: each slot that holds tensors is NULL or has passed its check, and the views outlive their use.
        let replaced = unsafe {
            for (argument, &slot) in schema.arguments.iter().zip(self.buffer.slots()) {
                if slot == 0 || !argument.holds_tensors() {
                    continue;
                }
                let single = [slot as *const opdock_tensor];
                let tensors =
                    if argument.type_ == Type::Tensor { &single } else { list_items(slot, MAX_LIST_TENSORS)? };
                for &tensor in tensors {
                    views.push(Descriptor::read(&*tensor)?.to_view());
                }
            }
            Replaced::new(schema, self.buffer.slots(), views.iter().map(|view| &raw const *view.raw()))
        };
        then(replaced.args())
    }
}

/// The items of the list in `slot`, unless it is malformed or has more than `most`.
///
/// # Safety
/// `slot` points to a list whose items are NULL, or are `count` values of `T` that outlive `'a`.
unsafe fn list_items<'a, T>(slot: u64, most: i64) -> Result<&'a [T]> {
    // SAFETY: a list starts with its size.
    let opdock_list { count, items, .. } = unsafe { read_struct(slot as *const opdock_list, "list") }?;
    ensure!((0..=most).contains(&count), "a list has 0 to {most} items, got {count}");
    if count == 0 {
        return Ok(&[]);
    }
    let items = items.cast::<T>();
    ensure!(!items.is_null() && items.is_aligned(), "its {count} items are at {items:?}");
    // SAFETY: the items are there, and aligned.
    Ok(unsafe { std::slice::from_raw_parts(items, count as usize) })
}

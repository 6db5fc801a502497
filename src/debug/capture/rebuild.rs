//! Turns a captured call back into arguments, with its tensors on a device.

use super::format::{Capture, StoredInstruction, StoredLayout, StoredValue, damaged};
use crate::debug::snapshot::{Snapshot, item_name};
use crate::dispatch::validate::UncheckedArgs;
use crate::ffi::c_text;
use crate::program;
use crate::registry::Op;
use crate::runtime::{Context, DEFAULT_ALIGNMENT, Descriptor, Device, HostBuffer, cpu};
use crate::schema::{Access, ArgsBuffer, Argument, Type};
use opdock_sdk::abi::*;
use opdock_sdk::{Address, DType, Direction, Error, HOST, MemoryKind, Native, Result, Tensor, Transfer, View};
use std::any::Any;
use std::collections::BTreeMap;
use std::ptr::null_mut;

/// Views may have gaps, but a small file must not make a replay fill all memory.
const MAX_GAP_BYTES: u64 = 1 << 30;
const MAX_SPREAD: u64 = 64;

pub struct Allocation {
    device: &'static Device,
    pub base: Native,
}

impl Allocation {
    pub fn new(device: &'static Device, bytes: u64) -> Result<Self> {
        Ok(Self { device, base: device.allocate(bytes, DEFAULT_ALIGNMENT, MemoryKind::Device, null_mut())? })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `base` came from this device. The replay's outcome matters more than a failure here.
        let _ = unsafe { self.device.free(self.base, MemoryKind::Device, null_mut()) }
            .and(self.device.synchronize(null_mut()));
    }
}

/// The device whose memory holds an argument of a call on `device`.
pub fn owner(argument: &Argument, device: &'static Device) -> &'static Device {
    if argument.host { cpu() } else { device }
}

fn layouts(value: &StoredValue) -> &[StoredLayout] {
    match value {
        StoredValue::Tensor(layout) => std::slice::from_ref(layout),
        StoredValue::TensorList(layouts) => layouts,
        StoredValue::Absent
        | StoredValue::I64(_)
        | StoredValue::F64(_)
        | StoredValue::I64List(_)
        | StoredValue::F64List(_)
        | StoredValue::Scalar { .. }
        | StoredValue::String(_)
        | StoredValue::Program(_) => &[],
    }
}

impl StoredInstruction {
    fn raw(&self) -> Result<opdock_instruction> {
        let Self { opcode, operands, slot, integer, .. } = *self;
        let dtype = DType::new(self.dtype_code, self.dtype_bits).raw();
        Ok(opdock_instruction { opcode, dtype, operands, slot, integer, real: self.real.parse().map_err(damaged)? })
    }
}

impl StoredLayout {
    /// # Safety
    /// `base` holds the layout's storage, or the view's elements are never touched.
    unsafe fn view(&self, location: opdock_location, base: Native) -> Result<View> {
        let dtype = DType::new(self.dtype_code, self.dtype_bits);
        if self.shape.len() != self.strides.len() || self.shape.len() > OPDOCK_MAX_DIMS as usize || dtype.size() == 0 {
            return Err(damaged(format_args!("a tensor is {dtype}{:?} with strides {:?}", self.shape, self.strides)));
        }
        // SAFETY: the storage holds the elements, if they are touched.
        Ok(unsafe {
            View::new(location, Address::new(base, self.byte_offset), dtype, &self.shape, Some(&self.strides))
        })
    }

    fn storage_bytes(&self) -> Result<u64> {
        // SAFETY: the view is only measured.
        let view = unsafe { self.view(HOST, null_mut()) }?;
        let tensor: &Tensor = &view;
        Ok(Descriptor::from(tensor).extent().map_err(damaged)?.end)
    }
}

/// One of the tensors that share a storage.
struct Member<'a> {
    argument: &'a Argument,
    /// Its place in a list.
    item: usize,
    layout: &'a StoredLayout,
}

/// A call's arguments, and everything that they point to.
pub struct Rebuilt {
    op: &'static Op,
    buffer: ArgsBuffer,
    kept: Vec<Box<dyn Any>>,
    /// By whether it is on the host, and its number.
    storages: BTreeMap<(bool, usize), Allocation>,
}

impl Rebuilt {
    pub fn new(op: &'static Op, device: &'static Device, capture: &Capture) -> Result<Self> {
        let mut call =
            Self { op, buffer: ArgsBuffer::new(&[], op.args_size), kept: Vec::new(), storages: BTreeMap::new() };
        let pairs = || op.schema.arguments.iter().zip(&capture.call.arguments);
        let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (argument, value) in pairs() {
            for (item, layout) in layouts(value).iter().enumerate() {
                members.entry((argument.host, layout.storage)).or_default().push(Member { argument, item, layout });
            }
        }
        for (key, members) in members {
            call.storages.insert(key, fill_storage(owner(members[0].argument, device), &members, &capture.inputs)?);
        }
        for (index, (argument, value)) in pairs().enumerate() {
            let slot = call.slot(argument, value)?;
            call.buffer.set(index, slot);
        }
        Ok(call)
    }

    pub fn args(&self) -> UncheckedArgs<'_> {
        // SAFETY: each slot was built for its argument's type, and what it points to is kept here.
        unsafe { UncheckedArgs::new(self.op, &self.buffer) }
    }

    fn keep<T: 'static>(&mut self, value: T) -> &T {
        self.kept.push_mut(Box::new(value)).downcast_ref().expect("it was just pushed")
    }

    fn keep_list<T: 'static>(&mut self, items: Vec<T>) -> u64 {
        let count = items.len() as i64;
        let items = self.keep(items).as_ptr().cast();
        let list = opdock_list { struct_size: size_of::<opdock_list>() as u64, count, items };
        &raw const *self.keep(list) as u64
    }

    fn keep_tensor(&mut self, argument: &Argument, layout: &StoredLayout) -> Result<u64> {
        let Allocation { device, base } = self.storages[&(argument.host, layout.storage)];
        // SAFETY: the storage was sized for all of its tensors.
        let view = unsafe { layout.view(device.location, base) }?;
        Ok(&raw const *self.keep(view).raw() as u64)
    }

    fn slot(&mut self, argument: &Argument, value: &StoredValue) -> Result<u64> {
        let number = |text: &String| text.parse::<f64>().map_err(damaged);
        Ok(match (argument.type_, value) {
            (_, StoredValue::Absent) => 0,
            (Type::I64, StoredValue::I64(integer)) => *integer as u64,
            (Type::F64, StoredValue::F64(text)) => number(text)?.to_bits(),
            (Type::Tensor, StoredValue::Tensor(layout)) => self.keep_tensor(argument, layout)?,
            (Type::TensorList, StoredValue::TensorList(layouts)) => {
                let tensors = layouts.iter().map(|layout| self.keep_tensor(argument, layout)).collect::<Result<_>>()?;
                self.keep_list(tensors)
            }
            (Type::I64List, StoredValue::I64List(items)) => self.keep_list(items.clone()),
            (Type::F64List, StoredValue::F64List(items)) => {
                self.keep_list(items.iter().map(number).collect::<Result<_>>()?)
            }
            (Type::Scalar, &StoredValue::Scalar { kind, integer, ref real, ref imaginary }) => {
                let struct_size = size_of::<opdock_scalar>() as u64;
                let (real, imaginary) = (number(real)?, number(imaginary)?);
                &raw const *self.keep(opdock_scalar { struct_size, kind, integer, real, imaginary }) as u64
            }
            (Type::String, StoredValue::String(text)) => self.keep(c_text(text)).as_ptr() as u64,
            (Type::Program, StoredValue::Program(stored)) => {
                let instructions = stored.iter().map(StoredInstruction::raw).collect::<Result<Vec<_>>>()?;
                &raw const *program::create(&instructions).map_err(damaged)?.raw() as u64
            }
            _ => return Err(damaged(format_args!("argument '{}' has a value of the wrong type", argument.name))),
        })
    }
}

/// Allocates the memory that `members` share. Inputs get their values, and other outputs NaNs.
fn fill_storage(device: &'static Device, members: &[Member], inputs: &[Snapshot]) -> Result<Allocation> {
    let mut bytes = 0;
    for member in members {
        bytes = member.layout.storage_bytes()?.max(bytes);
    }
    let stored: usize = inputs.iter().map(|input| input.bytes.len()).sum();
    if bytes > MAX_GAP_BYTES + MAX_SPREAD * stored as u64 {
        return Err(Error::unsupported(format!("its views spread {stored} bytes over {bytes}, too far to replay")));
    }
    let image = HostBuffer::new(bytes as usize)?;
    // SAFETY: the buffer has this size.
    unsafe { image.base().write_bytes(0xff, image.size()) };
    for member in members.iter().filter(|member| member.argument.access != Access::Out) {
        let name = item_name(member.argument, member.item);
        // SAFETY: the buffer was sized for all of its tensors.
        let view = unsafe { member.layout.view(HOST, image.base()) }?;
        let fits = |input: &&Snapshot| input.name == name && input.dtype == view.dtype() && input.shape == view.shape();
        let missing = || damaged(format_args!("it has no {} for 'input.{name}'", *view));
        let input = inputs.iter().find(fits).ok_or_else(missing)?;
        // SAFETY: the view is of our own buffer.
        unsafe { input.restore(&view) };
    }
    let storage = Allocation::new(device, bytes)?;
    let (to, from) = (Address::of(storage.base), Address::of(image.base()));
    // SAFETY: both sides have `bytes`.
    unsafe { Context::plain(device).copy_and_wait([Transfer { to, from, bytes, direction: Direction::ToDevice }]) }?;
    Ok(storage)
}

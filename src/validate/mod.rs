//! The checks that every call gets, driven by its schema. They never read tensor data.

mod extent;
mod overlap;

pub use extent::Extent;

use crate::args::{Args, ArgsBuffer, Replaced};
use crate::capi::boundary::{Handle, read_struct, text};
use crate::device::Device;
use crate::group::Group;
use crate::op::{Op, args_size};
use crate::schema::{Access, Argument, Schema, Sharing, Type};
use extent::Place;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, View, ensure, row_major_strides};
use std::mem::MaybeUninit;

const MAX_ARGUMENTS: usize = OPDOCK_MAX_ARGUMENTS as usize;
const MAX_LIST_ITEMS: i64 = 1 << 24;
/// Larger than any version's arguments, so a size past it is a pointer to something else.
const MAX_ARGS_SIZE: u64 = 4096;

#[derive(Clone, Copy)]
struct TensorSlot {
    index: u8,
    optional: bool,
    host: bool,
    written: bool,
}

/// A schema, arranged for fast checking.
pub struct Plan {
    tensors: Box<[TensorSlot]>,
    /// Pairs of tensor slots that may not share memory freely.
    pairs: Box<[(u8, u8)]>,
    /// Slots that hold anything but a number or a tensor passed in.
    others: Box<[u8]>,
}

impl Plan {
    pub fn new(schema: &Schema) -> Self {
        let arguments = || (0u8..).zip(&schema.arguments);
        let is_tensor = |(_, it): &(u8, &Argument)| it.type_ == Type::Tensor && it.holds_tensors();
        let tensors = || arguments().filter(is_tensor);
        let pairs = tensors().flat_map(|(second, later)| {
            let restricted =
                move |(first, it): &(u8, &Argument)| *first < second && it.sharing_with(later) != Sharing::Any;
            tensors().filter(restricted).map(move |(first, _)| (first, second))
        });
        let slot = |(index, it): (u8, &Argument)| TensorSlot {
            index,
            optional: it.optional,
            host: it.host,
            written: it.is_written(),
        };
        let others = arguments().filter(|it| !is_tensor(it) && !matches!(it.1.type_, Type::I64 | Type::F64));
        Self { tensors: tensors().map(slot).collect(), pairs: pairs.collect(), others: others.map(|it| it.0).collect() }
    }
}

/// Arguments of another version's size, in this version's.
///
/// # Safety
/// `args` is NULL or starts with its own size.
#[cold]
pub unsafe fn resize(op: &Op, args: *const u64) -> Result<ArgsBuffer> {
    // SAFETY: the caller's promise.
    let size = *unsafe { args.as_ref() }.ok_or_else(|| Error::invalid("args is NULL"))?;
    let least = args_size(op.schema.required);
    ensure!(
        (least..=MAX_ARGS_SIZE).contains(&size) && size.is_multiple_of(8),
        "args must start with their size, which is {} for this operator; got {size}",
        op.args_size
    );
    // SAFETY: the caller's promise.
    let slots = unsafe { std::slice::from_raw_parts(args.add(1), size as usize / 8 - 1) };
    let (known, unknown) = slots.split_at(slots.len().min(op.schema.arguments.len()));
    if unknown.iter().any(|&slot| slot != 0) {
        return Err(Error::unsupported(format!("the call sets an argument past the {} that are defined", known.len())));
    }
    Ok(ArgsBuffer::new(known, op.args_size))
}

/// Checks every slot. Gives whether all tensors have explicit strides.
///
/// # Safety
/// `words` is a size and a slot for each argument, and every pointer among them is NULL or of the schema's type.
#[inline(always)]
pub unsafe fn check(op: &Op, device: &Device, words: &[u64]) -> Result<bool> {
    let mut explicit = true;
    let mut extents = [const { MaybeUninit::<Extent>::uninit() }; MAX_ARGUMENTS];
    for slot in &op.plan.tensors {
        let index = usize::from(slot.index);
        // SAFETY: the plan's indices are below the argument count, and the slot is NULL or a tensor.
        unsafe {
            let extent = match (*words.get_unchecked(1 + index) as *const opdock_tensor).as_ref() {
                Some(tensor) => match Extent::of_usual(tensor, device, slot.host, slot.written) {
                    Some(extent) => extent,
                    None => {
                        explicit &= has_explicit_strides(tensor);
                        check_unusual(op, index, tensor, device)?
                    }
                },
                None if slot.optional => Extent::EMPTY,
                None => return Err(blame(op, index, Error::invalid("it is NULL"))),
            };
            extents.get_unchecked_mut(index).write(extent);
        }
    }
    for &(first, second) in &op.plan.pairs {
        let (first, second) = (usize::from(first), usize::from(second));
        // SAFETY: a pair names two tensor slots, whose extents were written above.
        unsafe {
            if extents.get_unchecked(first).assume_init().meets(extents.get_unchecked(second).assume_init()) {
                overlap::check_slots(op, device, words, first, second)?;
            }
        }
    }
    if !op.plan.others.is_empty() {
        // SAFETY: the caller's promise.
        explicit &= unsafe { check_others(op, device, words) }?;
    }
    Ok(explicit)
}

fn has_explicit_strides(tensor: &opdock_tensor) -> bool {
    !tensor.strides.is_null() || tensor.ndim == 0
}

#[cold]
fn blame(op: &Op, index: usize, error: Error) -> Error {
    error.context(format_args!("argument '{}'", op.schema.arguments[index].name))
}

/// # Safety
/// The tensor's shape and strides are NULL or hold `ndim` values.
#[cold]
unsafe fn check_unusual(op: &Op, index: usize, tensor: &opdock_tensor, device: &Device) -> Result<Extent> {
    let argument = &op.schema.arguments[index];
    // SAFETY: the caller's promise.
    unsafe { Extent::of(tensor, Place::new(device, argument.host), argument.is_written()) }
        .map_err(|error| blame(op, index, error))
}

/// # Safety
/// As for `check`.
#[inline(never)]
unsafe fn check_others(op: &Op, device: &Device, words: &[u64]) -> Result<bool> {
    let mut explicit = true;
    let mut has_tensor_list = false;
    for index in op.plan.others.iter().map(|&index| usize::from(index)) {
        let (argument, slot) = (&op.schema.arguments[index], words[1 + index]);
        has_tensor_list |= argument.type_ == Type::TensorList && slot != 0;
        // SAFETY: the caller's promise.
        explicit &= unsafe { check_other(argument, slot, device) }.map_err(|error| blame(op, index, error))?;
    }
    if has_tensor_list {
        // SAFETY: every slot is checked by now, and this reads no strides that may be NULL.
        overlap::check_all(op, device, unsafe { Args::new(words) })?;
    }
    Ok(explicit)
}

/// # Safety
/// `slot` is NULL or points to a value of the argument's type.
unsafe fn check_other(argument: &Argument, slot: u64, device: &Device) -> Result<bool> {
    if argument.access == Access::New {
        ensure!(slot == 0, "the slot of a new tensor must be 0");
        return Ok(true);
    }
    if slot == 0 {
        ensure!(argument.optional, "it is NULL");
        return Ok(true);
    }
    // SAFETY: the caller's promise.
    unsafe {
        match argument.type_ {
            Type::Group => drop(Group::from_handle(slot as *const _, "it")?),
            Type::String => drop(text(slot as *const _, "it")?),
            Type::Scalar => {
                let kind = read_struct(slot as *const opdock_scalar, "scalar")?.kind;
                ensure!((OPDOCK_SCALAR_INTEGER..=OPDOCK_SCALAR_COMPLEX).contains(&kind), "unknown scalar kind {kind}");
            }
            _ => return check_list(argument, read_struct(slot as *const opdock_list, "list")?, device),
        }
    }
    Ok(true)
}

/// # Safety
/// The list's items are NULL or `count` values of the argument's type.
unsafe fn check_list(argument: &Argument, list: opdock_list, device: &Device) -> Result<bool> {
    let opdock_list { count, items, .. } = list;
    ensure!((0..=MAX_LIST_ITEMS).contains(&count), "a list has 0 to {MAX_LIST_ITEMS} items, got {count}");
    let items = items.cast::<Option<&opdock_tensor>>();
    ensure!(count == 0 || (!items.is_null() && items.is_aligned()), "its {count} items are at {items:?}");
    let mut explicit = true;
    for index in (0..count as usize).take_while(|_| argument.type_ == Type::TensorList) {
        // SAFETY: the caller's promise.
        let tensor = unsafe { *items.add(index) }.ok_or_else(|| Error::invalid(format!("item {index} is NULL")))?;
        // SAFETY: the caller's promise.
        unsafe { Extent::of(tensor, Place::new(device, argument.host), argument.is_written()) }
            .map_err(|error| error.context(format_args!("item {index}")))?;
        explicit &= has_explicit_strides(tensor);
    }
    Ok(explicit)
}

/// Calls `run` with arguments whose tensors all have explicit strides. Only lists make this allocate.
///
/// # Safety
/// `words` has passed `check`.
#[inline(never)]
pub unsafe fn with_explicit_strides(op: &Op, words: &[u64], run: impl FnOnce(Args) -> Result) -> Result {
    // SAFETY: the caller's promise; strides are read only once they are explicit.
    unsafe {
        let args = Args::new(words);
        if op.schema.arguments.iter().any(|argument| argument.type_ == Type::TensorList) {
            let views: Vec<View> = args.tensors(&op.schema).map(|(_, tensor)| explicit_view(tensor.raw())).collect();
            return run(Replaced::new(&op.schema, args, views.iter().map(|view| &raw const *view.raw())).args());
        }
        let mut buffer = ArgsBuffer::new(args.slots(), op.args_size);
        let mut copies =
            [const { MaybeUninit::<(opdock_tensor, [i64; OPDOCK_MAX_DIMS as usize])>::uninit() }; MAX_ARGUMENTS];
        for (slot, copy) in op.plan.tensors.iter().zip(&mut copies) {
            let word = &mut buffer.0[1 + usize::from(slot.index)];
            if let Some(tensor) = (*word as *const opdock_tensor).as_ref().filter(|it| !has_explicit_strides(it)) {
                let (copy, strides) = copy.write((*tensor, Default::default()));
                row_major_strides(extent::shape(tensor), &mut strides[..tensor.ndim as usize]);
                copy.strides = strides.as_ptr();
                *word = &raw const *copy as u64;
            }
        }
        run(Args::new(buffer.words()))
    }
}

/// # Safety
/// `tensor` has passed `Extent::of`.
unsafe fn explicit_view(tensor: &opdock_tensor) -> View {
    // SAFETY: the caller's promise.
    unsafe {
        let strides = tensor.strides.as_ref().map(|_| std::slice::from_raw_parts(tensor.strides, tensor.ndim as usize));
        View::new(tensor.device, tensor.data, tensor.byte_offset, tensor.dtype, extent::shape(tensor), strides)
    }
}

/// Checks a writable tensor, on `device` or on the host, that is no argument of a call.
///
/// # Safety
/// `tensor` is NULL or a tensor whose memory outlives the view.
pub unsafe fn view(tensor: *const opdock_tensor, device: &Device) -> Result<View> {
    // SAFETY: the caller's promise.
    unsafe {
        let tensor = tensor.as_ref().ok_or_else(|| Error::invalid("the tensor is NULL"))?;
        Extent::of(tensor, Place::new(device, tensor.device.device_type == OPDOCK_LOCATION_HOST), true)?;
        Ok(explicit_view(tensor))
    }
}

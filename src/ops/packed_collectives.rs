//! Runs a collective that has strided tensors on contiguous copies of them.
//!
//! The collectives' validators refuse strided tensors, and only a refused call comes here. So a contiguous call pays
//! nothing for this, and no kernel or transport sees strides, as the header promises.

use crate::dispatch::{self, ValidCall};
use crate::runtime::Context;
use crate::schema::{Argument, Replaced, Value};
use opdock_sdk::abi::*;
use opdock_sdk::compose::{self, Array};
use opdock_sdk::ops::{AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter, SendReceive};
use opdock_sdk::{Call, DType, Direction, Error, Operator, Result, Tensor, View, strided, try_collect};
use std::ffi::CStr;

const COLLECTIVES: [&CStr; 7] = [
    AllReduce::NAME,
    Reduce::NAME,
    Broadcast::NAME,
    AllGather::NAME,
    ReduceScatter::NAME,
    AllToAll::NAME,
    SendReceive::NAME,
];

/// Up to this many runs of adjacent bytes are copied one by one, which needs no kernel.
const FEW_RUNS: usize = 16;

/// What a collective does with one of its tensors on this rank.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Read,
    Written,
    Ignored,
}

/// A tensor of the call, and the contiguous one that takes its place, if it needs one.
struct Operand<'a> {
    role: Role,
    original: &'a Tensor,
    packed: Option<(Array<'a>, View)>,
}

/// Gives `run` the call with contiguous tensors. A call that has none to replace fails with `refusal`.
#[cold]
pub fn run_packed(call: ValidCall, refusal: Error, run: impl FnOnce(ValidCall) -> Result) -> Result {
    if !COLLECTIVES.contains(&call.op.c_name.as_c_str()) {
        return Err(refusal);
    }
    let needs_packing = |argument, tensor: &Tensor| role(call, argument) != Role::Ignored && !tensor.is_contiguous();
    if !call.args.tensors().any(|(argument, tensor)| needs_packing(argument, tensor)) {
        return Err(refusal);
    }
    let raw_call = dispatch::raw_call(call.op.composite.get().expect("every collective has a composite"), call);
    // SAFETY: it describes a valid call, which is in progress until this function returns.
    let steps = unsafe { Call::from_raw(&raw_call) };

    let operands =
        call.args.tensors().map(|(argument, original)| Operand { role: role(call, argument), original, packed: None });
    let mut operands = try_collect(operands)?;
    for operand in operands.iter_mut().filter(|it| it.role != Role::Ignored && !it.original.is_contiguous()) {
        operand.packed = Some(scratch_like(steps, operand.original)?);
    }
    let replacements = operands.iter().map(|operand| match &operand.packed {
        Some((_, packed)) => &raw const *packed.raw(),
        None => &raw const *operand.original.raw(),
    });
    // SAFETY: each replacement is its original, or has its shape and dtype in memory that `operands` keeps.
    let replaced = unsafe { Replaced::new(&call.op.schema, call.args.slots(), replacements) };
    let packed_call = ValidCall { args: replaced.args(), ..call };
    dispatch::run_validators(packed_call)?;

    for operand in operands.iter().filter(|operand| operand.role == Role::Read) {
        if let Some((_, packed)) = &operand.packed {
            // SAFETY: the copy is scratch memory of this call.
            unsafe { copy(steps, packed, operand.original) }?;
        }
    }
    run(packed_call)?;
    for operand in operands.iter().filter(|operand| operand.role == Role::Written) {
        if let Some((_, packed)) = &operand.packed {
            // SAFETY: the schema lets the call write the original, which is apart from scratch memory.
            unsafe { copy(steps, operand.original, packed) }?;
        }
    }
    Ok(())
}

fn role(call: ValidCall, argument: &Argument) -> Role {
    if !argument.is_written() {
        return Role::Read;
    }
    let Some(root_index) = call.op.schema.arguments.iter().position(|other| other.name == "root") else {
        return Role::Written;
    };
    let rank = call.group().expect("a collective has a group").rank;
    let is_root = matches!(call.args.value(root_index), Value::I64(root) if root == rank as i64);
    let is_broadcast = *call.op.c_name == *Broadcast::NAME;
    match (is_broadcast, is_root) {
        (true, true) => Role::Read,
        (true, false) | (false, true) => Role::Written,
        (false, false) => Role::Ignored,
    }
}

/// Contiguous scratch memory with the shape and dtype of `tensor`. The view lives as long as the array.
fn scratch_like<'a>(call: &'a Call, tensor: &Tensor) -> Result<(Array<'a>, View)> {
    let memory = Array::scratch(call, tensor.dtype(), tensor.shape())?;
    // SAFETY: the view is of the whole array, which is kept beside it.
    let view = unsafe { View::new(call.location()?, memory.output().start(), tensor.dtype(), tensor.shape(), None) };
    Ok((memory, view))
}

/// Queues a copy of every bit of each element.
///
/// # Safety
/// Both have one shape and dtype, and are on the call's device and apart. The call may write `to`.
unsafe fn copy(call: &Call, to: &Tensor, from: &Tensor) -> Result {
    if strided::runs(to, from).nth(FEW_RUNS).is_some()
        && let Some(to_words) = as_integers(to)
        && let Some(from_words) = as_integers(from)
    {
        match compose::copy(call, &Array::of_output(&to_words), &Array::of(&from_words)) {
            // The device has no `map`, and fallback is forbidden. That does not stop a collective.
            Err(error) if error.status() == OPDOCK_STEP_REFUSED => {}
            outcome => return outcome,
        }
    }
    let context = Context::of(call);
    // SAFETY: a run lies within both tensors, whose memory is freed only in stream order.
    strided::runs(to, from).try_for_each(|run| unsafe { context.copy(run.transfer(to, from, Direction::OnDevice)) })
}

/// The same memory as integers that `map` takes, with another dimension if an element needs several.
/// Gives `None` if there is no room for that dimension.
fn as_integers(tensor: &Tensor) -> Option<View> {
    let divides_element = |word: &DType| tensor.element_size().is_multiple_of(word.size());
    let word = [DType::I64, DType::I32, DType::I16].into_iter().find(divides_element).unwrap_or(DType::U8);
    let per_element = (tensor.element_size() / word.size()) as i64;
    let mut shape = tensor.shape().to_vec();
    // The stride of a dimension of size 1 may be anything.
    let mut strides = Vec::from_iter(tensor.strides().iter().map(|stride| stride.wrapping_mul(per_element)));
    if per_element > 1 {
        shape.push(per_element);
        strides.push(1);
    }
    if shape.len() > OPDOCK_MAX_DIMS as usize {
        return None;
    }
    // SAFETY: it has exactly the tensor's bytes, and `copy` writes it only if the tensor may be written.
    Some(unsafe { View::new(tensor.raw().device, tensor.start(), word, &shape, Some(&strides)) })
}

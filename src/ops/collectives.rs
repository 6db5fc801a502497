//! The collective operators: what makes a call valid, and the composites that hand it to the group.
//!
//! The validators require contiguous tensors. `packed_collectives` makes such a call from one that has others.

use crate::ffi::Handle;
use crate::group::Group;
use crate::registry::Op;
use crate::runtime::Context;
use opdock_sdk::abi::*;
use opdock_sdk::ops::*;
use opdock_sdk::{Address, Call, Counts, DType, Error, IntegerList, Message, MessageDirection, Operation, Reducible};
use opdock_sdk::{Reduction, Registrar, Result, Tensor, ensure, ops, try_reserve};

/// The most sends, and the most receives, in a batch.
const MAX_MESSAGES: usize = 1 << 16;
const MAX_TAG: i64 = i32::MAX as i64;

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<ops::AllReduce>(validate_all_reduce)?;
    registrar.define::<ops::Reduce>(validate_reduce)?;
    registrar.define::<ops::Broadcast>(validate_broadcast)?;
    registrar.define::<ops::AllGather>(validate_all_gather)?;
    registrar.define::<ops::ReduceScatter>(validate_reduce_scatter)?;
    registrar.define::<ops::AllToAll>(validate_all_to_all)?;
    registrar.define::<ops::Barrier>(|_, _| Ok(()))?;
    registrar.define::<ops::SendReceive>(validate_send_receive)?;

    registrar.composite::<ops::AllReduce>(all_reduce)?;
    registrar.composite::<ops::Reduce>(reduce)?;
    registrar.composite::<ops::Broadcast>(broadcast)?;
    registrar.composite::<ops::AllGather>(all_gather)?;
    registrar.composite::<ops::ReduceScatter>(reduce_scatter)?;
    registrar.composite::<ops::AllToAll>(all_to_all)?;
    registrar.composite::<ops::Barrier>(|call, args| Group::from_validated(args.group).barrier(&Context::of(call)))?;
    registrar.composite::<ops::SendReceive>(send_receive)
}

/// The number of elements, with no loop for a flat tensor.
#[inline(always)]
fn length(tensor: &Tensor) -> usize {
    if let &[count] = tensor.shape() { count as usize } else { tensor.len() }
}

/// The number of elements of a tensor that must be contiguous.
#[inline(always)]
fn dense(name: &str, tensor: &Tensor) -> Result<usize> {
    match (tensor.shape(), tensor.strides()) {
        (&[count], [1]) => Ok(count as usize),
        _ => dense_of_any_shape(name, tensor),
    }
}

#[inline(never)]
fn dense_of_any_shape(name: &str, tensor: &Tensor) -> Result<usize> {
    ensure!(
        tensor.is_contiguous(),
        "argument '{name}': expected a contiguous tensor, got {tensor} with strides {:?}",
        tensor.strides()
    );
    Ok(tensor.len())
}

/// Requires `output` to be contiguous, with that many elements of the type of `input`.
#[inline(always)]
fn expect_output(output: &Tensor, input: &Tensor, elements: usize) -> Result {
    if dense("output", output)? == elements && output.raw().dtype == input.raw().dtype {
        return Ok(());
    }
    Err(wrong_output(output, input.dtype(), elements))
}

#[cold]
fn wrong_output(output: &Tensor, dtype: DType, elements: usize) -> Error {
    Error::invalid(format!("argument 'output': expected {elements} elements of {dtype}, got {output}"))
}

/// The value of the argument `reduction`.
#[inline(always)]
fn parse_reduction(raw: i64) -> Result<Reduction> {
    Reduction::try_from(raw).map_err(|error| error.context("argument 'reduction'"))
}

#[inline(always)]
fn expect_reduction(raw: i64, input: &Tensor) -> Result {
    let reduction = parse_reduction(raw)?;
    if Reducible::new(input.dtype()).is_some_and(|element| reduction.is_defined_for(element)) {
        return Ok(());
    }
    Err(undefined_reduction(reduction, input))
}

#[cold]
fn undefined_reduction(reduction: Reduction, input: &Tensor) -> Error {
    let wanted = match reduction {
        Reduction::Sum | Reduction::Product | Reduction::Min | Reduction::Max => {
            "f16, bf16, f32, f64, i8, u8, i32, i64 or bool"
        }
        Reduction::Average => "f16, bf16, f32 or f64",
        Reduction::And | Reduction::Or | Reduction::Xor => "i8, u8, i32, i64 or bool",
    };
    Error::invalid(format!("argument 'input': reduction '{reduction}' takes {wanted}, got {}", input.dtype()))
}

#[inline]
fn expect_rank(name: &str, rank: i64, group: &Group) -> Result {
    ensure!(
        (0..group.size as i64).contains(&rank),
        "argument '{name}': expected a rank from 0 to {}, got {rank}",
        group.size - 1
    );
    Ok(())
}

/// The sum of a list that has one count for each rank.
fn total(name: &str, counts: &IntegerList, group: &Group) -> Result<usize> {
    ensure!(counts.len() == group.size, "argument '{name}': expected {} counts, got {}", group.size, counts.len());
    let mut sum: usize = 0;
    for (rank, &count) in counts.iter().enumerate() {
        let next = usize::try_from(count).ok().and_then(|count| sum.checked_add(count));
        sum =
            next.ok_or_else(|| Error::invalid(format!("argument '{name}': rank {rank} cannot have {count} elements")))?;
    }
    Ok(sum)
}

/// Requires `part` to lie outside `whole`, or exactly `skipped` elements into it.
#[inline]
fn expect_apart_or_in_place(call: &Call, part: &Tensor, whole: &Tensor, skipped: usize) -> Result {
    let element = part.element_size();
    let part_start = part.address::<u8>() as usize;
    let part_end = part_start + length(part) * element;
    let whole_start = whole.address::<u8>() as usize;
    let whole_end = whole_start + length(whole) * element;
    let apart = part_start.max(whole_start) >= part_end.min(whole_end);
    let in_place = part_start == whole_start + skipped * element;
    // Where bases are handles, the sums above say nothing of two different ones.
    let distinct_handles = || part.raw().data != whole.raw().data && !Context::of(call).device.has_flat_addresses();
    ensure!(
        apart || in_place || distinct_handles(),
        "arguments 'input' and 'output' overlap, but not at this rank's part, which starts at element {skipped}"
    );
    Ok(())
}

fn validate_all_reduce(_: &Call, args: &opdock_all_reduce_args) -> Result {
    expect_reduction(args.reduction, args.input)?;
    expect_output(args.output, args.input, dense("input", args.input)?)
}

fn validate_reduce(_: &Call, args: &opdock_reduce_args) -> Result {
    let group = Group::from_validated(args.group);
    expect_reduction(args.reduction, args.input)?;
    expect_rank("root", args.root, group)?;
    let elements = dense("input", args.input)?;
    if args.root != group.rank as i64 {
        return Ok(());
    }
    let output = args.output.ok_or_else(|| Error::invalid("argument 'output': it is NULL on the root"))?;
    expect_output(output, args.input, elements)
}

fn validate_broadcast(_: &Call, args: &opdock_broadcast_args) -> Result {
    dense("data", args.data)?;
    expect_rank("root", args.root, Group::from_validated(args.group))
}

fn validate_all_gather(call: &Call, args: &opdock_all_gather_args) -> Result {
    let group = Group::from_validated(args.group);
    let own = dense("input", args.input)?;
    let (before, all) = match args.counts {
        None => (own.saturating_mul(group.rank), own.saturating_mul(group.size)),
        Some(counts) => {
            let all = total("counts", counts, group)?;
            ensure!(
                counts[group.rank] as usize == own,
                "argument 'input': expected the {} elements of counts[{}], got {}",
                counts[group.rank],
                group.rank,
                args.input
            );
            (counts[..group.rank].iter().map(|&count| count as usize).sum(), all)
        }
    };
    expect_output(args.output, args.input, all)?;
    expect_apart_or_in_place(call, args.input, args.output, before)
}

/// The elements in each rank's equal part of `input`.
#[inline]
fn equal_part(input: &Tensor, group: &Group) -> Result<usize> {
    let elements = dense("input", input)?;
    ensure!(
        elements.is_multiple_of(group.size),
        "argument 'input': expected equal parts for {} ranks, got {input}",
        group.size
    );
    Ok(elements / group.size)
}

fn validate_reduce_scatter(call: &Call, args: &opdock_reduce_scatter_args) -> Result {
    let group = Group::from_validated(args.group);
    expect_reduction(args.reduction, args.input)?;
    let part = equal_part(args.input, group)?;
    expect_output(args.output, args.input, part)?;
    expect_apart_or_in_place(call, args.output, args.input, part * group.rank)
}

fn validate_all_to_all(_: &Call, args: &opdock_all_to_all_args) -> Result {
    let group = Group::from_validated(args.group);
    let input = args.input;
    let received = match (args.send_counts, args.receive_counts) {
        (None, None) => equal_part(input, group)? * group.size,
        (Some(sends), Some(receives)) => {
            let sent = total("send_counts", sends, group)?;
            let received = total("receive_counts", receives, group)?;
            ensure!(
                dense("input", input)? == sent,
                "argument 'input': expected the {sent} elements of send_counts, got {input}"
            );
            let (to_self, from_self) = (sends[group.rank], receives[group.rank]);
            ensure!(to_self == from_self, "this rank sends itself {to_self} elements, but receives {from_self}");
            received
        }
        (Some(_), None) | (None, Some(_)) => {
            return Err(Error::invalid("give both 'send_counts' and 'receive_counts', or neither"));
        }
    };
    expect_output(args.output, input, received)
}

/// The sends or the receives of a batch.
struct Side<'a> {
    direction: MessageDirection,
    tensors: &'a [&'a Tensor],
    peers: &'a [i64],
    tags: Option<&'a [i64]>,
}

impl<'a> Side<'a> {
    fn both(args: &opdock_send_receive_args<'a>) -> [Self; 2] {
        let sends = Self {
            direction: MessageDirection::Send,
            tensors: args.sends.map_or(&[], |list| list.items()),
            peers: args.send_peers.map_or(&[], IntegerList::items),
            tags: args.send_tags.map(IntegerList::items),
        };
        let receives = Self {
            direction: MessageDirection::Receive,
            tensors: args.receives.map_or(&[], |list| list.tensors()),
            peers: args.receive_peers.map_or(&[], IntegerList::items),
            tags: args.receive_tags.map(IntegerList::items),
        };
        [sends, receives]
    }

    fn tag(&self, index: usize) -> i64 {
        self.tags.map_or(0, |tags| tags[index])
    }

    fn validate(&self, group: &Group) -> Result {
        let name = self.direction.name();
        let count = self.tensors.len();
        ensure!(count <= MAX_MESSAGES, "argument '{name}s': expected at most {MAX_MESSAGES} tensors, got {count}");
        let peer_count = self.peers.len();
        ensure!(peer_count == count, "argument '{name}_peers': expected {count} ranks, got {peer_count}");
        let tag_count = self.tags.map_or(count, <[_]>::len);
        ensure!(tag_count == count, "argument '{name}_tags': expected {count} tags, got {tag_count}");
        for (index, (tensor, &peer)) in self.tensors.iter().zip(self.peers).enumerate() {
            let tag = self.tag(index);
            ensure!((0..=MAX_TAG).contains(&tag), "argument '{name}_tags': expected 0 to {MAX_TAG}, got {tag}");
            let checked = dense("tensor", tensor).and(expect_rank("peer", peer, group));
            checked.map_err(|error| error.context(format_args!("{name} {index}")))?;
        }
        Ok(())
    }
}

fn validate_send_receive(_: &Call, args: &opdock_send_receive_args) -> Result {
    Side::both(args).iter().try_for_each(|side| side.validate(Group::from_validated(args.group)))
}

#[inline(always)]
fn op_of(call: &Call) -> Option<&Op> {
    // SAFETY: dispatch passes the handle of the operator that it runs.
    unsafe { call.raw().op.as_ref() }.map(Op::from_validated)
}

/// Hands a validated call to its group.
#[inline(always)]
fn run(call: &Call, group: &opdock_group, operation: Operation, input: &Tensor, output: Address) -> Result {
    let raw = operation.to_raw(input.raw().dtype, input.start(), output);
    // SAFETY: the validator found the tensors to be on the call's device, and to have the sizes that `operation` needs.
    unsafe { Group::from_validated(group).collective(op_of(call), &Context::of(call), &raw) }
}

fn all_reduce(call: &Call, args: &opdock_all_reduce_args) -> Result {
    let operation = Operation::AllReduce { count: length(args.input), reduction: parse_reduction(args.reduction)? };
    run(call, args.group, operation, args.input, args.output.start())
}

fn reduce(call: &Call, args: &opdock_reduce_args) -> Result {
    let root = args.root as usize;
    let output = match args.output {
        Some(output) if root == Group::from_validated(args.group).rank => output.start(),
        _ => Address::NULL,
    };
    let operation = Operation::Reduce { count: length(args.input), reduction: parse_reduction(args.reduction)?, root };
    run(call, args.group, operation, args.input, output)
}

fn broadcast(call: &Call, args: &opdock_broadcast_args) -> Result {
    let operation = Operation::Broadcast { count: length(args.data), root: args.root as usize };
    run(call, args.group, operation, args.data, args.data.start())
}

fn all_gather(call: &Call, args: &opdock_all_gather_args) -> Result {
    let counts = match args.counts {
        Some(counts) => Counts::Uneven(counts),
        None => Counts::Even(length(args.input)),
    };
    run(call, args.group, Operation::AllGather { counts }, args.input, args.output.start())
}

fn reduce_scatter(call: &Call, args: &opdock_reduce_scatter_args) -> Result {
    let operation =
        Operation::ReduceScatter { count: length(args.output), reduction: parse_reduction(args.reduction)? };
    run(call, args.group, operation, args.input, args.output.start())
}

fn all_to_all(call: &Call, args: &opdock_all_to_all_args) -> Result {
    let operation = match args.send_counts.zip(args.receive_counts) {
        Some((sent, received)) => {
            Operation::AllToAll { sent: Counts::Uneven(sent), received: Counts::Uneven(received) }
        }
        None => {
            let each = Counts::Even(length(args.input) / Group::from_validated(args.group).size);
            Operation::AllToAll { sent: each, received: each }
        }
    };
    run(call, args.group, operation, args.input, args.output.start())
}

fn send_receive(call: &Call, args: &opdock_send_receive_args) -> Result {
    let mut messages = Vec::new();
    for side in Side::both(args) {
        try_reserve(&mut messages, side.tensors.len())?;
        for (index, (tensor, &peer)) in side.tensors.iter().zip(side.peers).enumerate() {
            // SAFETY: validation found the tensor contiguous, apart from any receive and on the call's device, and the
            // peer in the group, which serves one call at a time.
            messages.push(unsafe { Message::new(side.direction, tensor, peer as usize, side.tag(index)) });
        }
    }
    Group::from_validated(args.group).send_receive(op_of(call), &Context::of(call), &messages)
}

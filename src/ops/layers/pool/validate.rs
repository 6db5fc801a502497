//! What makes a call of a pool or of its gradient valid.

use crate::ops::expect::{exactly, known_flags};
use crate::ops::layers::window::{Axis, check_list, spatial_sizes};
use opdock_sdk::ops::*;
use opdock_sdk::{DType, Error, IntegerList, Result, Tensor, ensure};

/// Each function here gives the spatial dimensions of a valid call.
pub enum Placement {
    Regular(Vec<Axis>),
    /// The tensors' sizes say all.
    Adaptive,
}

/// A tensor, and the name of its argument.
type Named<'a> = (&'static str, &'a Tensor);

/// The window, stride and padding, and for a maximum the dilation.
type Lists<'a> = [Option<&'a IntegerList<'a>>];

const LIST_NAMES: [&str; 4] = ["window", "stride", "padding", "dilation"];

const MAX_FLAGS: i64 = OPDOCK_POOL_CEIL | OPDOCK_POOL_ADAPTIVE;
const AVERAGE_FLAGS: i64 = MAX_FLAGS | OPDOCK_POOL_COUNT_PADDING;

pub fn max(args: &opdock_max_pool_args) -> Result<Placement> {
    known_flags(args.flags, MAX_FLAGS)?;
    let lists = [args.window, args.stride, args.padding, args.dilation];
    let windows = windows(("input", args.input), ("output", args.output), &lists, args.flags)?;
    exactly("positions", args.positions, DType::I64, args.output.shape())?;
    Ok(windows)
}

pub fn max_backward(args: &opdock_max_pool_backward_args) -> Result<Placement> {
    known_flags(args.flags, MAX_FLAGS)?;
    let lists = [args.window, args.stride, args.padding, args.dilation];
    let windows = windows(("grad_input", args.grad_input), ("grad_output", args.grad_output), &lists, args.flags)?;
    exactly("positions", args.positions, DType::I64, args.grad_output.shape())?;
    Ok(windows)
}

pub fn average(args: &opdock_average_pool_args) -> Result<Placement> {
    known_flags(args.flags, AVERAGE_FLAGS)?;
    windows(("input", args.input), ("output", args.output), &[args.window, args.stride, args.padding], args.flags)
}

pub fn average_backward(args: &opdock_average_pool_backward_args) -> Result<Placement> {
    known_flags(args.flags, AVERAGE_FLAGS)?;
    let lists = [args.window, args.stride, args.padding];
    windows(("grad_input", args.grad_input), ("grad_output", args.grad_output), &lists, args.flags)
}

fn windows((name, input): Named, output: Named, lists: &Lists, flags: i64) -> Result<Placement> {
    let sizes = spatial_sizes(name, input)?;
    ensure!(!sizes.contains(&0), "argument '{name}': a spatial dimension of {input} is empty");
    if flags & OPDOCK_POOL_ADAPTIVE != 0 {
        check_adaptive(input, output, lists, flags)?;
        return Ok(Placement::Adaptive);
    }
    let mut values = [&[1, 1, 1][..]; 4];
    for ((values, list), name) in values.iter_mut().zip(lists).zip(LIST_NAMES) {
        let is_null = || Error::invalid(format!("argument '{name}': it is NULL, but the pool is not adaptive"));
        *values = list.ok_or_else(is_null)?;
        check_list(name, values, sizes.len(), i64::from(name != "padding"))?;
    }
    let mut axes = Vec::with_capacity(sizes.len());
    let mut shape = input.shape()[..2].to_vec();
    for (dim, &size) in sizes.iter().enumerate() {
        let [taps, stride, padding, dilation] = values.map(|values| values[dim]);
        let axis = Axis { size, count: 0, taps, stride, padding, dilation };
        ensure!(padding <= taps / 2, "argument 'padding': {padding} is more than half of the window, {taps}");
        let count = window_count(&axis, flags & OPDOCK_POOL_CEIL != 0);
        ensure!(count > 0, "argument 'window': it spans {} positions, too many for {input}", axis.span());
        axes.push(Axis { count, ..axis });
        shape.push(count);
    }
    exactly(output.0, output.1, input.dtype(), &shape)?;
    Ok(Placement::Regular(axes))
}

fn window_count(axis: &Axis, rounds_up: bool) -> i64 {
    let room = axis.size.saturating_add(2 * axis.padding) - axis.span();
    let last = room.div_euclid(axis.stride);
    let has_remainder = room.rem_euclid(axis.stride) != 0;
    let next_starts_inside = (last + 1).saturating_mul(axis.stride) < axis.size.saturating_add(axis.padding);
    last + 1 + i64::from(rounds_up && has_remainder && next_starts_inside)
}

fn check_adaptive(input: &Tensor, (name, output): Named, lists: &Lists, flags: i64) -> Result {
    ensure!(flags == OPDOCK_POOL_ADAPTIVE, "argument 'flags': an adaptive pool takes no other flag, got {flags:#x}");
    for (list, name) in lists.iter().zip(LIST_NAMES) {
        ensure!(list.is_none(), "argument '{name}': it must be NULL for an adaptive pool");
    }
    let (from, to) = (input.shape(), output.shape());
    ensure!(
        output.dtype() == input.dtype() && to.len() == from.len() && to[..2] == from[..2],
        "argument '{name}': expected the dtype, batch, channels and number of dimensions of {input}, got {output}"
    );
    let is_countable =
        from.iter().zip(to).skip(2).all(|(size, count)| size.checked_mul(*count).is_some_and(|it| it < 1 << 62));
    ensure!(is_countable, "argument '{name}': the bounds of the windows of {output} in {input} would overflow");
    Ok(())
}

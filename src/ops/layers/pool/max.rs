//! The maximum pool.

use super::ranges::Ranges;
use super::reader::{Places, Reader, SPATIAL, Windows};
use super::validate;
use opdock_sdk::compose::{Array, Combine, Dims, Pass};
use opdock_sdk::ops::opdock_max_pool_args;
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, Result, row_major_strides};

pub fn forward(call: &Call, args: &opdock_max_pool_args) -> Result {
    if args.output.is_empty() {
        return Ok(());
    }
    let ranges = Ranges::of_pool(&validate::max(args)?, args.input.shape(), args.output.shape());
    let mut reader = Reader::new(call, Array::of(args.input), ranges, Combine::Max);
    let output = Array::of_output(args.output);
    let sizes = &args.input.shape()[SPATIAL..];
    let mut pitches = Dims::from(sizes);
    row_major_strides(sizes, &mut pitches);
    let pitches = Vec::from_iter(pitches.iter().copied().enumerate());
    for tile in reader.tiles(&output, 0)? {
        let windows = reader.read(&tile)?;
        let output = windows.per_window(&tile.of(&output));
        let pass = Pass::new(call);
        pass.store(&output, pass.load(&windows.values));
        pass.reduce(Combine::Max, &windows.tap_dims())?;
        if let Some(positions) = args.positions {
            locate(call, &windows, &pitches, &output, &windows.per_window(&tile.of(&Array::of_output(positions))))?;
        }
    }
    Ok(())
}

/// Finds where each result came from. `pitches` has each spatial dimension, and its step in a position.
fn locate<'a>(
    call: &'a Call,
    windows: &Windows<'a>,
    pitches: &[(usize, i64)],
    greatest: &Array<'a>,
    positions: &Array<'a>,
) -> Result {
    // Ranks the last NaN highest, and then the first element that equals the result.
    let pass = Pass::new(call);
    let (value, position) = (pass.load(&windows.values), windows.weighted_coordinates(&pass, pitches));
    pass.store(
        positions,
        value.is_nan().select(position, value.equal(pass.load(greatest)).select(!position, i64::MIN)),
    );
    pass.reduce(Combine::Max, &windows.tap_dims())?;

    // Padding ties with a result of -infinity, so there the rank says nothing.
    let pass = Pass::new(call);
    let rank = pass.load(positions);
    let ranked = rank.less(0).select(!rank, rank);
    let position = match first_inside(&pass, windows, pitches) {
        Some(first) => pass.load(greatest).equal(f64::NEG_INFINITY).select(first, ranked),
        None => ranked,
    };
    pass.store(positions, position);
    pass.map()
}

/// The position of a window's first tap that is not padding, or -1. `None` if the windows never have padding.
fn first_inside<'p, 'a>(pass: &'p Pass<'a>, windows: &Windows<'a>, pitches: &[(usize, i64)]) -> Option<Expr<'p>> {
    let Places::Strided(axes) = &windows.places else { return None };
    let integer = |value| pass.integer(Number::I64, value);
    let is_dilated = axes.iter().any(|axis| axis.dilation > 1);
    let mut position = pass.constant(Number::I64, 0);
    let mut exists = pass.constant(Number::Bool, 1);
    for (axis, &(dim, pitch)) in axes.iter().zip(pitches) {
        let start = windows.weighted_coordinates(pass, &[(dim, 1)]);
        let mut first = start.maximum(0);
        if is_dilated {
            let dilation = integer(axis.dilation);
            first = start.less(0).select((start % dilation + dilation) % dilation, start);
            exists = exists & first.less(integer(axis.size));
        }
        position = position + first * integer(pitch);
    }
    Some(if is_dilated { exists.select(position, -1) } else { position })
}

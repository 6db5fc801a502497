//! Chooses the kernel for a tile's dtype, orientation and form.

use super::bounds::{Orientation, Tile};
use super::channel::{Affine, Sums};
use super::form::{Form, FormOf};
use super::widen::Widened;
use super::{columns, planes};
use crate::simd::{self, Element, Kernel, Simd};
use half::{bf16, f16};
use opdock_sdk::Float;
use std::marker::PhantomData;

/// Adds the tile to `sums`, which covers its channels.
///
/// # Safety
/// The input is readable, and lies as the orientation says. Going backward so does the gradient, and if fused the mask.
pub unsafe fn reduce(tile: &Tile, sums: &mut [Sums]) {
    let Some(widened) = Widened::of(tile) else { return run(tile, Pass::Reduce(sums)) };
    let mut columns = widened.spread_centers(sums);
    run(&widened.tile, Pass::Reduce(&mut columns));
    widened.add_columns(&columns, sums);
    if let Some(rest) = &widened.rest {
        run(rest, Pass::Reduce(sums));
    }
}

/// Writes the tile's outputs from `affines`, which covers its channels.
///
/// # Safety
/// As for [`reduce`], for every operand, and the outputs are writable. Each is apart from each of the others, or is the
/// same as an input. Only a fused backward pass may lack the first output.
pub unsafe fn map(tile: &Tile, affines: &[Affine]) {
    let Some(widened) = Widened::of(tile) else { return run(tile, Pass::Map(affines)) };
    run(&widened.tile, Pass::Map(&widened.spread_affines(affines)));
    if let Some(rest) = &widened.rest {
        run(rest, Pass::Map(affines));
    }
}

enum Pass<'a> {
    Reduce(&'a mut [Sums]),
    Map(&'a [Affine]),
}

/// The tile keeps the promises of [`reduce`] or [`map`].
fn run(tile: &Tile, pass: Pass) {
    assert!(tile.channels <= tile.orientation.max_channels());
    match tile.dtype {
        Float::F16 => run_typed::<f16, Chosen>(tile, pass),
        Float::BF16 => run_typed::<bf16, Chosen>(tile, pass),
        Float::F32 => run_typed::<f32, Chosen>(tile, pass),
        Float::F64 => run_typed::<f64, Chosen>(tile, pass),
    }
}

/// Gives a kernel its instruction set.
trait Launcher {
    fn launch(kernel: impl Kernel<Output = ()>);
}

/// The instruction set of this process.
struct Chosen;

impl Launcher for Chosen {
    fn launch(kernel: impl Kernel<Output = ()>) {
        simd::run(kernel);
    }
}

fn run_typed<T: Element, L: Launcher>(tile: &Tile, pass: Pass) {
    match (pass, tile.is_backward, tile.is_fused) {
        (Pass::Reduce(sums), false, _) => L::launch(Reduce::<T, false, false>(tile, sums, PhantomData)),
        (Pass::Reduce(sums), true, false) => L::launch(Reduce::<T, true, false>(tile, sums, PhantomData)),
        (Pass::Reduce(sums), true, true) => L::launch(Reduce::<T, true, true>(tile, sums, PhantomData)),
        (Pass::Map(affines), false, false) => L::launch(Map::<T, false, false>(tile, affines, PhantomData)),
        (Pass::Map(affines), false, true) => L::launch(Map::<T, false, true>(tile, affines, PhantomData)),
        (Pass::Map(affines), true, false) => L::launch(Map::<T, true, false>(tile, affines, PhantomData)),
        (Pass::Map(affines), true, true) => L::launch(Map::<T, true, true>(tile, affines, PhantomData)),
    }
}

struct Reduce<'a, T, const BACKWARD: bool, const FUSED: bool>(&'a Tile, &'a mut [Sums], PhantomData<T>);

impl<T: Element, const BACKWARD: bool, const FUSED: bool> Kernel for Reduce<'_, T, BACKWARD, FUSED> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        // A copy, which the compiler knows that no store changes.
        let (tile, sums) = (&{ *self.0 }, self.1);
        // SAFETY: the promise made to `reduce`.
        unsafe {
            match tile.orientation {
                Orientation::Planes => planes::reduce::<FormOf<T, S, BACKWARD, FUSED, true>>(tile, sums),
                Orientation::Columns => columns::reduce::<FormOf<T, S, BACKWARD, FUSED, true>>(tile, sums),
            }
        }
    }
}

struct Map<'a, T, const BACKWARD: bool, const FUSED: bool>(&'a Tile, &'a [Affine], PhantomData<T>);

impl<T: Element, const BACKWARD: bool, const FUSED: bool> Kernel for Map<'_, T, BACKWARD, FUSED> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self) {
        // As in `Reduce`.
        let (tile, affines) = (&{ *self.0 }, self.1);
        let is_zero = |affine: &Affine| affine.center.0.iter().fold(true, |all, &center| all & (center == 0.0));
        // SAFETY: the promise made to `map`, and the streaming is finished below.
        unsafe {
            if const { size_of::<T>() == 2 && !FUSED } && affines.iter().all(is_zero) {
                map_as::<FormOf<T, S, BACKWARD, FUSED, false>>(tile, affines);
            } else {
                map_as::<FormOf<T, S, BACKWARD, FUSED, true>>(tile, affines);
            }
        }
        if tile.bypass_cache {
            simd::finish_streaming();
        }
    }
}

/// # Safety
/// As for [`map`], and the thread finishes the streaming afterwards.
#[inline(always)]
unsafe fn map_as<F: Form>(tile: &Tile, affines: &[Affine]) {
    // SAFETY: the caller's promise.
    unsafe {
        match tile.orientation {
            Orientation::Planes => planes::map::<F>(tile, affines),
            Orientation::Columns => columns::map::<F>(tile, affines),
        }
    }
}

#[cfg(test)]
mod tests;

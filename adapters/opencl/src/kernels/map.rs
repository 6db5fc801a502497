//! `map`: chooses the tiles of kernels/map.cl.

use super::grid::{Attempt, Shares, with_largest_group};
use super::nest::{Launch, Nest, Order};
use super::source::{LANES, Source, type_name};
use super::target::Target;
use crate::settings::Style;
use opdock_sdk::ops::opdock_map_args;
use opdock_sdk::{Call, Result};

/// The elements of a CPU's tile: enough that finding it costs nothing.
const CPU_TILE: u64 = 1 << 14;
/// Where lanes are strided, the lines of a row this wide are still in the cache for the next row.
const STRIDED_WIDTH: u64 = 256;
/// A smaller transposition would never repay the compilation of its kernel.
const LEAST_TRANSPOSED: u64 = 1 << 14;
/// On a GPU, a tile this wide reads and writes whole lines in both of its dimensions.
const GPU_SQUARE_WIDTH: u64 = 16;

struct Tiles {
    /// The nest's dimensions that they lie in.
    dims: [usize; 2],
    size: [u64; 2],
    /// Has the bit of each input that is read in squares.
    transposed: u32,
}

pub fn map(call: &Call, args: &opdock_map_args) -> Result {
    let target = Target::of(call)?;
    target.check_f64(args.program.uses_f64())?;
    let nest = Nest::new(args, args.outputs[0].shape(), None);
    with_largest_group(target.properties, |group| launch(&target, &nest, group))
}

fn launch(target: &Target, nest: &Nest, group: usize) -> Result<Attempt> {
    let Tiles { dims, size, transposed } = match target.properties.style {
        Style::Cpu => cpu_tiles(nest),
        Style::Gpu => gpu_tiles(nest, group as u64),
    };
    let [across, down] = [0, 1].map(|side| nest.size(dims[side]).div_ceil(size[side]));
    let outer = (0..nest.shape.len()).rev().filter(|dim| !dims.contains(dim));
    let tiles = across * down * outer.clone().map(|dim| nest.size(dim)).product::<u64>();
    let shares = Shares::for_device(target.properties, tiles, nest.work());
    let launch = Launch {
        kernel: "map",
        variant: transposed,
        order: Order::new(dims[0], dims[1], outer),
        plan: &[size[0], size[1], across, down, tiles, shares.each],
        groups: [shares.groups, 1],
        group,
    };
    // SAFETY: the tiles cover the nest, and the kernel cuts those at its edges.
    unsafe { nest.launch(target, launch, |source| append_kernel(source, nest, transposed)) }
}

/// The last dimension and the one before it.
fn innermost(nest: &Nest) -> [usize; 2] {
    let last = nest.shape.len() - 1;
    [last, last.checked_sub(1).unwrap_or(Order::ABSENT)]
}

/// A dimension in which some input is contiguous although it is not in the last, and the bits of all such inputs.
fn transposition(nest: &Nest) -> Option<(usize, u32)> {
    let last = nest.shape.len() - 1;
    let strided = nest.inputs().iter().enumerate().filter(|(_, input)| input.steps[last].unsigned_abs() > 1);
    let is_long = |dim: usize| nest.size(dim) >= LANES as u64 / 2;
    let dim = strided.clone().find_map(|(_, input)| (0..last).find(|&dim| input.steps[dim] == 1 && is_long(dim)))?;
    let inputs = strided.filter(|(_, input)| input.steps[dim] == 1).map(|(slot, _)| 1 << slot).sum();
    is_long(last).then_some((dim, inputs))
}

/// The width and height of a tile, such that the buffers of these transposed inputs all stay in the second cache.
fn transposed_tile(inputs: u32) -> [u64; 2] {
    [1024 / u64::from(inputs.count_ones().next_power_of_two()), 64]
}

fn cpu_tiles(nest: &Nest) -> Tiles {
    let [last, before] = innermost(nest);
    if let Some((dim, transposed)) = transposition(nest)
        && nest.count(0..last + 1) >= LEAST_TRANSPOSED
    {
        return Tiles { dims: [last, dim], size: transposed_tile(transposed), transposed };
    }
    let mut along = last;
    if nest.size(last) < LANES as u64 && last > 0 {
        let cost = |&dim: &usize| nest.cost_along(dim, nest.tensors(), nest.operands.len() as f32);
        along = (0..=last).rev().min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(last);
    }
    let (dims, widest) = if along == last { ([last, before], CPU_TILE) } else { ([along, last], STRIDED_WIDTH) };
    let width = nest.size(along).min(widest);
    Tiles { dims, size: [width, CPU_TILE / width], transposed: 0 }
}

fn gpu_tiles(nest: &Nest, group: u64) -> Tiles {
    let [last, before] = innermost(nest);
    let (second, widest) = transposition(nest).map_or((before, group), |(dim, _)| (dim, GPU_SQUARE_WIDTH.min(group)));
    let width = nest.size(last).next_power_of_two().min(widest);
    Tiles { dims: [last, second], size: [width, group / width], transposed: 0 }
}

fn append_kernel(source: &mut Source, nest: &Nest, transposed: u32) {
    if transposed != 0 {
        let mut squares = String::new();
        for load in nest.program.instructions().take(nest.inputs().len()) {
            let is_transposed = transposed >> load.slot & 1 == 1;
            source
                .define(format!("LOAD_{}", load.slot), if is_transposed { "LOAD_TRANSPOSED" } else { "LOAD_DIRECTLY" });
            if is_transposed {
                squares += &format!("X({}, {}) ", load.slot, type_name(load.element));
            }
        }
        source.define("EACH_TRANSPOSED(X)", squares);
        let [width, height] = transposed_tile(transposed);
        source.define("MOST_WIDTH", width);
        source.define("MOST_HEIGHT", height);
    }
    source.append(include_str!("../../kernels/map.cl"));
}

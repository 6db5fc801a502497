//! `matmul`. Sizes and steps are arguments, so each kernel is compiled once for a pair of dtypes.

mod plan;
mod product;

use super::grid::{Attempt, Shares, item_for_each, slices, with_largest_group};
use super::source::{LANES, Source, type_name};
use super::target::Target;
use crate::runtime::{Argument, Grid, Kernel, Key};
use crate::settings::Style;
use opdock_sdk::ops::opdock_matmul_args;
use opdock_sdk::program::{Element, Number};
use opdock_sdk::{Call, Error, Native, Result, Scratch};
use plan::*;
use product::{Operand, Product};
use std::ptr::null_mut;

/// Of the kernel's `Product`.
const WORDS: usize = 37;
/// With its five buffers. Only a device of the embedded profile may take less.
const ARGUMENT_BYTES: usize = (5 + WORDS) * size_of::<i64>();

/// What a kernel is compiled for.
#[derive(Clone, Copy)]
struct Launcher<'a> {
    target: Target<'a>,
    factors: Element,
    result: Element,
}

/// The blocks of the output, as one launch is told of them.
struct Blocks {
    count: u64,
    in_each_group: u64,
    /// The number of the launch's first group, since a call with much work is cut into several.
    first_group: u64,
}

pub fn matmul(call: &Call, args: &opdock_matmul_args) -> Result {
    let target = Target::of(call)?;
    let launcher = Launcher { target, factors: Element::of(args.a), result: Element::of(args.output) };
    target.check_f64(launcher.factors == Element::F64)?;
    if target.properties.argument_bytes < ARGUMENT_BYTES {
        return Err(Error::unsupported(format!("the device takes less than {ARGUMENT_BYTES} bytes of arguments")));
    }
    with_largest_group(target.properties, |group| launcher.attempt(Product::of(args), group))
}

impl Launcher<'_> {
    fn attempt(&self, product: Product, group: usize) -> Result<Attempt> {
        let properties = self.target.properties;
        let number = self.factors.widened();
        let units = properties.compute_units as u64;
        let plan = match properties.style {
            Style::Cpu => {
                // Of the processors with 32 vector registers, only those with AVX-512 can be told from here.
                let bytes = properties.vector_bytes as u64;
                Plan::for_cpu(product, units, bytes / number.size() as u64, bytes >= 64)
            }
            Style::Gpu => Plan::for_gpu(product, units, group as u64),
        };
        if let Method::Tiled { .. } = plan.method {
            let slices_bytes = SLICE * (plan.block_rows + 1 + plan.block_columns + 1) * number.size() as u64;
            if let Some(refusal) = Attempt::refuse_local(properties, slices_bytes, group) {
                return Ok(refusal);
            }
        }
        if plan.parts() == 1 {
            // SAFETY: the plan is of the call's tensors.
            return unsafe { self.multiply(&plan) };
        }
        let sums = self.target.call.scratch((plan.parts() * product.elements()) as usize * number.size())?;
        let parts = Plan { product: plan.product.summed_into(sums.base()), ..plan };
        // SAFETY: the scratch has a matrix of the widened type for each part.
        unsafe {
            let attempt = Launcher { result: number.into(), ..*self }.multiply(&parts)?;
            if let Attempt::Launched = attempt {
                self.add_parts(&plan, sums.base())?;
            }
            Ok(attempt)
        }
    }

    /// Launches the plan's kernel, in as many slices as its work needs.
    ///
    /// # Safety
    /// The plan's operands lie in live buffers with this launcher's types.
    unsafe fn multiply(&self, plan: &Plan) -> Result<Attempt> {
        let kernel = self.kernel(plan.method)?;
        let blocks = plan.blocks() * plan.parts();
        let shares = Shares::new(blocks, plan.groups);
        let (group, scratch) = match plan.method {
            Method::Tiled { side, .. } => ((side * side) as usize, None),
            Method::Packed { .. } => {
                let bytes = (shares.groups * PACKED_SCRATCH) as usize * self.factors.widened().size();
                (1, Some(self.target.call.scratch(bytes)?))
            }
            Method::Dots | Method::RowSums | Method::Parts => (1, None),
        };
        if let Some(refusal) = Attempt::refuse_group(kernel, group) {
            return Ok(refusal);
        }
        let scratch_base = scratch.as_ref().map_or(null_mut(), Scratch::base);
        for slice in slices(self.target.properties, shares.groups, plan.work()) {
            let grid = Grid::line(slice.end - slice.start, group);
            let blocks = Blocks { count: blocks, in_each_group: shares.each, first_group: slice.start };
            // SAFETY: the caller's promise, and each group has its scratch.
            unsafe { self.launch(kernel, plan, blocks, scratch_base, grid) }?;
        }
        Ok(Attempt::Launched)
    }

    /// Adds up the parts of a split depth into the output.
    ///
    /// # Safety
    /// As for `multiply`, and `sums` has the parts' sums.
    unsafe fn add_parts(&self, plan: &Plan, sums: Native) -> Result {
        let plan = Plan { method: Method::Parts, block_rows: 1, block_columns: 1, ..*plan };
        let kernel = self.kernel(plan.method)?;
        let grid = match self.target.properties.style {
            Style::Cpu => Grid::line(1, 1),
            Style::Gpu => item_for_each(self.target.properties, kernel, plan.blocks()),
        };
        let blocks = Blocks { count: plan.blocks(), in_each_group: 0, first_group: 0 };
        // SAFETY: `Method::Parts` takes the sums as its scratch, and any grid.
        unsafe { self.launch(kernel, &plan, blocks, sums, grid) }
    }

    /// Writes the kernel's `Product`, and launches it.
    ///
    /// # Safety
    /// As for `multiply`, and the kernel, `scratch` and the grid are what the plan's method needs.
    unsafe fn launch(&self, kernel: &Kernel, plan: &Plan, blocks: Blocks, scratch: Native, grid: Grid) -> Result {
        let Product { batch, rows, columns, depth, a, b, c, output, alpha, beta } = plan.product;
        let bits = |factor: f64| {
            if self.factors == Element::F64 { factor.to_bits() } else { (factor as f32).to_bits().into() }
        };
        let fields: [&[u64]; 7] = [
            &batch,
            &[rows, columns, depth],
            &[plan.block_rows, plan.block_columns],
            &plan.cuts(),
            &[plan.parts(), plan.part_depth],
            &[blocks.count, blocks.in_each_group, blocks.first_group],
            &[bits(alpha), bits(beta), c.is_some().into()],
        ];
        let operands = [a, b, c.unwrap_or(Operand::ABSENT), output];
        let mut words = Vec::with_capacity(WORDS);
        words.extend(fields.into_iter().flatten().map(|&field| field as i64));
        words.extend(operands.iter().flat_map(Operand::words));
        let buffers = operands.iter().map(|operand| operand.buffer).chain([scratch]).map(Argument::Buffer);
        // SAFETY: these words and buffers are `MATMUL_ARGUMENTS`, and the caller vouches for the plan and the grid.
        unsafe { kernel.launch(self.target.queue, buffers.chain([Argument::Words(&words)]), grid) }
    }

    fn kernel(&self, method: Method) -> Result<&'static Kernel> {
        let (name, text, lanes) = match method {
            Method::Packed { .. } => ("matmul_packed", include_str!("../../../kernels/matmul_packed.cl"), LANES),
            Method::Dots => ("matmul_dots", include_str!("../../../kernels/matmul_dots.cl"), LANES),
            Method::RowSums => ("matmul_row_sums", include_str!("../../../kernels/matmul_row_sums.cl"), LANES),
            Method::Tiled { .. } => ("matmul_tiled", include_str!("../../../kernels/matmul_tiled.cl"), 1),
            Method::Parts => ("matmul_parts", include_str!("../../../kernels/matmul_parts.cl"), 1),
        };
        // The method's other numbers follow from the device and the types.
        let tile = if let Method::Tiled { side, item_rows } = method { side << 8 | item_rows } else { 0 };
        let variant = [(self.factors as u64) << 8 | self.result as u64, tile];
        self.target.chip.kernels.get(Key { name, variant }, || {
            let mut source = Source::new(&self.target, lanes)?;
            self.define_types(&mut source);
            constants(method).into_iter().for_each(|(name, value)| source.define(name, value));
            source.append(include_str!("../../../kernels/matmul.cl"));
            source.append(text);
            Ok(source.into_text())
        })
    }

    fn define_types(&self, source: &mut Source) {
        let [factors, result] = [self.factors, self.result].map(type_name);
        let number = self.factors.widened();
        source.define("REAL", type_name(number));
        source.define("IS_F64", u8::from(number == Number::F64));
        source.define("FACTOR_BYTES", self.factors.size());
        source.define("WIDENS", u8::from(self.factors != number.into()));
        let access = "buffer, at, step, count";
        source.define(format!("LOAD_FACTOR({access})"), format!("LOAD({factors}, {access})"));
        source.define(format!("LOAD_RESULT({access})"), format!("LOAD({result}, {access})"));
        source.define(format!("STORE_RESULT({access}, value)"), format!("STORE({result}, {access}, value)"));
    }
}

fn constants(method: Method) -> Vec<(&'static str, u64)> {
    match method {
        Method::Packed { rows, vectors } => vec![
            ("TILE_ROWS", rows),
            ("TILE_VECTORS", vectors),
            ("MOST_DEPTH", MOST_DEPTH),
            ("MOST_COLUMNS", MOST_COLUMNS),
            ("MOST_ROWS", MOST_ROWS),
            ("SLAB_VECTORS", SLAB_VECTORS),
        ],
        Method::RowSums => vec![("MOST_COLUMNS", MOST_THIN_COLUMNS)],
        Method::Tiled { side, item_rows } => {
            vec![("SIDE", side), ("SLICE", SLICE), ("ITEM_ROWS", item_rows), ("ITEM_COLUMNS", ITEM_COLUMNS)]
        }
        Method::Dots | Method::Parts => Vec::new(),
    }
}

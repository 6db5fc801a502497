//! `matmul`. Sizes and steps are arguments, so each kernel is compiled once for a pair of dtypes.

mod plan;
mod product;

use super::grid::Shares;
use super::source::{LANES, Source, type_name};
use super::target::Target;
use crate::runtime::{Argument, Grid, Kernel, Key};
use crate::settings::Style;
use opdock_sdk::ops::opdock_matmul_args;
use opdock_sdk::program::{Element, Number};
use opdock_sdk::{Call, Native, Result, Scratch};
use plan::*;
use product::{Operand, Product};
use std::ptr::null_mut;

/// What a kernel is compiled for.
#[derive(Clone, Copy)]
struct Launcher<'a> {
    target: Target<'a>,
    factors: Element,
    result: Element,
}

pub fn matmul(call: &Call, args: &opdock_matmul_args) -> Result {
    let target = Target::of(call)?;
    let launcher = Launcher { target, factors: Element::of(args.a), result: Element::of(args.output) };
    let number = launcher.factors.widened();
    target.check_f64(number == Number::F64)?;
    let (properties, product) = (target.properties, Product::of(args));
    let units = properties.compute_units as u64;
    let plan = match properties.style {
        Style::Cpu => {
            // Of the processors with 32 vector registers, only those with AVX-512 can be told from here.
            let bytes = properties.vector_bytes as u64;
            Plan::for_cpu(product, units, bytes / number.size() as u64, bytes >= 64)
        }
        Style::Gpu => Plan::for_gpu(product, units, properties.group_size as u64),
    };
    if plan.parts() == 1 {
        // SAFETY: the plan is of the call's tensors.
        return unsafe { launcher.multiply(&plan) };
    }
    let sums = call.scratch((plan.parts() * product.elements()) as usize * number.size())?;
    let parts = Plan { product: plan.product.summed_into(sums.base()), ..plan };
    // SAFETY: the scratch has a matrix of the widened type for each part.
    unsafe {
        Launcher { result: number.into(), ..launcher }.multiply(&parts)?;
        launcher.add_parts(&plan, sums.base())
    }
}

impl Launcher<'_> {
    /// # Safety
    /// The plan's operands lie in live buffers with this launcher's types.
    unsafe fn multiply(&self, plan: &Plan) -> Result {
        let blocks = plan.blocks() * plan.parts();
        let shares = Shares::new(blocks, plan.groups);
        let (group, scratch) = match plan.method {
            Method::Tiled { side, .. } => (side * side, None),
            Method::Packed { .. } => {
                let bytes = (shares.groups * PACKED_SCRATCH) as usize * self.factors.widened().size();
                (1, Some(self.target.call.scratch(bytes)?))
            }
            Method::Dots | Method::RowSums | Method::Parts => (1, None),
        };
        let grid = Grid::line(shares.groups as usize, group as usize);
        // SAFETY: the caller's promise, and each group has its scratch.
        unsafe { self.launch(plan, [blocks, shares.each], scratch.as_ref().map_or(null_mut(), Scratch::base), grid) }
    }

    /// # Safety
    /// As for `multiply`, and `sums` has the parts' sums.
    unsafe fn add_parts(&self, plan: &Plan, sums: Native) -> Result {
        let plan = Plan { method: Method::Parts, block_rows: 1, block_columns: 1, ..*plan };
        let properties = self.target.properties;
        let grid = match properties.style {
            Style::Cpu => Grid::line(1, 1),
            Style::Gpu => {
                let groups = plan.blocks().div_ceil(properties.group_size as u64);
                Grid::line(Shares::new(groups, groups).groups as usize, properties.group_size)
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch(&plan, [plan.blocks(), 0], sums, grid) }
    }

    /// `blocks` is how many there are, and how many each group takes.
    ///
    /// # Safety
    /// As for `multiply`, and `scratch` and the grid are what the plan's method needs.
    unsafe fn launch(&self, plan: &Plan, blocks: [u64; 2], scratch: Native, grid: Grid) -> Result {
        let Product { batch, rows, columns, depth, a, b, c, output, alpha, beta } = plan.product;
        let bits = |factor: f64| match self.factors {
            Element::F64 => factor.to_bits(),
            _ => (factor as f32).to_bits().into(),
        };
        let fields: [&[u64]; 7] = [
            &batch,
            &[rows, columns, depth],
            &[plan.block_rows, plan.block_columns],
            &plan.cuts(),
            &[plan.parts(), plan.part_depth],
            &blocks,
            &[bits(alpha), bits(beta), c.is_some().into()],
        ];
        let operands = [a, b, c.unwrap_or(Operand::ABSENT), output];
        let mut words = Vec::with_capacity(36);
        words.extend(fields.into_iter().flatten().map(|&field| field as i64));
        words.extend(operands.iter().flat_map(Operand::words));
        let buffers = operands.iter().map(|operand| operand.buffer).chain([scratch]).map(Argument::Buffer);
        // SAFETY: the caller's promise.
        unsafe { self.kernel(plan.method)?.launch(self.target.queue, buffers.chain([Argument::Words(&words)]), grid) }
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
        let item_rows = if let Method::Tiled { item_rows, .. } = method { item_rows } else { 0 };
        let variant = [(self.factors as u64) << 8 | self.result as u64, item_rows];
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
        let (factors, result, number) = (type_name(self.factors), type_name(self.result), self.factors.widened());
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
            vec![("SIDE", side), ("ITEM_ROWS", item_rows), ("ITEM_COLUMNS", ITEM_COLUMNS)]
        }
        Method::Dots | Method::Parts => Vec::new(),
    }
}

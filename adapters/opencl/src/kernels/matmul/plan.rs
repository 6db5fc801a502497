//! Chooses a product's kernel, and how to cut it into blocks.

use super::product::Product;
use crate::kernels::source::LANES;

// The limits of a block in `matmul_packed`. With f32, the packed part of `b` takes 256 KB of the second cache.
pub const MOST_DEPTH: u64 = 256;
pub const MOST_COLUMNS: u64 = 256;
/// A multiple of every tile's rows.
pub const MOST_ROWS: u64 = 528;
pub const SLAB_VECTORS: u64 = 3;
/// The size of its `Scratch`, in elements.
pub const PACKED_SCRATCH: u64 = MOST_DEPTH * (MOST_COLUMNS + SLAB_VECTORS * VECTOR) + MOST_ROWS * MOST_COLUMNS;
pub const MOST_THIN_COLUMNS: u64 = 1024;

const VECTOR: u64 = LANES as u64;
/// With no more rows than this, dot products beat transposing `b`.
const MOST_DOT_ROWS: u64 = 4;
/// The fewest multiplications that repay waking another of a CPU's threads.
const PRODUCTS_OF_A_THREAD: u64 = 1 << 20;
/// Reading an element of an operand costs a CPU about as much as this many multiplications.
const PRODUCTS_OF_A_READ: u64 = 12;
/// The depth is not split into parts shorter than this.
const LEAST_PART: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// On a CPU: packs the operands, and sums a tile of this many rows and vectors in registers.
    Packed { rows: u64, vectors: u64 },
    /// On a CPU: a dot product for each result, where there are few rows and both operands run along the depth.
    Dots,
    /// On a CPU: a weighted sum of the rows of `b`, where the output has one row.
    RowSums,
    /// On a GPU: a square of work items with this side, each of which sums this many rows.
    Tiled { side: u64, item_rows: u64 },
    /// Adds up what the others made of a split depth.
    Parts,
}

/// The columns that a GPU's work item sums.
pub const ITEM_COLUMNS: u64 = 4;
/// The depth that a GPU's work group has in local memory at once.
pub const SLICE: u64 = 16;
/// A GPU does at least this many multiplications in the time of one load.
const PRODUCTS_OF_A_LOAD: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub product: Product,
    pub method: Method,
    pub block_rows: u64,
    pub block_columns: u64,
    /// The depth is split into parts of this length.
    pub part_depth: u64,
    /// The most work groups that are worth launching.
    pub groups: u64,
}

impl Plan {
    pub fn parts(&self) -> u64 {
        self.product.depth.div_ceil(self.part_depth)
    }

    /// How many blocks the rows and the columns are cut into.
    pub fn cuts(&self) -> [u64; 2] {
        [self.product.rows.div_ceil(self.block_rows), self.product.columns.div_ceil(self.block_columns)]
    }

    /// How many blocks each part has.
    pub fn blocks(&self) -> u64 {
        self.product.matrices() * self.cuts()[0] * self.cuts()[1]
    }

    /// The whole work, counted in loads of one element.
    pub fn work(&self) -> u64 {
        (self.blocks() * self.block_rows * self.block_columns).saturating_mul(self.product.depth) / PRODUCTS_OF_A_LOAD
    }

    /// Plans for a CPU with 32 vector registers if it has many, or else 16. Each holds `register_lanes` numbers.
    pub fn for_cpu(product: Product, cores: u64, register_lanes: u64, has_many_registers: bool) -> Self {
        let (rows, vectors) = match (register_lanes, has_many_registers) {
            (16.., true) => (8, 2),
            (8.., true) => (8, 1),
            (8.., false) => (6, 1),
            _ => (3, 1),
        };
        let transposed = product.transposed();
        let (product, method) = if let Some(method) = thin_method(&product) {
            (product, method)
        } else if let Some(method) = thin_method(&transposed) {
            (transposed, method)
        } else if packed_cost(&transposed, rows) < packed_cost(&product, rows) {
            (transposed, Method::Packed { rows, vectors })
        } else {
            (product, Method::Packed { rows, vectors })
        };
        let reads = product.matrices() * product.depth * (product.rows + product.columns);
        let work = (product.elements() * product.depth).saturating_add(reads.saturating_mul(PRODUCTS_OF_A_READ));
        let threads = (work / PRODUCTS_OF_A_THREAD).clamp(1, cores);
        let (units, most) = match method {
            Method::Packed { .. } => ([rows, vectors * VECTOR], [MOST_ROWS, MOST_COLUMNS]),
            Method::Dots => ([MOST_DOT_ROWS, VECTOR], [MOST_DOT_ROWS, MOST_THIN_COLUMNS]),
            Method::RowSums => ([1, 4 * VECTOR], [1, MOST_THIN_COLUMNS]),
            Method::Tiled { .. } | Method::Parts => unreachable!("it was chosen above"),
        };
        let [block_rows, block_columns] = even_blocks(&product, units, most, threads);
        // A few for each thread, so that one which starts late holds up little.
        let groups = if threads == 1 { 1 } else { 2 * threads };
        Self { product, method, block_rows, block_columns, part_depth: product.depth, groups }.split_for(threads)
    }

    pub fn for_gpu(product: Product, compute_units: u64, group_size: u64) -> Self {
        let side = 1 << (group_size.ilog2() / 2);
        let prefers_transposed = if product.rows.min(product.columns) <= side {
            product.columns < product.rows
        } else {
            product.output.row_step.abs() < product.output.column_step.abs()
        };
        let product = if prefers_transposed { product.transposed() } else { product };
        let item_rows = if product.rows <= side { 1 } else { 4 };
        let (block_rows, block_columns) = (side * item_rows, side * ITEM_COLUMNS);
        let method = Method::Tiled { side, item_rows };
        Self { product, method, block_rows, block_columns, part_depth: product.depth, groups: u64::MAX }
            .split_for(2 * compute_units)
    }

    /// Splits the depth if there are too few blocks for that many groups. So the parts' sums take little memory.
    fn split_for(self, groups: u64) -> Self {
        let parts = (groups / self.blocks()).min(self.product.depth / LEAST_PART).max(1);
        // Rounding down would leave a last part too short for `Dots`. This one is short by less than `parts`.
        let part_depth = self.product.depth.div_ceil(parts.min(LEAST_PART / 2));
        Self { part_depth, ..self }
    }
}

/// The method for a product with very few rows, if one suits its layout.
fn thin_method(product: &Product) -> Option<Method> {
    let has_dots = product.a.column_step == 1 && product.b.row_step == 1 && product.depth >= VECTOR;
    if has_dots && product.rows <= MOST_DOT_ROWS.min(product.columns) {
        return Some(Method::Dots);
    }
    (product.rows == 1 && product.b.column_step == 1).then_some(Method::RowSums)
}

/// Roughly what `Method::Packed` costs, in multiplications of a vector.
fn packed_cost(product: &Product, tile_rows: u64) -> f64 {
    let vectors = product.columns.div_ceil(VECTOR) as f64;
    let packing = if product.b.column_step == 1 { 4.0 } else { 12.0 } * product.rows.div_ceil(MOST_ROWS) as f64;
    let storing = if product.output.column_step == 1 { 4.0 * vectors } else { 4.0 * product.columns as f64 };
    (product.rows.next_multiple_of(tile_rows) as f64 + packing) * vectors * product.depth as f64
        + storing * product.rows as f64
}

/// The rows and columns of nearly equal blocks, in multiples of `units`, that keep the threads evenly busy.
fn even_blocks(product: &Product, units: [u64; 2], most: [u64; 2], threads: u64) -> [u64; 2] {
    let sizes = [product.rows, product.columns];
    let mut cuts = [0, 1].map(|side| sizes[side].div_ceil(most[side]));
    loop {
        let block = [0, 1].map(|side| sizes[side].div_ceil(cuts[side]).next_multiple_of(units[side]));
        let count = product.matrices() * sizes[0].div_ceil(block[0]) * sizes[1].div_ceil(block[1]);
        // A block with few rows would spend its time packing.
        let can_cut = [block[0] >= 8 * units[0], block[1] > units[1]];
        let cuts_columns = !can_cut[0] || (can_cut[1] && block[1] >= block[0]);
        let side = if cuts_columns { 1 } else { 0 };
        if count.is_multiple_of(threads) || count >= 8 * threads || !can_cut[side] {
            return block;
        }
        cuts[side] += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::super::product::Operand;
    use super::*;

    fn product([rows, depth, columns]: [u64; 3], b_is_transposed: bool) -> Product {
        let matrix = |row_step: u64, column_step: u64| Operand {
            row_step: row_step as i64,
            column_step: column_step as i64,
            ..Operand::ABSENT
        };
        let b = if b_is_transposed { matrix(1, depth) } else { matrix(columns, 1) };
        let (a, output) = (matrix(depth, 1), matrix(columns, 1));
        Product { batch: [1, 1], rows, columns, depth, a, b, c: None, output, alpha: 1.0, beta: 0.0 }
    }

    /// The kernels' arrays and their last loads rely on these.
    #[test]
    fn blocks_stay_within_their_kernels_limits() {
        let sizes = [1, 3, 15, 16, 255, 257, 527, 529, 1025, 70_001, 3_000_001];
        let shapes = sizes.iter().flat_map(|&m| sizes.iter().flat_map(move |&k| sizes.map(|n| [m, k, n])));
        for (case, shape) in shapes.filter(|shape| shape.iter().any(|&size| size < 70_001)).enumerate() {
            for (cores, lanes, has_many_registers) in [(1, 4, false), (2, 8, false), (7, 8, true), (1000, 16, true)] {
                let plan = Plan::for_cpu(product(shape, case % 2 == 0), cores, lanes, has_many_registers);
                let last_part = plan.product.depth - (plan.parts() - 1) * plan.part_depth;
                let fits = match plan.method {
                    Method::Packed { rows, .. } => {
                        plan.block_rows.next_multiple_of(rows) <= MOST_ROWS && plan.block_columns <= MOST_COLUMNS
                    }
                    Method::Dots => last_part >= VECTOR,
                    _ => plan.block_rows == 1 && plan.block_columns <= MOST_THIN_COLUMNS,
                };
                assert!(fits, "{plan:?}");
            }
        }
    }

    #[test]
    fn a_small_output_with_a_long_depth_still_fills_a_gpu() {
        let plan = Plan::for_gpu(product([64, 1 << 20, 64], false), 100, 256);
        assert_eq!((plan.blocks(), plan.parts()), (1, 200));
        assert_eq!(Plan::for_gpu(product([4096, 1 << 20, 4096], false), 100, 256).parts(), 1);
    }
}

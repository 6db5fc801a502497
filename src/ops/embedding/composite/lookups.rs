//! What is known of each look-up of a call, whether it comes from a bag or from a piece.

use opdock_sdk::compose::{Array, Pass};
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, DType, Result, Tensor};

/// Numbers the rows of all tables in one sequence. After each table's comes one key for the indices outside it.
pub struct Keys {
    /// For each table, and then the count of all keys.
    firsts: Vec<i64>,
}

impl Keys {
    pub fn new(tables: &[&Tensor]) -> Self {
        let mut firsts = vec![0];
        for (table, weights) in tables.iter().enumerate() {
            firsts.push(firsts[table] + weights.shape()[0] + 1);
        }
        Self { firsts }
    }

    pub fn first(&self, table: usize) -> i64 {
        self.firsts[table]
    }

    pub fn rows(&self, table: usize) -> i64 {
        self.firsts[table + 1] - self.firsts[table] - 1
    }

    /// The narrowest type that holds every key, since that sorts faster.
    pub fn dtype(&self) -> DType {
        if self.firsts[self.firsts.len() - 1] <= i32::MAX.into() { DType::I32 } else { DType::I64 }
    }
}

/// A label has the table in its low bits, and above those the feature or the piece.
const TABLE_BITS: u32 = 32;

/// A label's feature or piece, and its table.
pub fn split_label(label: i64) -> (usize, usize) {
    ((label >> TABLE_BITS) as usize, label as u32 as usize)
}

/// The values that the look-ups of a bag share, each an array of i64.
pub struct Origins<'a> {
    /// The others are its rows.
    pub all: Array<'a>,
    pub table_rows: Array<'a>,
    pub first_keys: Array<'a>,
    pub labels: Array<'a>,
    /// Where the gradient starts among all the call's, in elements.
    pub starts: Array<'a>,
}

impl<'a> Origins<'a> {
    pub fn new(call: &'a Call, count: i64) -> Result<Self> {
        let all = Array::scratch(call, DType::I64, &[4, count])?;
        Ok(Self::of(all))
    }

    fn of(all: Array<'a>) -> Self {
        let [table_rows, first_keys, labels, starts] = [0, 1, 2, 3].map(|row| all.select(0, row));
        Self { all, table_rows, first_keys, labels, starts }
    }

    pub fn narrow(&self, start: i64, count: i64) -> Self {
        Self::of(self.all.narrow(1, start, count))
    }

    /// Stores the origin of look-ups in `table`. `source` is the feature or the piece.
    pub fn store(&self, pass: &Pass<'a>, keys: &Keys, table: usize, source: usize, start: Expr) {
        pass.store(&self.table_rows, pass.integer(Number::I64, keys.rows(table)));
        pass.store(&self.first_keys, pass.integer(Number::I64, keys.first(table)));
        pass.store(&self.labels, pass.integer(Number::I64, (source << TABLE_BITS | table) as i64));
        pass.store(&self.starts, start);
    }
}

/// Each array has an i64 for each look-up.
pub struct Lookups<'a> {
    pub keys: Keys,
    pub origins: Origins<'a>,
    pub indices: Array<'a>,
    /// Where each index is in the tensor that the caller gave.
    pub positions: Array<'a>,
}

impl<'a> Lookups<'a> {
    /// Allocates the arrays for `count` look-ups, and writes nothing.
    pub fn new(call: &'a Call, tables: &[&Tensor], count: i64) -> Result<Self> {
        let both = Array::scratch(call, DType::I64, &[2, count])?;
        let [indices, positions] = [0, 1].map(|row| both.select(0, row));
        Ok(Self { keys: Keys::new(tables), origins: Origins::new(call, count)?, indices, positions })
    }

    pub fn len(&self) -> i64 {
        self.indices.size(0)
    }

    /// Stores one of the caller's tensors of indices, as the look-ups from `start`.
    pub fn store_indices(&self, pass: &Pass<'a>, start: i64, indices: &Array<'a>) {
        pass.store(&self.indices.narrow(0, start, indices.size(0)), pass.load(indices));
        pass.store(&self.positions.narrow(0, start, indices.size(0)), pass.position(0, 1));
    }

    /// Whether each index lies in its table.
    pub fn load_is_valid<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        is_in_range(pass.load(&self.indices), pass.load(&self.origins.table_rows))
    }

    pub fn load_key<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        let index = pass.load(&self.indices);
        let rows = pass.load(&self.origins.table_rows);
        pass.load(&self.origins.first_keys) + is_in_range(index, rows).select(index, rows)
    }
}

/// `0 <= value < limit`
pub fn is_in_range<'p>(value: Expr<'p>, limit: Expr<'p>) -> Expr<'p> {
    value.greater_equal(0_i64) & value.less(limit)
}

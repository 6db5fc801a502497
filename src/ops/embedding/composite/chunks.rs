//! Rows pass through buffers of a bounded size, a chunk of look-ups at a time.

use opdock_sdk::compose::{Array, gather};
use opdock_sdk::ops::OPDOCK_INDEX_SKIP;
use opdock_sdk::{Call, DType, Result, Tensor};
use std::ops::Range;

/// The most elements in a chunk, unless one row has more.
const CHUNK_ELEMENTS: i64 = 1 << 20;

fn rows_in_chunk(width: i64) -> i64 {
    (CHUNK_ELEMENTS / width).max(1)
}

/// Some adjacent look-ups of one table.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: i64,
    pub len: i64,
    pub width: i64,
}

impl Chunk {
    pub fn split(positions: &Range<i64>, width: i64) -> impl Iterator<Item = Self> + use<> {
        let (most, end) = (rows_in_chunk(width), positions.end);
        positions.clone().step_by(most as usize).map(move |start| Self { start, len: most.min(end - start), width })
    }

    /// Its part of an array with a value for each look-up, as a column.
    pub fn of<'a>(&self, per_lookup: &Array<'a>) -> Array<'a> {
        per_lookup.narrow(0, self.start, self.len).unsqueeze(1)
    }

    /// The start of a buffer, with a row for each look-up.
    pub fn rows_in<'a>(&self, buffer: &Array<'a>) -> Array<'a> {
        as_rows(buffer, 0, self.len, self.width)
    }

    /// The start of a buffer, as a column with a value for each look-up.
    pub fn column_in<'a>(&self, buffer: &Array<'a>) -> Array<'a> {
        as_rows(buffer, 0, self.len, 1)
    }
}

/// `[count, width]`, from `start` in an array of one dimension.
pub fn as_rows<'a>(flat: &Array<'a>, start: i64, count: i64, width: i64) -> Array<'a> {
    flat.narrow(0, start, count * width).windows(0, [count, width], [width, 1])
}

/// Allocates buffers that suit every chunk of a call.
pub struct Buffers<'a> {
    call: &'a Call,
    most_rows: i64,
    most_elements: i64,
    pub widest: i64,
}

impl<'a> Buffers<'a> {
    pub fn new(call: &'a Call, tables: &[&Tensor], lookups: i64) -> Self {
        let mut buffers = Self { call, most_rows: 0, most_elements: 0, widest: 0 };
        for table in tables {
            let width = table.shape()[1];
            let rows = rows_in_chunk(width).min(lookups);
            buffers.most_rows = buffers.most_rows.max(rows);
            buffers.most_elements = buffers.most_elements.max(rows * width);
            buffers.widest = buffers.widest.max(width);
        }
        buffers
    }

    pub fn for_rows(&self, dtype: DType, spare_rows: i64) -> Result<Array<'a>> {
        Array::scratch(self.call, dtype, &[self.most_elements + spare_rows * self.widest])
    }

    pub fn for_column(&self, dtype: DType) -> Result<Array<'a>> {
        Array::scratch(self.call, dtype, &[self.most_rows])
    }
}

/// Reads the rows of a matrix that a column of indices names. One out of range gives zeros.
pub fn gather_rows(call: &Call, output: &Array, matrix: &Array, indices: &Array) -> Result {
    gather(call, output, &matrix.unsqueeze(1), &[indices], OPDOCK_INDEX_SKIP)
}

/// As `gather_rows`, for rows that may start anywhere in an array of one dimension.
pub fn gather_windows(call: &Call, output: &Array, flat: &Array, starts: &Array) -> Result {
    let width = output.size(1);
    gather_rows(call, output, &flat.windows(0, [flat.size(0) - width + 1, width], [1, 1]), starts)
}

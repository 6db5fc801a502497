//! One call of `gather` or `scatter`, with its reference. The table is the tensor that is indexed.

use crate::cases::primitives::data::{element_of, ordinary};
use crate::cases::primitives::reference::{Known, broadcast_offset, combine, each_position};
use crate::client::DType;
use crate::harness::{RawArray, Trial};
use fastrand::Rng;
use opdock_sdk::compose::Combine;
use opdock_sdk::ops::{OPDOCK_INDEX_FROM_END, OPDOCK_INDEX_SKIP};

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Gather,
    /// It writes, or combines.
    Scatter(Option<Combine>),
}

#[derive(Clone)]
pub struct Indexing {
    pub table: RawArray,
    /// A gather uses only their shape.
    pub values: RawArray,
    pub indices: Vec<RawArray>,
    pub flags: i64,
}

impl Operator {
    pub fn name(self) -> &'static str {
        if self == Self::Gather { "gather" } else { "scatter" }
    }
}

impl Indexing {
    /// With indices in range, which are i64 and i32 in turn.
    pub fn new(random: &mut Rng, dtype: DType, table: &[i64], values: &[i64], indices: &[&[i64]]) -> Self {
        let (table, values) = (ordinary(random, dtype, table), ordinary(random, dtype, values));
        let index = |(dim, shape): (usize, &&[i64])| {
            let dtype = [DType::I64, DType::I32][dim % 2];
            RawArray::from_fn(dtype, shape, |_| random.u64(..table.shape[dim].max(1) as u64))
        };
        let indices = indices.iter().enumerate().map(index).collect();
        Self { table, values, indices, flags: 0 }
    }

    /// `count` whole rows of a table.
    pub fn rows(random: &mut Rng, dtype: DType, [rows, width]: [i64; 2], count: i64) -> Self {
        Self::new(random, dtype, &[rows, 1, width], &[count, width], &[&[count, 1]])
    }

    /// Makes every second index count from the end.
    pub fn counting_from_end(mut self) -> Self {
        for (index, &size) in self.indices.iter_mut().zip(&self.table.shape) {
            index.bits.iter_mut().step_by(2).for_each(|bits| *bits = bits.wrapping_sub(size as u64));
        }
        Self { flags: self.flags | OPDOCK_INDEX_FROM_END, ..self }
    }

    pub fn trial(&self, op: Operator) -> Trial {
        let dtype = self.table.dtype;
        let element = element_of(dtype);
        let load = |array: &RawArray| Vec::from_iter(array.bits.iter().map(|&bits| Known::load(element, bits)));
        let stored = |values: Vec<Known>| values.into_iter().map(|value| value.stored(element));
        let offsets = Vec::from_iter(each_position(&self.values.shape).map(|position| self.table_offset(&position)));
        let mut table = load(&self.table);

        let mut trial = Trial::new(op.name());
        trial.integer("flags", self.flags);
        for index in &self.indices {
            trial.raw_input("indices", index.clone());
        }
        let output = match op {
            Operator::Gather => {
                let read = offsets.iter().map(|offset| offset.map_or(Known::Integer(0), |offset| table[offset]));
                trial.raw_input("input", self.table.clone());
                trial.output("output", dtype, &self.values.shape, stored(read.collect()))
            }
            Operator::Scatter(how) => {
                for (offset, value) in offsets.iter().zip(load(&self.values)) {
                    let Some(offset) = *offset else { continue };
                    let combined = how.map(|how| combine(how, element.widened(), table[offset], value));
                    table[offset] = combined.unwrap_or(value).cast(element);
                }
                trial.integer("reduction", how.map_or(0, |how| how as i64));
                trial.raw_input("input", self.values.clone());
                trial.raw_input("output", self.table.clone()).becomes(stored(table))
            }
        };
        let call = format!("{:?} is indexed at {:?}, with flags {}", self.table.shape, self.values.shape, self.flags);
        output.explained_by(move |_| call.clone());
        let must_fail = offsets.contains(&None) && self.flags & OPDOCK_INDEX_SKIP == 0;
        if must_fail { trial.out_of_range_with_results() } else { trial }
    }

    /// `None` if an index is out of range.
    fn table_offset(&self, position: &[i64]) -> Option<usize> {
        let mut in_table = Vec::new();
        for (index, &size) in self.indices.iter().zip(&self.table.shape) {
            let bits = index.bits[broadcast_offset(position, &index.shape)];
            let mut at = if index.dtype == DType::I32 { (bits as i32).into() } else { bits as i64 };
            if at < 0 && self.flags & OPDOCK_INDEX_FROM_END != 0 {
                at += size;
            }
            if !(0..size).contains(&at) {
                return None;
            }
            in_table.push(at);
        }
        in_table.extend(position);
        Some(broadcast_offset(&in_table, &self.table.shape))
    }
}

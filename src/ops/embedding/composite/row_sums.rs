//! The sum of each row's gradients. Look-ups are sorted by row, and a row's are added in the order of the call.

use super::chunks::{Buffers, Chunk, as_rows, gather_windows};
use super::lookups::{Lookups, is_in_range};
use super::verdict::Verdict;
use opdock_sdk::compose::{Array, Combine, Pass, copy, fill, gather, scan, scatter, sort};
use opdock_sdk::ops::OPDOCK_INDEX_SKIP;
use opdock_sdk::program::Number;
use opdock_sdk::{Call, DType, Result};
use std::ops::Range;

/// What each look-up adds to its row's gradient: the elements of `gradients` from its start, times its factor.
pub struct Terms<'a> {
    /// f32, with one dimension.
    pub gradients: Array<'a>,
    pub factors: Option<Array<'a>>,
}

/// Tells a table's rows from all others. A row's number, less `first`, is its target if that is below `count`.
pub struct Targets<'a> {
    /// In sorted order: a row's number at its last look-up, and elsewhere -1.
    pub numbers: Array<'a>,
    pub first: i64,
    pub count: i64,
}

/// The arrays with a value for each look-up are in sorted order.
pub struct RowSums<'a> {
    call: &'a Call,
    /// Where each look-up was in the call.
    order: Array<'a>,
    /// Its key if it is the last look-up with that key and the call has no fault, and otherwise -1.
    pub last_keys: Array<'a>,
    /// Where that last look-up is.
    lasts: Array<'a>,
    starts: Array<'a>,
    terms: Terms<'a>,
    buffers: ChunkBuffers<'a>,
}

struct ChunkBuffers<'a> {
    terms: Array<'a>,
    /// It has a spare row, for a sum that the next chunk goes on with.
    sums: Array<'a>,
    unfinished: Array<'a>,
    slots: Array<'a>,
    targets: Array<'a>,
}

fn permuted<'a>(call: &'a Call, values: &Array<'a>, order: &Array<'a>) -> Result<Array<'a>> {
    let permuted = Array::scratch(call, values.dtype(), values.shape())?;
    gather(call, &permuted, &values.unsqueeze(1), &[order], OPDOCK_INDEX_SKIP)?;
    Ok(permuted)
}

impl<'a> RowSums<'a> {
    pub fn new(
        call: &'a Call,
        lookups: &Lookups<'a>,
        verdict: &Verdict<'a>,
        terms: Terms<'a>,
        buffers: &Buffers<'a>,
    ) -> Result<Self> {
        let count = lookups.len();
        let unsorted = Array::scratch(call, lookups.keys.dtype(), &[count])?;
        let pass = Pass::new(call);
        pass.store(&unsorted, lookups.load_key(&pass));
        pass.map()?;
        let with_end = Array::scratch(call, unsorted.dtype(), &[count + 1])?;
        let [keys, next_keys] = [0, 1].map(|start| with_end.narrow(0, start, count));
        let per_lookup = Array::scratch(call, DType::I64, &[3, count])?;
        let [order, last_keys, lasts] = [0, 1, 2].map(|row| per_lookup.select(0, row));
        sort(call, &keys, &order, &unsorted, 0)?;
        fill(call, &with_end.narrow(0, count, 1), -1.0)?;

        let pass = Pass::new(call);
        let key = pass.load(&keys);
        let is_last = !key.equal(pass.load(&next_keys));
        pass.store(&last_keys, (is_last & !verdict.load_is_bad(&pass)).select(key, -1_i64));
        pass.store(&lasts, is_last.select(pass.position(0, 1), i64::MAX));
        pass.map()?;
        scan(call, &lasts.flip(0), &lasts.flip(0), 0, Combine::Min)?;

        let factors = terms.factors.map(|factors| permuted(call, &factors, &order)).transpose()?;
        let buffers = ChunkBuffers {
            terms: buffers.for_rows(DType::F32, 0)?,
            sums: buffers.for_rows(DType::F32, 1)?,
            unfinished: Array::scratch(call, DType::F32, &[buffers.widest])?,
            slots: buffers.for_column(DType::I64)?,
            targets: buffers.for_column(DType::I64)?,
        };
        let starts = permuted(call, &lookups.origins.starts, &order)?;
        Ok(Self { call, order, last_keys, lasts, starts, terms: Terms { factors, ..terms }, buffers })
    }

    /// An array with a value for each look-up, in sorted order.
    pub fn sorted(&self, values: &Array<'a>) -> Result<Array<'a>> {
        permuted(self.call, values, &self.order)
    }

    /// Sums one table's rows, whose sorted look-ups are among `positions`. For each chunk, `take` is given a matrix of
    /// sums and a column of their targets. A row's sum is in one chunk, and any other sum has the target -1.
    pub fn for_each_chunk(
        &self,
        positions: &Range<i64>,
        width: i64,
        targets: &Targets<'a>,
        take: impl Fn(Chunk, &Array<'a>, &Array<'a>) -> Result,
    ) -> Result {
        let Self { call, buffers, .. } = self;
        let unfinished = as_rows(&buffers.unfinished, 0, 1, width);
        for chunk in Chunk::split(positions, width) {
            let (slots, chunk_targets) = self.slots_and_targets(chunk, targets)?;
            let sums = as_rows(&buffers.sums, 0, chunk.len + 1, width);
            let add = |terms: &Array, slots: &Array| {
                scatter(call, &sums.unsqueeze(1), terms, &[slots], Some(Combine::Sum), OPDOCK_INDEX_SKIP)
            };
            fill(call, &sums, 0.0)?;
            if chunk.start > positions.start {
                add(&unfinished, &slots.narrow(0, 0, 1))?;
            }
            add(&self.gather_terms(chunk)?, &slots)?;
            if chunk.start + chunk.len < positions.end {
                copy(call, &unfinished, &sums.narrow(0, chunk.len, 1))?;
            }
            take(chunk, &sums.narrow(0, 0, chunk.len), &chunk_targets)?;
        }
        Ok(())
    }

    /// A row is summed in the slot of its last look-up, or in the spare one if that is in a later chunk.
    fn slots_and_targets(&self, chunk: Chunk, targets: &Targets<'a>) -> Result<(Array<'a>, Array<'a>)> {
        let slots = chunk.column_in(&self.buffers.slots);
        let chunk_targets = chunk.column_in(&self.buffers.targets);
        let pass = Pass::new(self.call);
        let integer = |value| pass.integer(Number::I64, value);
        pass.store(&slots, (pass.load(&chunk.of(&self.lasts)) - integer(chunk.start)).minimum(integer(chunk.len)));
        let target = pass.load(&chunk.of(&targets.numbers)) - integer(targets.first);
        pass.store(&chunk_targets, is_in_range(target, integer(targets.count)).select(target, -1_i64));
        pass.map()?;
        Ok((slots, chunk_targets))
    }

    fn gather_terms(&self, chunk: Chunk) -> Result<Array<'a>> {
        let terms = chunk.rows_in(&self.buffers.terms);
        gather_windows(self.call, &terms, &self.terms.gradients, &chunk.of(&self.starts))?;
        if let Some(factors) = &self.terms.factors {
            let pass = Pass::new(self.call);
            pass.store(&terms, pass.load(&terms) * pass.load(&chunk.of(factors)));
            pass.map()?;
        }
        Ok(terms)
    }
}

//! The look-ups of a batch: each one's bag and table, and which of them a launch for one table must cover.
//!
//! A launch reads one table, but only the offsets say which look-ups are that table's. The host can wait for them, or
//! else cover every look-up for every table and mask the others'. It waits only where masking would waste much.

use super::chunks::Chunk;
use super::lookups::{Lookups, Origins, is_in_range};
use super::verdict::{Verdict, is_asynchronous};
use opdock_sdk::compose::{Array, Combine, Pass, copy, fill, gather, scan, scatter};
use opdock_sdk::embedding::{Batch, Block, Pooling};
use opdock_sdk::ops::{OPDOCK_INDEX_ANY_ORDER, OPDOCK_INDEX_SKIP};
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Address, Call, DType, HOST, Result, Tensor, View};
use std::ops::Range;

/// The most elements of rows that a call handles in vain, to save a wait.
const MOST_MASKED_ELEMENTS: i64 = 1 << 18;

/// Adjacent blocks that read one table.
pub struct TableSpan<'a> {
    pub table: usize,
    pub weights: Array<'a>,
    /// Placed in a row-major output.
    pub blocks: Vec<Block>,
    pub bags: Range<i64>,
    /// These include its look-ups.
    pub positions: Range<i64>,
}

impl<'a> TableSpan<'a> {
    fn all(batch: &Batch<'a>, output: &Tensor) -> Result<Vec<Self>> {
        // SAFETY: only its shape and strides are read.
        let row_major = unsafe { View::new(HOST, Address::NULL, output.dtype(), output.shape(), None) };
        let span = |blocks: &[Block]| {
            let (first, last) = (blocks[0], blocks[blocks.len() - 1]);
            Self {
                table: first.table,
                weights: Array::of(batch.weights[first.table]),
                blocks: blocks.into(),
                bags: first.first_bag as i64..(last.first_bag + last.bags) as i64,
                positions: 0..batch.indices.len() as i64,
            }
        };
        Ok(batch.blocks(&row_major)?.chunk_by(|one, next| one.table == next.table).map(span).collect())
    }

    pub fn width(&self) -> i64 {
        self.weights.size(1)
    }

    pub fn chunks(&self) -> impl Iterator<Item = Chunk> + use<> {
        Chunk::split(&self.positions, self.width())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    IfCheaper,
    Always,
}

pub struct Bags<'a> {
    call: &'a Call,
    pub batch: Batch<'a>,
    pub lookups: Lookups<'a>,
    /// Each look-up's. It is one of the call's bags whatever the offsets hold.
    pub bag_of: Array<'a>,
    pub spans: Vec<TableSpan<'a>>,
    /// Whether a span's positions are its own look-ups and no others.
    pub are_spans_exact: bool,
    pub verdict: Verdict<'a>,
}

impl<'a> Bags<'a> {
    /// Checks the batch, and writes `skipped`. `output` is the result or its gradient.
    pub fn new(call: &'a Call, batch: Batch<'a>, output: &Tensor, wait: Wait) -> Result<Self> {
        let count = batch.indices.len() as i64;
        let from_zero = Array::scratch(call, DType::I64, &[batch.offsets.len() as i64 + 1])?;
        let [previous, offsets] = [0, 1].map(|start| from_zero.narrow(0, start, batch.offsets.len() as i64));
        fill(call, &from_zero.narrow(0, 0, 1), 0.0)?;
        copy(call, &offsets, &Array::of(batch.offsets))?;

        let spans = TableSpan::all(&batch, output)?;
        let mut bags = Self {
            call,
            batch,
            lookups: Lookups::new(call, batch.weights, count)?,
            bag_of: bag_of_each(call, &offsets, count)?,
            are_spans_exact: spans.len() <= 1,
            spans,
            verdict: Verdict::new(call, count)?,
        };
        bags.describe_lookups()?;
        bags.verdict.check_offsets(&offsets, &previous, count)?;
        match batch.skipped {
            Some(skipped) => bags.count_skipped(&Array::of_output(skipped))?,
            None => bags.verdict.check_indices(&bags.lookups)?,
        }

        let widths = bags.spans.iter().map(TableSpan::width);
        let masked_elements = count.saturating_mul(widths.clone().sum::<i64>() - widths.min().unwrap_or(0));
        if wait == Wait::IfCheaper && is_asynchronous(call) && masked_elements <= MOST_MASKED_ELEMENTS {
            bags.verdict.report()?;
        } else {
            bags.wait_for_spans(&offsets)?;
        }
        Ok(bags)
    }

    fn describe_lookups(&self) -> Result {
        let Self { call, lookups, .. } = self;
        let of_bags = Origins::new(call, self.batch.bags() as i64)?;
        for block in self.spans.iter().flat_map(|span| &span.blocks) {
            let pass = Pass::new(call);
            let start = pass.counter(block.start as i64, &[block.stride as i64]);
            let origins = of_bags.narrow(block.first_bag as i64, block.bags as i64);
            origins.store(&pass, &lookups.keys, block.table, block.feature, start);
            pass.map()?;
        }
        let by_bag = of_bags.all.transpose(0, 1).unsqueeze(2);
        gather(call, &lookups.origins.all, &by_bag, &[&self.bag_of], OPDOCK_INDEX_SKIP)?;

        let pass = Pass::new(call);
        lookups.store_indices(&pass, 0, &Array::of(self.batch.indices));
        if self.batch.pooling == Pooling::None {
            pass.store(&lookups.origins.starts, pass.counter(0, &[self.batch.width_of(0) as i64]));
        }
        pass.map()
    }

    fn count_skipped(&self, skipped: &Array<'a>) -> Result {
        let pass = Pass::new(self.call);
        pass.store(skipped, !self.lookups.load_is_valid(&pass));
        pass.reduce(Combine::Sum, &[0])
    }

    fn wait_for_spans(&mut self, offsets: &Array<'a>) -> Result {
        let ends = Vec::from_iter(self.spans.iter().map(|span| offsets.narrow(0, span.bags.end, 1)));
        let mut start = 0;
        for (span, end) in self.spans.iter_mut().zip(self.verdict.report_now(&ends)?) {
            span.positions = start..end;
            start = end;
        }
        self.are_spans_exact = true;
        Ok(())
    }

    /// What a mean divides each bag's sum by: its look-ups that lie in their table. It is i32.
    pub fn divisors(&self) -> Result<Option<Array<'a>>> {
        if self.batch.pooling != Pooling::Mean {
            return Ok(None);
        }
        let counted = Array::scratch(self.call, DType::I32, &[self.lookups.len()])?;
        let pass = Pass::new(self.call);
        pass.store(&counted, self.lookups.load_is_valid(&pass));
        pass.map()?;
        let divisors = Array::scratch(self.call, DType::I32, &[self.batch.bags() as i64])?;
        count_into(self.call, &divisors, &counted, &self.bag_of)?;
        Ok(Some(divisors))
    }

    /// Stores `value`, which is for the look-ups of a chunk, but leaves those of other spans as they are.
    pub fn store_own(&self, pass: &Pass<'a>, span: &TableSpan, chunk: Chunk, output: &Array<'a>, value: Expr) {
        if self.are_spans_exact {
            return pass.store(output, value);
        }
        let bags = pass.integer(Number::I64, span.bags.end - span.bags.start);
        pass.store(output, is_in_range(self.load_bag(pass, span, chunk), bags).select(value, pass.load(output)));
    }

    /// The bag of each of a chunk's look-ups, counted from the span's first.
    pub fn load_bag<'p>(&self, pass: &'p Pass<'a>, span: &TableSpan, chunk: Chunk) -> Expr<'p> {
        pass.load(&chunk.of(&self.bag_of)).cast(Number::I64) - pass.integer(Number::I64, span.bags.start)
    }

    /// Whether each of a chunk's look-ups lies in its table.
    pub fn load_is_valid<'p>(&self, pass: &'p Pass<'a>, chunk: Chunk) -> Expr<'p> {
        is_in_range(pass.load(&chunk.of(&self.lookups.indices)), pass.load(&chunk.of(&self.lookups.origins.table_rows)))
    }
}

/// Makes each of `totals` the sum of the integers that `places` send to it.
fn count_into(call: &Call, totals: &Array, counts: &Array, places: &Array) -> Result {
    fill(call, totals, 0.0)?;
    let flags = OPDOCK_INDEX_SKIP | OPDOCK_INDEX_ANY_ORDER;
    scatter(call, &totals.unsqueeze(1), counts, &[places], Some(Combine::Sum), flags)
}

/// A look-up's bag is the number of bags after the first that start at or before it.
fn bag_of_each<'a>(call: &'a Call, offsets: &Array<'a>, count: i64) -> Result<Array<'a>> {
    let later_starts = offsets.narrow(0, 1, (offsets.size(0) - 2).max(0));
    let one = Array::scratch(call, DType::I32, &[1])?;
    fill(call, &one, 1.0)?;
    let bag_of = Array::scratch(call, DType::I32, &[count])?;
    count_into(call, &bag_of, &one.expand(later_starts.shape()), &later_starts)?;
    scan(call, &bag_of, &bag_of, 0, Combine::Sum)?;
    Ok(bag_of)
}

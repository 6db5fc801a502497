//! `embedding_bags_forward`: gathers rows, and adds each to its bag in the order of the look-ups.

use super::bags::{Bags, TableSpan, Wait};
use super::chunks::{Buffers, as_rows, gather_rows};
use opdock_sdk::compose::{Array, Combine, Pass, fill, scatter};
use opdock_sdk::embedding::{Batch, Block, Pooling};
use opdock_sdk::ops::{OPDOCK_INDEX_SKIP, opdock_embedding_bags_forward_args};
use opdock_sdk::program::Number;
use opdock_sdk::{Call, DType, Result};

pub fn run(call: &Call, args: &opdock_embedding_bags_forward_args) -> Result {
    let bags = Bags::new(call, Batch::try_from(args)?, args.output, Wait::IfCheaper)?;
    let buffers = Buffers::new(call, args.weights, bags.lookups.len());
    let rows = buffers.for_rows(args.weights[0].dtype(), 0)?;
    let output = Array::of_output(args.output);
    if bags.batch.pooling == Pooling::None {
        return bags.spans.iter().try_for_each(|span| copy_rows(call, &bags, span, &rows, &output));
    }
    let terms = if rows.dtype() == DType::F32 { rows.clone() } else { buffers.for_rows(DType::F32, 0)? };
    let slots = buffers.for_column(DType::I64)?;
    let pool = Pool { call, divisors: bags.divisors()?, bags: &bags, rows, terms, slots };
    for span in &bags.spans {
        let sums = pool.sum(span)?;
        span.blocks.iter().try_for_each(|block| pool.store(span, block, &sums, &output))?;
    }
    Ok(())
}

fn copy_rows<'a>(
    call: &'a Call,
    bags: &Bags<'a>,
    span: &TableSpan<'a>,
    buffer: &Array<'a>,
    output: &Array<'a>,
) -> Result {
    for chunk in span.chunks() {
        let indices = chunk.of(&bags.lookups.indices);
        let output = output.narrow(0, chunk.start, chunk.len);
        if bags.are_spans_exact && output.dtype() == buffer.dtype() {
            gather_rows(call, &output, &span.weights, &indices)?;
            continue;
        }
        let rows = chunk.rows_in(buffer);
        gather_rows(call, &rows, &span.weights, &indices)?;
        let pass = Pass::new(call);
        bags.store_own(&pass, span, chunk, &output, pass.load(&rows));
        pass.map()?;
    }
    Ok(())
}

struct Pool<'a> {
    call: &'a Call,
    bags: &'a Bags<'a>,
    divisors: Option<Array<'a>>,
    // Buffers for a chunk: its rows as they are stored, those rows in f32 and weighted, and their bags.
    rows: Array<'a>,
    terms: Array<'a>,
    slots: Array<'a>,
}

impl<'a> Pool<'a> {
    /// Sums the rows of each of a span's bags, into `[bags, width]` of f32.
    fn sum(&self, span: &TableSpan<'a>) -> Result<Array<'a>> {
        let Self { call, bags, .. } = *self;
        let sums = Array::scratch(call, DType::F32, &[span.bags.end - span.bags.start, span.width()])?;
        fill(call, &sums, 0.0)?;
        let factors = bags.batch.per_sample_weights.map(Array::of);
        for chunk in span.chunks() {
            let [rows, terms] = [&self.rows, &self.terms].map(|buffer| chunk.rows_in(buffer));
            gather_rows(call, &rows, &span.weights, &chunk.of(&bags.lookups.indices))?;
            if factors.is_some() || rows.dtype() != DType::F32 {
                let pass = Pass::new(call);
                let row = pass.load(&rows);
                pass.store(&terms, factors.as_ref().map_or(row, |factors| row * pass.load(&chunk.of(factors))));
                pass.map()?;
            }
            // The look-ups of other spans, and bad ones, get a slot out of range.
            let slots = chunk.column_in(&self.slots);
            let pass = Pass::new(call);
            pass.store(&slots, bags.load_is_valid(&pass, chunk).select(bags.load_bag(&pass, span, chunk), -1_i64));
            pass.map()?;
            scatter(call, &sums.unsqueeze(1), &terms, &[&slots], Some(Combine::Sum), OPDOCK_INDEX_SKIP)?;
        }
        Ok(sums)
    }

    fn store(&self, span: &TableSpan, block: &Block, sums: &Array<'a>, output: &Array<'a>) -> Result {
        let first_bag = block.first_bag as i64;
        let bags = block.bags as i64;
        let start = block.start as i64;
        let results = match self.bags.batch.batch_sizes {
            Some(_) => as_rows(output, start, bags, span.width()),
            None => output.narrow(1, start, span.width()),
        };
        let pass = Pass::new(self.call);
        let mut result = pass.load(&sums.narrow(0, first_bag - span.bags.start, bags));
        if let Some(divisors) = &self.divisors {
            let divisor = pass.load(&divisors.narrow(0, first_bag, bags).unsqueeze(1));
            result = result / divisor.maximum(1_i64).cast(Number::F32);
        }
        pass.store(&results, result);
        pass.map()
    }
}

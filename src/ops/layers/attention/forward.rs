//! Each block of queries runs over its blocks of keys, and keeps a running softmax.

use super::blocks::{COLUMN, Costs, Span};
use super::scores::{Block, Inputs, Scores, shift, stack, stacked};
use crate::ops::layers::scratch::is_wide;
use opdock_sdk::compose::{Array, Buffer, Combine, Pass, Tile, fill, matmul};
use opdock_sdk::ops::opdock_attention_args;
use opdock_sdk::{Call, Result};

pub fn run(call: &Call, args: &opdock_attention_args) -> Result {
    if args.query.shape()[..3].contains(&0) {
        return Ok(());
    }
    let widths = args.query.shape()[3].saturating_add(args.value.shape()[3]);
    let per_key = if is_wide(&Array::of(args.key)) { 0 } else { widths };
    let opdock_attention_args { query, key, value, mask, scale, flags, dropout, dropout_seed, dropout_offset, .. } =
        *args;
    let inputs = Inputs { query, key, value, mask, scale, flags, dropout, dropout_seed, dropout_offset };
    let scores = Scores::new(call, inputs, &Costs { query: widths.saturating_add(4), key: per_key, score: 1 })?;
    let mut forward = Forward {
        scores: &scores,
        output: scores.by_group(Array::of_output(args.output)),
        log_sum_exp: args.log_sum_exp.map(|it| scores.by_group(Array::of_output(it).unsqueeze(3))),
        query: scores.buffer(),
        key: scores.buffer(),
        value: scores.buffer(),
        weights: scores.buffer(),
        greatest: scores.buffer(),
        total: scores.buffer(),
        weighted: scores.buffer(),
        latest_greatest: scores.buffer(),
        latest_total: scores.buffer(),
    };
    for groups in scores.blocks.groups() {
        scores.blocks.queries().try_for_each(|queries| forward.attend(groups, queries))?;
    }
    Ok(())
}

/// For each query, over the keys so far: the greatest score, and the sums of `weight = exp(score - greatest)` and of
/// `weight * value`.
struct Running<'a> {
    greatest: Array<'a>,
    total: Array<'a>,
    weighted: Array<'a>,
}

struct Forward<'s, 'a> {
    scores: &'s Scores<'a>,
    output: Array<'a>,
    log_sum_exp: Option<Array<'a>>,
    query: Buffer<'a>,
    key: Buffer<'a>,
    value: Buffer<'a>,
    weights: Buffer<'a>,
    // These three hold the `Running` values.
    greatest: Buffer<'a>,
    total: Buffer<'a>,
    weighted: Buffer<'a>,
    // These two are for a block of keys after the first.
    latest_greatest: Buffer<'a>,
    latest_total: Buffer<'a>,
}

impl<'a> Forward<'_, 'a> {
    fn attend(&mut self, groups: Tile, queries: Span) -> Result {
        let scores = self.scores;
        let block = Block { groups, queries, keys: Span { start: 0, count: 0 } };
        let output = block.of_queries(&self.output);
        let log_sum_exp = self.log_sum_exp.as_ref().map(|it| block.of_queries(it));
        if scores.blocks.keys_seen_by(queries).next().is_none() {
            fill(scores.call, &output, 0.0)?;
            return log_sum_exp.map_or(Ok(()), |it| fill(scores.call, &it, f64::NEG_INFINITY));
        }
        let running = Running {
            greatest: scores.take(&block, 1, &mut self.greatest)?,
            total: scores.take(&block, 1, &mut self.total)?,
            weighted: scores.take(&block, output.size(COLUMN), &mut self.weighted)?,
        };
        let query = stack(&block.of_queries(&scores.query), &mut self.query)?;
        for keys in scores.blocks.keys_seen_by(queries) {
            self.add_keys(&Block { keys, ..block }, &query, &running)?;
        }

        // The greatest score has a weight of 1, so only a query that sees nothing has a smaller total.
        let pass = Pass::new(scores.call);
        pass.store(&output, pass.load(&running.weighted) / pass.load(&running.total).maximum(f32::MIN_POSITIVE as f64));
        pass.map()?;
        let Some(log_sum_exp) = log_sum_exp else { return Ok(()) };
        let pass = Pass::new(scores.call);
        pass.store(&log_sum_exp, pass.load(&running.greatest) + pass.load(&running.total).log());
        pass.map()
    }

    fn add_keys(&mut self, block: &Block, query: &Array<'a>, running: &Running<'a>) -> Result {
        let (scores, call) = (self.scores, self.scores.call);
        let is_first = block.keys.start == 0;
        let key = stack(&block.of_keys(&scores.key), &mut self.key)?;
        let weights = scores.compute(block, query, &key, &mut self.weights)?;
        let (greatest, total) = if is_first {
            (running.greatest.clone(), running.total.clone())
        } else {
            (scores.take(block, 1, &mut self.latest_greatest)?, scores.take(block, 1, &mut self.latest_total)?)
        };
        reduce_rows(call, &greatest, &weights, Combine::Max)?;
        if !is_first {
            let pass = Pass::new(call);
            pass.store(&greatest, pass.load(&greatest).maximum(pass.load(&running.greatest)));
            pass.map()?;
        }
        let pass = Pass::new(call);
        pass.store(&weights, (pass.load(&weights) - shift(pass.load(&greatest))).exp());
        pass.map()?;
        reduce_rows(call, &total, &weights, Combine::Sum)?;

        let pass = Pass::new(call);
        if let Some(factor) = scores.dropout(&pass, block) {
            pass.store(&weights, pass.load(&weights) * factor);
            pass.map()?;
        }
        if !is_first {
            running.rebase(call, &greatest, &total)?;
        }
        let value = stack(&block.of_keys(&scores.value), &mut self.value)?;
        let weighted = stacked(&running.weighted);
        matmul(call, &weighted, 1.0, &stacked(&weights), &value, if is_first { None } else { Some((1.0, &weighted)) })
    }
}

impl<'a> Running<'a> {
    /// Takes `greatest` as the base of its weights, and adds a `total` that has that base. It spoils `greatest`.
    fn rebase(&self, call: &'a Call, greatest: &Array<'a>, total: &Array<'a>) -> Result {
        let factors = greatest;
        let pass = Pass::new(call);
        let new_base = pass.load(greatest);
        let factor = (pass.load(&self.greatest) - shift(new_base)).exp();
        pass.store(&self.total, pass.load(&self.total) * factor + pass.load(total));
        pass.store(&self.greatest, new_base);
        pass.store(factors, factor);
        pass.map()?;

        let pass = Pass::new(call);
        pass.store(&self.weighted, pass.load(&self.weighted) * pass.load(factors));
        pass.map()
    }
}

fn reduce_rows<'a>(call: &'a Call, result: &Array<'a>, array: &Array<'a>, combine: Combine) -> Result {
    let pass = Pass::new(call);
    pass.store(result, pass.load(array));
    pass.reduce(combine, &[COLUMN])
}

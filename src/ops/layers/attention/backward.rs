//! Recomputes each block's weights from the saved `log_sum_exp`, and adds the block's part to each gradient.

use super::blocks::{COLUMN, Costs, HEAD, ROW, Span};
use super::scores::{Block, Inputs, Scores, shift, stack, stacked, transposed};
use crate::ops::layers::accumulator::Accumulator;
use crate::ops::layers::scratch::is_wide;
use opdock_sdk::compose::{Array, Buffer, Combine, Pass, Tile, fill, matmul};
use opdock_sdk::ops::opdock_attention_backward_args;
use opdock_sdk::{Call, Result};

pub fn run(call: &Call, args: &opdock_attention_backward_args) -> Result {
    let gradients = [args.grad_query, args.grad_key, args.grad_value, args.grad_mask];
    let gradients = gradients.map(|gradient| gradient.map(Array::of_output));
    if args.output.is_empty() || args.key.shape()[2] == 0 {
        return gradients.iter().flatten().try_for_each(|gradient| fill(call, gradient, 0.0));
    }
    let is_wide = is_wide(&Array::of(args.query));
    let widths = args.query.shape()[3].saturating_add(args.value.shape()[3]).saturating_mul(2);
    let costs =
        Costs { query: widths, key: if is_wide { 0 } else { widths }, score: 2 + i64::from(args.grad_mask.is_some()) };
    let scores = Scores::new(call, inputs(args), &costs)?;
    let [grad_query, grad_key, grad_value, grad_mask] = gradients;
    let grad_query = grad_query.map(|gradient| scores.by_group(gradient));
    let [grad_key, grad_value] = [grad_key, grad_value].map(|gradient| gradient.map(|it| it.unsqueeze(HEAD)));

    let mut backward = Backward::new(&scores, args);
    let mut mask_sums = accumulator(call, grad_mask.map(|gradient| scores.by_group(gradient)), &mut scores.buffer())?;
    // Sums for the queries' gradient must last through all keys. Where only the gradient itself is large enough to
    // hold them, and it is too narrow, it gets a sweep of its own.
    let is_one_sweep = is_wide || scores.blocks.has_one_block_of_keys();
    let (early_query, late_query) = if is_one_sweep { (grad_query, None) } else { (None, grad_query) };
    for groups in scores.blocks.groups() {
        for keys in scores.blocks.keys() {
            backward.sweep_queries(groups, keys, [&early_query, &grad_key, &grad_value], &mut mask_sums)?;
        }
        if let Some(grad_query) = &late_query {
            scores.blocks.queries().try_for_each(|queries| backward.sweep_keys(groups, queries, grad_query))?;
        }
    }
    finish(mask_sums)
}

fn inputs<'a>(args: &opdock_attention_backward_args<'a>) -> Inputs<'a> {
    let opdock_attention_backward_args {
        query,
        key,
        value,
        mask,
        scale,
        flags,
        dropout,
        dropout_seed,
        dropout_offset,
        ..
    } = *args;
    Inputs { query, key, value, mask, scale, flags, dropout, dropout_seed, dropout_offset }
}

fn accumulator<'a>(
    call: &'a Call,
    result: Option<Array<'a>>,
    buffer: &mut Buffer<'a>,
) -> Result<Option<Accumulator<'a>>> {
    result.map(|result| Accumulator::new(call, &result, result.shape(), buffer)).transpose()
}

fn finish(sums: Option<Accumulator>) -> Result {
    sums.map_or(Ok(()), Accumulator::finish)
}

/// One block's inputs, stacked, and what follows from them.
struct Factors<'a> {
    query: Array<'a>,
    key: Array<'a>,
    grad_output: Array<'a>,
    /// After dropout.
    weights: Array<'a>,
    grad_scores: Array<'a>,
}

struct Backward<'s, 'a> {
    scores: &'s Scores<'a>,
    grad_output: Array<'a>,
    output: Array<'a>,
    log_sum_exp: Array<'a>,
    query: Buffer<'a>,
    key: Buffer<'a>,
    value: Buffer<'a>,
    stacked_grad_output: Buffer<'a>,
    query_sums: Buffer<'a>,
    key_sums: Buffer<'a>,
    value_sums: Buffer<'a>,
    mask_terms: Buffer<'a>,
    weights: Buffer<'a>,
    grad_scores: Buffer<'a>,
    means: Buffer<'a>,
}

impl<'s, 'a> Backward<'s, 'a> {
    fn new(scores: &'s Scores<'a>, args: &opdock_attention_backward_args<'a>) -> Self {
        Self {
            scores,
            grad_output: scores.by_group(Array::of(args.grad_output)),
            output: scores.by_group(Array::of(args.output)),
            log_sum_exp: scores.by_group(Array::of(args.log_sum_exp).unsqueeze(3)),
            query: scores.buffer(),
            key: scores.buffer(),
            value: scores.buffer(),
            stacked_grad_output: scores.buffer(),
            query_sums: scores.buffer(),
            key_sums: scores.buffer(),
            value_sums: scores.buffer(),
            mask_terms: scores.buffer(),
            weights: scores.buffer(),
            grad_scores: scores.buffer(),
            means: scores.buffer(),
        }
    }

    /// Completes the gradients of these keys and their values, and adds to those of the queries and the mask.
    fn sweep_queries(
        &mut self,
        groups: Tile,
        keys: Span,
        [grad_query, grad_key, grad_value]: [&Option<Array<'a>>; 3],
        mask_sums: &mut Option<Accumulator<'a>>,
    ) -> Result {
        let Scores { call, blocks, inputs, .. } = self.scores;
        let of_keys = |gradient: &Option<Array<'a>>| gradient.as_ref().map(|it| keys.of(&groups.of(it), ROW));
        let mut key_sums = accumulator(call, of_keys(grad_key), &mut self.key_sums)?;
        let mut value_sums = accumulator(call, of_keys(grad_value), &mut self.value_sums)?;
        for queries in blocks.queries() {
            let block = Block { groups, queries, keys };
            let query_part = grad_query.as_ref().map(|gradient| block.of_queries(gradient));
            let Some(seen) = blocks.seen(queries, keys) else {
                if let (Some(part), 0) = (&query_part, keys.start) {
                    fill(call, part, 0.0)?;
                }
                continue;
            };
            let block = Block { keys: seen, ..block };
            let Factors { query, key, grad_output, weights, grad_scores } = self.factors(&block)?;
            let products =
                [(&mut key_sums, inputs.scale, &grad_scores, &query), (&mut value_sums, 1.0, &weights, &grad_output)];
            for (sums, alpha, by_key, by_query) in products {
                let Some(sums) = sums else { continue };
                sums.add_product(
                    &sums.sums().narrow(ROW, 0, seen.count),
                    alpha,
                    &transposed(&stacked(by_key)),
                    by_query,
                )?;
            }
            if let Some(sums) = accumulator(call, query_part, &mut self.query_sums)? {
                let mut sums = if keys.start > 0 { sums.resumed() } else { sums };
                sums.add_product(&sums.sums().clone(), inputs.scale, &grad_scores, &key)?;
                sums.finish()?;
            }
            if let Some(sums) = mask_sums {
                sums.add_terms(&block.of_scores(sums.sums()), &grad_scores, &mut self.mask_terms)?;
            }
        }
        finish(key_sums)?;
        finish(value_sums)
    }

    /// Completes the gradient of these queries.
    fn sweep_keys(&mut self, groups: Tile, queries: Span, grad_query: &Array<'a>) -> Result {
        let Scores { call, blocks, inputs, .. } = self.scores;
        let part = queries.of(&groups.of(grad_query), ROW);
        let mut sums = Accumulator::new(call, &part, part.shape(), &mut self.query_sums)?;
        for keys in blocks.keys_seen_by(queries) {
            let factors = self.factors(&Block { groups, queries, keys })?;
            sums.add_product(&sums.sums().clone(), inputs.scale, &factors.grad_scores, &factors.key)?;
        }
        sums.finish()
    }

    fn factors(&mut self, block: &Block) -> Result<Factors<'a>> {
        let (scores, call) = (self.scores, self.scores.call);
        let query = stack(&block.of_queries(&scores.query), &mut self.query)?;
        let key = stack(&block.of_keys(&scores.key), &mut self.key)?;
        let value = stack(&block.of_keys(&scores.value), &mut self.value)?;
        let grad_output = stack(&block.of_queries(&self.grad_output), &mut self.stacked_grad_output)?;

        // The mean of the weights' gradients under the softmax, which needs no pass over the keys.
        let means = scores.take(block, 1, &mut self.means)?;
        let pass = Pass::new(call);
        pass.store(
            &means,
            pass.load(&block.of_queries(&self.grad_output)) * pass.load(&block.of_queries(&self.output)),
        );
        pass.reduce(Combine::Sum, &[COLUMN])?;

        let weights = scores.compute(block, &query, &key, &mut self.weights)?;
        let grad_scores = scores.take(block, block.keys.count, &mut self.grad_scores)?;
        matmul(call, &stacked(&grad_scores), 1.0, &grad_output, &transposed(&value), None)?;
        let pass = Pass::new(call);
        let weight = (pass.load(&weights) - shift(pass.load(&block.of_queries(&self.log_sum_exp)))).exp();
        let kept = scores.dropout(&pass, block).map_or(weight, |factor| weight * factor);
        pass.store(&grad_scores, kept * pass.load(&grad_scores) - weight * pass.load(&means));
        pass.store(&weights, kept);
        pass.map()?;
        Ok(Factors { query, key, grad_output, weights, grad_scores })
    }
}

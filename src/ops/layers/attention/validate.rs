//! What makes a call of attention or of its gradients valid.

use crate::ops::expect::{broadcasts, exactly, floats, known_flags};
use opdock_sdk::ops::*;
use opdock_sdk::{DType, Error, Result, Tensor, TensorArgument, ensure};

pub fn forward(args: &opdock_attention_args) -> Result {
    inputs(args.query, args.key, args.value, args.mask)?;
    numbers(args.scale, args.flags, args.dropout)?;
    results(args.query, args.value, args.output, args.log_sum_exp)
}

pub fn backward(args: &opdock_attention_backward_args) -> Result {
    inputs(args.query, args.key, args.value, args.mask)?;
    numbers(args.scale, args.flags, args.dropout)?;
    results(args.query, args.value, args.output, args.log_sum_exp)?;
    like("grad_output", args.grad_output, args.output)?;
    like("grad_query", args.grad_query, args.query)?;
    like("grad_key", args.grad_key, args.key)?;
    like("grad_value", args.grad_value, args.value)?;
    match (args.mask, args.grad_mask) {
        (_, None) => Ok(()),
        (Some(mask), grad_mask) if mask.dtype().is_float() => like("grad_mask", grad_mask, mask),
        _ => Err(Error::invalid("argument 'grad_mask': it needs a mask of floats")),
    }
}

fn like<'a>(name: &str, gradient: impl TensorArgument<'a>, tensor: &Tensor) -> Result {
    exactly(name, gradient, tensor.dtype(), tensor.shape())
}

fn inputs(query: &Tensor, key: &Tensor, value: &Tensor, mask: Option<&Tensor>) -> Result {
    for (name, tensor) in [("query", query), ("key", key), ("value", value)] {
        floats(name, tensor, 4..=4)?;
    }
    let [batch, heads, queries, depth] = [0, 1, 2, 3].map(|dim| query.shape()[dim]);
    let (groups, keys) = (key.shape()[1], key.shape()[2]);
    exactly("key", key, query.dtype(), &[batch, groups, keys, depth])?;
    ensure!(
        heads.checked_rem(groups).unwrap_or(heads) == 0,
        "argument 'key': the heads of {key} do not divide those of the query, {query}"
    );
    exactly("value", value, query.dtype(), &[batch, groups, keys, value.shape()[3]])?;
    let scores = [batch, heads, queries, keys];
    let bytes = scores.iter().try_fold(size_of::<f64>() as i64, |bytes, &size| bytes.checked_mul(size.max(1)));
    ensure!(bytes.is_some(), "argument 'key': the scores, {scores:?}, would number 2^60 or more");
    if let Some(mask) = mask {
        let dtype = query.dtype();
        ensure!(
            [DType::Bool, dtype, dtype.statistics()].contains(&mask.dtype()) && broadcasts(mask.shape(), &scores),
            "argument 'mask': expected bool, {dtype} or that type widened, to broadcast to {scores:?}; got {mask}"
        );
    }
    Ok(())
}

fn numbers(scale: f64, flags: i64, dropout: f64) -> Result {
    ensure!(scale.is_finite(), "argument 'scale': expected a finite number, got {scale}");
    let both = OPDOCK_ATTENTION_CAUSAL | OPDOCK_ATTENTION_CAUSAL_FROM_END;
    known_flags(flags, both)?;
    ensure!(flags != both, "argument 'flags': the two causal flags exclude each other");
    ensure!((0.0..=1.0).contains(&dropout), "argument 'dropout': expected a probability from 0 to 1, got {dropout}");
    Ok(())
}

fn results<'a>(query: &Tensor, value: &Tensor, output: &Tensor, log_sum_exp: impl TensorArgument<'a>) -> Result {
    let rows = &query.shape()[..3];
    exactly("output", output, query.dtype(), &[rows, &value.shape()[3..]].concat())?;
    exactly("log_sum_exp", log_sum_exp, query.dtype().statistics(), rows)
}

//! The gradients.

use super::channels::{Data, Parameter, total_count};
use opdock_sdk::compose::{Array, Combine, Pass};
use opdock_sdk::ops::*;
use opdock_sdk::{Call, Result};

pub fn reduce(call: &Call, args: &opdock_batch_norm_backward_reduce_args) -> Result {
    let data = Data::of(args.input);
    let [sum_dy, sum_dy_xmu] = match [args.sum_dy, args.sum_dy_xmu] {
        [Some(sum_dy), Some(sum_dy_xmu)] => [sum_dy, sum_dy_xmu].map(Array::of_output),
        [sum_dy, sum_dy_xmu] => {
            let [first, second] = data.scratch_statistics(call)?;
            [sum_dy.map_or(first, Array::of_output), sum_dy_xmu.map_or(second, Array::of_output)]
        }
    };
    let pass = Pass::new(call);
    let centred = pass.load(&data.values) - data.load_per_channel(&pass, &Array::of(args.mean));
    let dy = pass.load(&Array::of(args.grad_output));
    pass.store(&data.align(&sum_dy), dy);
    pass.store(&data.align(&sum_dy_xmu), dy * centred);
    pass.reduce(Combine::Sum, &data.batch_dims())?;

    if args.grad_weight.is_none() && args.grad_bias.is_none() {
        return Ok(());
    }
    let pass = Pass::new(call);
    let gradient = |output| Parameter::new(Array::of_output(output), data.number());
    if let Some(grad_weight) = args.grad_weight {
        let sum = pass.load(&sum_dy_xmu);
        // An empty rank's share is 0 even where the batch's `invstd` is not finite.
        let product = sum.equal(0.0).select(sum, sum * pass.load(&Array::of(args.invstd)));
        gradient(grad_weight).store(&pass, product);
    }
    if let Some(grad_bias) = args.grad_bias {
        gradient(grad_bias).store(&pass, pass.load(&sum_dy));
    }
    pass.map()
}

pub fn elemt(call: &Call, args: &opdock_batch_norm_backward_elemt_args) -> Result {
    let data = Data::of(args.input);
    if data.values.is_empty() {
        return Ok(());
    }
    let total = total_count(call, &Array::of(args.counts))?;
    // A pass of their own keeps the divisions out of the pass over the data.
    let [mean_dy, slope, scale] = data.scratch_statistics(call)?;
    let pass = Pass::new(call);
    let count = pass.load(&total).cast(data.number());
    let invstd = pass.load(&Array::of(args.invstd));
    pass.store(&mean_dy, pass.load(&Array::of(args.sum_dy)) / count);
    pass.store(&slope, pass.load(&Array::of(args.sum_dy_xmu)) / count * invstd * invstd);
    let weighted = |weight| invstd * Parameter::new(Array::of(weight), data.number()).load(&pass);
    pass.store(&scale, args.weight.map_or(invstd, weighted));
    pass.map()?;

    let pass = Pass::new(call);
    let dy = pass.load(&Array::of(args.grad_output));
    let [mean, mean_dy, slope, scale] =
        [Array::of(args.mean), mean_dy, slope, scale].map(|array| data.load_per_channel(&pass, &array));
    pass.store(&Array::of_output(args.grad_input), (dy - mean_dy - (pass.load(&data.values) - mean) * slope) * scale);
    pass.map()
}

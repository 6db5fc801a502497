//! The gradients.

use super::channels::{Data, total_count};
use super::mask::Flags;
use super::parameter::Parameter;
use opdock_sdk::compose::{Array, Combine, Pass};
use opdock_sdk::ops::*;
use opdock_sdk::program::Expr;
use opdock_sdk::{Call, Result, Tensor};

/// The output's gradient, which is 0 wherever a mask says so.
struct Gradient<'a> {
    values: Array<'a>,
    is_kept: Option<Array<'a>>,
}

impl<'a> Gradient<'a> {
    fn whole(grad_output: &'a Tensor) -> Self {
        Self { values: Array::of(grad_output), is_kept: None }
    }

    fn masked(call: &'a Call, grad_output: &'a Tensor, mask: &'a Tensor) -> Result<Self> {
        if grad_output.is_empty() {
            return Ok(Self::whole(grad_output));
        }
        Ok(Self { values: Array::of(grad_output), is_kept: Some(Flags::unpack(call, grad_output, mask)?.of_elements) })
    }

    fn load<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        let value = pass.load(&self.values);
        self.is_kept.as_ref().map_or(value, |is_kept| pass.load(is_kept).select(value, 0.0))
    }
}

pub fn reduce(call: &Call, args: &opdock_batch_norm_backward_reduce_args) -> Result {
    reduce_gradient(call, args, &Gradient::whole(args.grad_output))
}

pub fn fused_reduce(call: &Call, args: &opdock_fused_batch_norm_backward_reduce_args) -> Result {
    reduce_gradient(call, &args.unfused(), &Gradient::masked(call, args.grad_output, args.mask)?)
}

fn reduce_gradient<'a>(call: &'a Call, args: &opdock_batch_norm_backward_reduce_args<'a>, dy: &Gradient<'a>) -> Result {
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
    let dy = dy.load(&pass);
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
    write_gradients(call, args, &Gradient::whole(args.grad_output), None)
}

pub fn fused_elemt(call: &Call, args: &opdock_fused_batch_norm_backward_elemt_args) -> Result {
    let dy = Gradient::masked(call, args.grad_output, args.mask)?;
    let grad_residual = args.grad_residual.map(Array::of_output);
    match (args.unfused(), grad_residual) {
        (Some(unfused), grad_residual) => write_gradients(call, &unfused, &dy, grad_residual),
        (None, Some(grad_residual)) => {
            let pass = Pass::new(call);
            pass.store(&grad_residual, dy.load(&pass));
            pass.map()
        }
        (None, None) => Ok(()),
    }
}

fn write_gradients<'a>(
    call: &'a Call,
    args: &opdock_batch_norm_backward_elemt_args<'a>,
    dy: &Gradient<'a>,
    grad_residual: Option<Array<'a>>,
) -> Result {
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
    let dy = dy.load(&pass);
    let [mean, mean_dy, slope, scale] =
        [Array::of(args.mean), mean_dy, slope, scale].map(|array| data.load_per_channel(&pass, &array));
    pass.store(&Array::of_output(args.grad_input), (dy - mean_dy - (pass.load(&data.values) - mean) * slope) * scale);
    if let Some(grad_residual) = grad_residual {
        pass.store(&grad_residual, dy);
    }
    pass.map()
}

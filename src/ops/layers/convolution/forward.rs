//! `output = weight @ columns`, tile by tile.

use super::columns::{Columns, Layout, Matrices, arrange_weight};
use super::problem::{BATCH, CHANNEL, Problem, SPATIAL};
use opdock_sdk::compose::{Array, Buffer, Combine, Dims, Pass, copy, fill, matmul};
use opdock_sdk::{Call, Result};

/// An image with this many pixels is worth a product of its own, which can go straight to its planes.
const LEAST_PIXELS_PER_PRODUCT: i64 = 192;

/// The bias is `[G, outputs]`.
pub fn run<'a>(call: &'a Call, problem: &Problem<'a>, bias: Option<&Array<'a>>) -> Result {
    if problem.output.is_empty() || problem.weight.is_empty() {
        return store_bias(call, &problem.output, bias);
    }
    let problem = &problem.without_idle_taps();
    if problem.is_direct() { sum_windows(call, problem, bias) } else { multiply(call, problem, bias) }
}

/// The result of a sum with no terms.
pub fn store_bias<'a>(call: &'a Call, output: &Array<'a>, bias: Option<&Array<'a>>) -> Result {
    match bias {
        Some(bias) => copy(call, output, &bias.unsqueeze_many(2, output.ndim() - SPATIAL)),
        None => fill(call, output, 0.0),
    }
}

fn sum_windows<'a>(call: &'a Call, problem: &Problem<'a>, bias: Option<&Array<'a>>) -> Result {
    let mut columns = Columns::new(call, problem, false);
    let terms = Dims::from_iter(SPATIAL..=SPATIAL + problem.axes.len());
    for tile in problem.tiles(call, 0, i64::MAX)? {
        let [windows, weight, output] = tile.broadcast(&columns.windows(&tile)?);
        let pass = Pass::new(call);
        let mut term = pass.load(&windows) * pass.load(&weight);
        if let Some(bias) = bias {
            // The first term carries the bias, so that the result is rounded once.
            let steps = Dims::from_iter((0..output.ndim()).map(|dim| i64::from(terms.contains(&dim))));
            let bias = pass.load(&bias.unsqueeze_many(2, output.ndim() - SPATIAL));
            term = term + pass.counter(0, &steps).equal(0).select(bias, 0.0);
        }
        pass.store(&output, term);
        pass.reduce(Combine::Sum, &terms)?;
    }
    Ok(())
}

fn multiply<'a>(call: &'a Call, problem: &Problem<'a>, bias: Option<&Array<'a>>) -> Result {
    let layout = Layout::of(&problem.output);
    let per_image = layout == Layout::Planes && problem.pixels() >= LEAST_PIXELS_PER_PRODUCT;
    let results = Matrices { layout, taps: 0, per_image };
    let mut columns = Columns::new(call, problem, per_image);
    let weight = weight_matrices(call, problem, columns.matrices.layout)?;
    let bias = bias.map(|bias| bias.unsqueeze(2));
    let product = |result: &Array<'a>, columns: &Array<'a>| {
        let [result, columns] = [result, columns].map(|it| if per_image { it.move_dim(2, BATCH) } else { it.clone() });
        matmul(call, &result, 1.0, &weight, &columns, bias.as_ref().map(|bias| (1.0, bias)))
    };

    let whole_result = results.view(&problem.output);
    if let Some(result) = &whole_result
        && columns.are_in_place(problem)
    {
        return product(result, &columns.of(problem)?);
    }
    let mut buffer = Buffer::new(call, problem.output.dtype());
    let per_pixel = problem.groups() * (problem.depth() + if whole_result.is_some() { 0 } else { problem.outputs() });
    for tile in problem.tiles(call, per_pixel, i64::MAX)? {
        let columns = columns.of(&tile)?;
        if let Some(result) = results.view(&tile.output) {
            product(&result, &columns)?;
            continue;
        }
        let dense = results.take(tile.output.shape(), &mut buffer)?;
        product(&results.view(&dense).expect("it was made for that"), &columns)?;
        copy(call, &tile.output, &dense)?;
    }
    Ok(())
}

/// `[G, outputs, depth]`.
fn weight_matrices<'a>(call: &'a Call, problem: &Problem<'a>, layout: Layout) -> Result<Array<'a>> {
    let (weight, shape) = arrange_weight(problem, layout);
    let mut order = Dims::from_iter(0..weight.ndim());
    // For an input's gradient the outputs and channels have changed places. A copy need not transpose them.
    if problem.weight.strides()[1].abs() < problem.weight.strides()[CHANNEL].abs() {
        order[1..].rotate_left(1);
    }
    Buffer::new(call, weight.dtype()).reshape_in_order(&weight, &shape, &order)
}

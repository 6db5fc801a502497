//! `gather` and `scatter`. Each has a table, which is the tensor that is indexed, and values at the indices' positions.

use super::nest::{Dims, Nest, Restrided, outermost_first, step_of};
use super::target::Target;
use opdock_sdk::abi::OPDOCK_OUT_OF_RANGE;
use opdock_sdk::compose::{Array, fill};
use opdock_sdk::ops::{Gather, OPDOCK_INDEX_SKIP, Scatter, opdock_gather_args, opdock_scatter_args};
use opdock_sdk::{Error, List, Result, Tensor, TensorList};

// The operands of the nest. The indices follow.
const TABLE: usize = 0;
const VALUES: usize = 1;
const INDICES: usize = 2;

struct Indexing<'a> {
    table: &'a Tensor,
    values: &'a Tensor,
    indices: &'a [&'a Tensor],
}

pub fn gather(target: &Target, args: &opdock_gather_args) -> Result {
    if args.output.is_empty() {
        return Ok(());
    }
    if args.input.is_empty() {
        fill(target.call(), &Array::of_output(args.output), 0.0)?;
        return nothing_is_in_range(args.input, args.flags);
    }
    let indexing = Indexing { table: args.input, values: args.output, indices: args.indices };
    let order = outermost_first(0..args.output.shape().len(), |dim| args.output.strides()[dim]);
    let mut nest = indexing.nest();
    indexing.append(&mut nest, &order);
    nest.add_loop_if_only(0);
    indexing.over(&nest, 0, |table, values, indices| {
        // SAFETY: the values of a gather are its output.
        let output = unsafe { values.output() };
        target.invoke::<Gather>(&opdock_gather_args { input: table.input(), indices, output, ..*args })
    })
}

pub fn scatter(target: &Target, args: &opdock_scatter_args) -> Result {
    if args.input.is_empty() {
        return Ok(());
    }
    if args.output.is_empty() {
        return nothing_is_in_range(args.output, args.flags);
    }
    let indexing = Indexing { table: args.output, values: args.input, indices: args.indices };
    let dims = 0..args.input.shape().len();
    let can_meet = |dim: &usize| args.output.shape()[args.indices.len() + dim] == 1;
    let mut nest = indexing.nest();
    // These keep their order, which decides the result.
    indexing.append(&mut nest, &Dims::from_iter(dims.clone().filter(can_meet)));
    let meeting_loops = nest.shape.len();
    let parallel = outermost_first(dims.filter(|dim| !can_meet(dim)), |dim| indexing.step(TABLE, dim));
    indexing.append(&mut nest, &parallel);
    nest.add_loop_if_only(0);
    indexing.over(&nest, meeting_loops, |table, values, indices| {
        // SAFETY: the table of a scatter is its output.
        let output = unsafe { table.output() };
        target.invoke::<Scatter>(&opdock_scatter_args { input: values.input(), indices, output, ..*args })
    })
}

fn nothing_is_in_range(table: &Tensor, flags: i64) -> Result {
    if flags & OPDOCK_INDEX_SKIP != 0 {
        return Ok(());
    }
    Err(Error::new(OPDOCK_OUT_OF_RANGE, format!("every index is out of range, since {table} is empty")))
}

impl Indexing<'_> {
    fn nest(&self) -> Nest {
        Nest::new(INDICES + self.indices.len())
    }

    fn step(&self, operand: usize, dim: usize) -> i64 {
        let ndim = self.values.shape().len();
        match operand {
            // Its indexed dimensions come before all of those that are broadcast.
            TABLE => step_of(self.table, dim, ndim),
            VALUES => step_of(self.values, dim, ndim),
            _ => step_of(self.indices[operand - INDICES], dim, ndim),
        }
    }

    fn append(&self, nest: &mut Nest, dims: &[usize]) {
        nest.append(self.values.shape(), dims, |operand, dim| self.step(operand, dim));
    }

    /// Gives `run` the table, the values and the indices. The table has a size of 1 in the first `meeting_loops`.
    fn over(
        &self,
        nest: &Nest,
        meeting_loops: usize,
        run: impl FnOnce(&Restrided, &Restrided, &TensorList) -> Result,
    ) -> Result {
        let indexed = self.indices.len();
        let mut shape = Dims::from_iter(self.table.shape()[..indexed].iter().chain(&*nest.shape).copied());
        shape[indexed..][..meeting_loops].fill(1);
        let strides = Dims::from_iter(self.table.strides()[..indexed].iter().chain(&*nest.steps[TABLE]).copied());
        // SAFETY: the loops visit each tensor's own elements, and the validator has checked their count.
        let (table, values, indices) = unsafe {
            let in_nest = |item: usize| Restrided::new(self.indices[item], &nest.shape, &nest.steps[INDICES + item]);
            (
                Restrided::new(self.table, &shape, &strides),
                Restrided::new(self.values, &nest.shape, &nest.steps[VALUES]),
                Vec::from_iter((0..indexed).map(in_nest)),
            )
        };
        run(&table, &values, &List::new(&Vec::from_iter(indices.iter().map(Restrided::input))))
    }
}

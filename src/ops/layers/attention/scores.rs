//! What both directions compute for a block: its masked scores, and which of them dropout keeps.

use super::blocks::{Blocks, COLUMN, Costs, HEAD, ROW, Span};
use crate::ops::layers::scratch::{self, wide};
use opdock_sdk::compose::{Array, Buffer, Pass, Tile, matmul};
use opdock_sdk::ops::*;
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, DType, Result, Tensor, row_major_strides};

/// The bits of a random number that dropout compares.
const RANDOM_BITS: i64 = 24;

#[derive(Clone, Copy)]
pub struct Block {
    pub groups: Tile,
    pub queries: Span,
    pub keys: Span,
}

impl Block {
    /// Its part of an array with a row for each query.
    pub fn of_queries<'a>(&self, array: &Array<'a>) -> Array<'a> {
        self.queries.of(&self.groups.of(array), ROW)
    }

    /// Its part of an array with a row for each key.
    pub fn of_keys<'a>(&self, array: &Array<'a>) -> Array<'a> {
        self.keys.of(&self.groups.of(array), ROW)
    }

    /// Its part of an array that is broadcast to the scores.
    pub fn of_scores<'a>(&self, array: &Array<'a>) -> Array<'a> {
        self.keys.of(&self.of_queries(array), COLUMN)
    }
}

/// The rows of all heads that share their keys, as one matrix of the buffer's type: `[B, G, 1, rows, columns]`.
pub fn stack<'a>(array: &Array<'a>, buffer: &mut Buffer<'a>) -> Result<Array<'a>> {
    buffer.reshape(array, &stacked_shape(array))
}

/// As `stack`, for scratch.
pub fn stacked<'a>(dense: &Array<'a>) -> Array<'a> {
    dense.view(&stacked_shape(dense)).expect("scratch is row-major")
}

fn stacked_shape(array: &Array) -> [i64; 5] {
    [array.size(0), array.size(1), 1, array.size(HEAD) * array.size(ROW), array.size(COLUMN)]
}

pub fn transposed<'a>(array: &Array<'a>) -> Array<'a> {
    array.transpose(ROW, COLUMN)
}

/// What to subtract from scores before `exp`. A row that is all -infinity then gives zeros, not NaN.
pub fn shift(greatest: Expr) -> Expr {
    greatest.equal(f64::NEG_INFINITY).select(greatest.like(0.0), greatest)
}

/// The arguments that both directions have.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub query: &'a Tensor,
    pub key: &'a Tensor,
    pub value: &'a Tensor,
    pub mask: Option<&'a Tensor>,
    pub scale: f64,
    pub flags: i64,
    pub dropout: f64,
    pub dropout_seed: i64,
    pub dropout_offset: i64,
}

pub struct Scores<'a> {
    pub call: &'a Call,
    pub query: Array<'a>,
    pub key: Array<'a>,
    pub value: Array<'a>,
    pub blocks: Blocks,
    pub inputs: Inputs<'a>,
}

impl<'a> Scores<'a> {
    pub fn new(call: &'a Call, inputs: Inputs<'a>, costs: &Costs) -> Result<Self> {
        let [key, value] = [inputs.key, inputs.value].map(|tensor| Array::of(tensor).unsqueeze(HEAD));
        let query = Array::of(inputs.query).split(1, key.size(1));
        let shape = [query.size(0), query.size(1), query.size(HEAD), query.size(ROW), key.size(ROW)];
        let diagonal = match inputs.flags {
            OPDOCK_ATTENTION_CAUSAL => Some(0),
            OPDOCK_ATTENTION_CAUSAL_FROM_END => Some(shape[COLUMN] - shape[ROW]),
            _ => None,
        };
        let blocks = Blocks::new(shape, diagonal, costs, scratch::limit(call, wide(&query))?);
        Ok(Self { call, query, key, value, blocks, inputs })
    }

    /// Splits the heads of an array that is broadcast to `[B, H, rows, columns]`.
    pub fn by_group(&self, array: Array<'a>) -> Array<'a> {
        let array = array.unsqueeze_many(0, 4 - array.ndim());
        array.split(1, if array.size(1) == 1 { 1 } else { self.key.size(1) })
    }

    pub fn buffer(&self) -> Buffer<'a> {
        Buffer::new(self.call, wide(&self.query))
    }

    /// Row-major scratch with this many columns for each of the block's queries.
    pub fn take(&self, block: &Block, columns: i64, buffer: &mut Buffer<'a>) -> Result<Array<'a>> {
        let groups = block.groups.shape;
        buffer.take(&[groups[0], groups[1], self.query.size(HEAD), block.queries.count, columns])
    }

    /// The block's scores, in the buffer. `query` and `key` are its own, stacked.
    pub fn compute(
        &self,
        block: &Block,
        query: &Array<'a>,
        key: &Array<'a>,
        buffer: &mut Buffer<'a>,
    ) -> Result<Array<'a>> {
        let scores = self.take(block, block.keys.count, buffer)?;
        matmul(self.call, &stacked(&scores), self.inputs.scale, query, &transposed(key), None)?;
        if let Some(mask) = self.inputs.mask {
            let pass = Pass::new(self.call);
            let (score, given) = (pass.load(&scores), pass.load(&block.of_scores(&self.by_group(Array::of(mask)))));
            let is_bool = mask.dtype() == DType::Bool;
            pass.store(&scores, if is_bool { given.select(score, f64::NEG_INFINITY) } else { score + given });
            pass.map()?;
        }
        if let Some(diagonal) = self.blocks.diagonal {
            self.hide_later_keys(&scores, block.queries.start + diagonal - block.keys.start)?;
        }
        Ok(scores)
    }

    /// Row `i` keeps its columns up to `i + diagonal`. Those before the first row's last need no look.
    fn hide_later_keys(&self, scores: &Array<'a>, diagonal: i64) -> Result {
        if diagonal + 1 >= scores.size(COLUMN) {
            return Ok(());
        }
        let first = diagonal.max(0);
        let corner = scores.narrow(COLUMN, first, scores.size(COLUMN) - first);
        let pass = Pass::new(self.call);
        let is_seen = pass.counter(first - diagonal, &[0, 0, 0, -1, 1]).less_equal(0);
        pass.store(&corner, is_seen.select(pass.load(&corner), f64::NEG_INFINITY));
        pass.map()
    }

    /// What dropout multiplies each of the block's weights by, if there is any dropout.
    pub fn dropout<'p>(&self, pass: &'p Pass<'a>, block: &Block) -> Option<Expr<'p>> {
        let Inputs { dropout, dropout_seed, dropout_offset, .. } = self.inputs;
        if dropout == 0.0 {
            return None;
        }
        let mut steps = [0; 5];
        row_major_strides(&self.blocks.shape, &mut steps);
        let corner = [block.groups.start[0], block.groups.start[1], 0, block.queries.start, block.keys.start];
        let position = pass.counter(corner.iter().zip(steps).map(|(start, step)| start * step).sum(), &steps);
        let bits = pass.integer(Number::I64, dropout_seed).philox(pass.integer(Number::I64, dropout_offset), position);
        let random = bits.cast(Number::I32) & ((1 << RANDOM_BITS) - 1);
        let threshold = pass.integer(Number::I32, (dropout * f64::from(1 << RANDOM_BITS)) as i64);
        let kept = pass.real(self.query.number(), if dropout == 1.0 { 0.0 } else { 1.0 / (1.0 - dropout) });
        Some(random.greater_equal(threshold).select(kept, 0.0))
    }
}

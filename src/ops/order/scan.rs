//! `scan` as a tree of `map` calls, with linear work and about `log2(length)` launches.
//!
//! A line is cut into blocks. On the way up, each block's total goes to a line that is shorter by that factor, one
//! place further on. The scan of that line is what comes before each block, and on the way down the block goes on from
//! there. The shorter lines start as the operation's identity, and are padded to whole blocks.

use opdock_sdk::compose::{Array, Combine, Pass};
use opdock_sdk::ops::opdock_scan_args;
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Call, DType, Result};

/// With their positions, the results of a block are as many as a program may store.
const BLOCK: i64 = 4;

fn blocks_in(length: i64) -> i64 {
    (length + BLOCK - 1) / BLOCK
}

/// Values, with the scanned dimension first, and where each came from if the call asks for that.
#[derive(Clone)]
struct Lines<'a> {
    values: Array<'a>,
    positions: Positions<'a>,
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation for each view")]
enum Positions<'a> {
    Unwanted,
    /// Those of the call's input are not stored.
    Counted {
        start: i64,
        step: i64,
    },
    Stored(Array<'a>),
}

#[derive(Clone, Copy)]
struct Item<'p> {
    value: Expr<'p>,
    position: Option<Expr<'p>>,
}

impl<'a> Lines<'a> {
    fn len(&self) -> i64 {
        self.values.size(0)
    }

    fn stepped(&self, first: i64, count: i64, stride: i64) -> Self {
        let positions = match &self.positions {
            Positions::Unwanted => Positions::Unwanted,
            Positions::Counted { start, step } => {
                Positions::Counted { start: start + first * step, step: step * stride }
            }
            Positions::Stored(positions) => Positions::Stored(positions.stepped(0, first, count, stride)),
        };
        Self { values: self.values.stepped(0, first, count, stride), positions }
    }

    /// The first element of each of `count` blocks from `first_block`, then the second of each, and so on.
    fn lanes(&self, first_block: i64, count: i64) -> Vec<Self> {
        (0..BLOCK).map(|lane| self.stepped(first_block * BLOCK + lane, count, BLOCK)).collect()
    }

    fn store(&self, pass: &Pass<'a>, item: Item) {
        pass.store(&self.values, item.value);
        if let (Positions::Stored(positions), Some(position)) = (&self.positions, item.position) {
            pass.store(positions, position);
        }
    }
}

struct Scan<'a> {
    call: &'a Call,
    /// `None` for log-sum-exp.
    combine: Option<Combine>,
    number: Number,
    has_positions: bool,
}

pub fn run(call: &Call, args: &opdock_scan_args) -> Result {
    if args.input.is_empty() {
        return Ok(());
    }
    let dim = args.dimension as usize;
    let writable = |output| Array::of_output(output).transpose(0, dim);
    let output = Lines {
        values: writable(args.output),
        positions: args.positions.map_or(Positions::Unwanted, |positions| Positions::Stored(writable(positions))),
    };
    let has_positions = args.positions.is_some();
    let input = Lines {
        values: Array::of(args.input).transpose(0, dim),
        positions: if has_positions { Positions::Counted { start: 0, step: 1 } } else { Positions::Unwanted },
    };
    Scan { call, combine: Combine::new(args.reduction), number: output.values.number(), has_positions }
        .run(&input, &output)
}

impl<'a> Scan<'a> {
    fn run(&self, input: &Lines<'a>, output: &Lines<'a>) -> Result {
        let levels = self.levels(input)?;
        let whole_blocks = input.len() / BLOCK;
        let rest = input.len() % BLOCK;
        // A last block that is cut short takes the same program: it repeats an input, and its surplus is thrown away.
        let surplus = self.scratch(output, output.values.dtype(), (BLOCK - rest) % BLOCK)?;

        self.total_blocks(input, &levels[0])?;
        for pair in levels.windows(2) {
            self.total_blocks(&pair[0], &pair[1])?;
        }
        for pair in levels.windows(2).rev() {
            let blocks = pair[0].len() / BLOCK;
            let lanes = pair[0].lanes(0, blocks);
            self.scan_blocks(&pair[1].stepped(0, blocks, 1), &lanes, &lanes)?;
        }
        if whole_blocks > 0 {
            let before = levels[0].stepped(0, whole_blocks, 1);
            self.scan_blocks(&before, &input.lanes(0, whole_blocks), &output.lanes(0, whole_blocks))?;
        }
        if rest == 0 {
            return Ok(());
        }
        let last = |lines: &Lines<'a>, lane: i64| lines.stepped(whole_blocks * BLOCK + lane, 1, 1);
        let inputs = Vec::from_iter((0..BLOCK).map(|lane| last(input, lane.min(rest - 1))));
        let outputs = (0..rest).map(|lane| last(output, lane));
        let outputs = Vec::from_iter(outputs.chain((0..surplus.len()).map(|lane| surplus.stepped(lane, 1, 1))));
        self.scan_blocks(&levels[0].stepped(whole_blocks, 1, 1), &inputs, &outputs)
    }

    /// As many lines as `like` has, laid out as those are.
    fn scratch(&self, like: &Lines<'a>, dtype: DType, length: i64) -> Result<Lines<'a>> {
        let allocate = |dtype| like.values.scratch_resized(self.call, dtype, 0, length);
        let positions = if self.has_positions { Positions::Stored(allocate(DType::I64)?) } else { Positions::Unwanted };
        Ok(Lines { values: allocate(dtype)?, positions })
    }

    /// Ever shorter lines of the identity, each with a place for every block of the one before. The last has one.
    fn levels(&self, input: &Lines<'a>) -> Result<Vec<Lines<'a>>> {
        let mut lengths = Vec::new();
        let mut blocks = blocks_in(input.len());
        while blocks > 1 {
            blocks = blocks_in(blocks);
            lengths.push(blocks * BLOCK);
        }
        lengths.push(1);
        let all = self.scratch(input, self.number.dtype(), lengths.iter().sum())?;
        let pass = Pass::new(self.call);
        all.store(&pass, Item { value: self.identity(&pass), position: Some(pass.constant(Number::I64, 0_i64)) });
        pass.map()?;

        let mut end = 0;
        let take = |length: i64| {
            end += length;
            all.stepped(end - length, length, 1)
        };
        Ok(lengths.into_iter().map(take).collect())
    }

    /// Stores each block's total in the next place of `totals`. Nothing comes after the last block, so it is left out.
    fn total_blocks(&self, lines: &Lines<'a>, totals: &Lines<'a>) -> Result {
        let count = blocks_in(lines.len()) - 1;
        if count == 0 {
            return Ok(());
        }
        let pass = Pass::new(self.call);
        let items = lines.lanes(0, count).into_iter().map(|lane| self.load(&pass, &lane));
        let total = items.reduce(|earlier, later| self.combine(earlier, later)).expect("a block is not empty");
        totals.stepped(1, count, 1).store(&pass, total);
        pass.map()
    }

    fn scan_blocks(&self, before: &Lines<'a>, inputs: &[Lines<'a>], outputs: &[Lines<'a>]) -> Result {
        let pass = Pass::new(self.call);
        let mut total = self.load(&pass, before);
        for (input, output) in inputs.iter().zip(outputs) {
            total = self.combine(total, self.load(&pass, input));
            output.store(&pass, total);
        }
        pass.map()
    }

    fn load<'p>(&self, pass: &'p Pass<'a>, lines: &Lines<'a>) -> Item<'p> {
        let position = match &lines.positions {
            Positions::Unwanted => None,
            Positions::Counted { start, step } => {
                let mut steps = vec![0; lines.values.ndim()];
                steps[0] = *step;
                Some(pass.counter(*start, &steps))
            }
            Positions::Stored(positions) => Some(pass.load(positions)),
        };
        Item { value: pass.load(&lines.values).cast(self.number), position }
    }

    fn identity<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        let [least, greatest] = match self.number {
            Number::F32 | Number::F64 => [f64::NEG_INFINITY, f64::INFINITY],
            // The conversion to i64 saturates.
            Number::I64 => [i64::MIN as f64, i64::MAX as f64],
            Number::I32 => [i32::MIN.into(), i32::MAX.into()],
            Number::Bool => [0.0, 1.0],
        };
        let identity = match self.combine {
            Some(Combine::Sum) => 0.0,
            Some(Combine::Product) => 1.0,
            Some(Combine::Min) => greatest,
            Some(Combine::Max) | None => least,
        };
        pass.real(self.number, identity)
    }

    fn combine<'p>(&self, earlier: Item<'p>, later: Item<'p>) -> Item<'p> {
        let (a, b) = (earlier.value, later.value);
        let value = match (self.combine, self.number) {
            (Some(Combine::Min), _) => return choose(earlier, later, is_at_most(b, a)),
            (Some(Combine::Max), _) => return choose(earlier, later, is_at_most(a, b)),
            (Some(Combine::Sum), Number::Bool) => a | b,
            (Some(Combine::Product), Number::Bool) => a & b,
            (Some(Combine::Sum), _) => a + b,
            (Some(Combine::Product), _) => a * b,
            (None, _) => log_add_exp(a, b),
        };
        Item { value, position: None }
    }
}

fn log_add_exp<'p>(a: Expr<'p>, b: Expr<'p>) -> Expr<'p> {
    // Equal infinities have no difference.
    a.maximum(b) + a.equal(b).select(a.like(0.0), -(a - b).abs()).exp().log1p()
}

fn is_at_most<'p>(a: Expr<'p>, b: Expr<'p>) -> Expr<'p> {
    if a.number() == Number::Bool { !a | b } else { a.less_equal(b) }
}

/// `later` if it is NaN or `is_as_good`, and otherwise `earlier`.
fn choose<'p>(earlier: Item<'p>, later: Item<'p>, is_as_good: Expr<'p>) -> Item<'p> {
    let wins = if later.value.number().is_float() { is_as_good | later.value.is_nan() } else { is_as_good };
    let position = later.position.zip(earlier.position).map(|(later, earlier)| wins.select(later, earlier));
    Item { value: wins.select(later.value, earlier.value), position }
}

//! `sort` as a bitonic network over integer keys. A key is a value's place in the order and then its position, so no
//! two are equal and the sort is stable. Floats are handled as their bits, so none of this needs f64.
//!
//! For the first `k` of `n`, runs of about `k` are sorted and then merged in pairs, of which only the lesser half is
//! kept. That takes `n log^2 k` work.

use super::bitonic::Runs;
use opdock_sdk::abi::OPDOCK_MAX_DIMS;
use opdock_sdk::compose::{Array, Pass, gather};
use opdock_sdk::ops::{OPDOCK_INDEX_SKIP, opdock_sort_args};
use opdock_sdk::program::{Element, Expr, Number};
use opdock_sdk::{Call, DType, Result};

/// A key of one word has the position in this many low bits.
const POSITION_BITS: i64 = 32;
const POSITION_MASK: i64 = (1 << POSITION_BITS) - 1;

/// A call, with the sorted dimension first.
struct Sort<'a> {
    input: Array<'a>,
    values: Option<Array<'a>>,
    positions: Option<Array<'a>>,
    kept: i64,
    is_descending: bool,
}

pub fn run(call: &Call, args: &opdock_sort_args) -> Result {
    if args.output_shape().contains(&0) {
        return Ok(());
    }
    let dim = args.dimension as usize;
    let writable = |output| Array::of_output(output).transpose(0, dim);
    let sort = Sort {
        input: Array::of(args.input).transpose(0, dim),
        values: args.values.map(writable),
        positions: args.positions.map(writable),
        kept: args.output_shape()[dim],
        is_descending: args.is_descending(),
    };
    if sort.input.ndim() < OPDOCK_MAX_DIMS as usize {
        return sort.run(call);
    }
    // `gather` needs one dimension more than its output has.
    let shortest = (1..sort.input.ndim()).min_by_key(|&dim| sort.input.size(dim)).expect("there are many");
    (0..sort.input.size(shortest)).try_for_each(|position| sort.select(shortest, position).run(call))
}

impl<'a> Sort<'a> {
    fn select(&self, dim: usize, position: i64) -> Self {
        let select = |array: &Array<'a>| array.select(dim, position);
        let (values, positions) = (self.values.as_ref().map(select), self.positions.as_ref().map(select));
        Self { input: select(&self.input), values, positions, ..*self }
    }

    /// The input's shape, with another length of the lines.
    fn shape(&self, length: i64) -> Vec<i64> {
        [&[length], &self.input.shape()[1..]].concat()
    }

    fn run(&self, call: &'a Call) -> Result {
        let runs = self.keys(call)?;
        runs.sort(call)?;
        runs.keep_least(call)?;
        let positions = match &self.positions {
            Some(positions) => positions.clone(),
            None => self.input.scratch_resized(call, DType::I64, 0, self.kept)?,
        };
        self.read_positions(call, &runs, &positions)?;
        let Some(values) = &self.values else { return Ok(()) };
        gather(call, &as_integers(values), &as_integers(&self.input).unsqueeze(1), &[&positions], OPDOCK_INDEX_SKIP)
    }

    /// Makes a key for each value, in any place of its line. The places left over get a key that is greater than all.
    fn keys(&self, call: &'a Call) -> Result<Runs<'a>> {
        let length = self.input.size(0);
        let places = (self.kept as u64).next_power_of_two() as i64;
        let runs = (length + places - 1) / places;
        let is_one_word = self.input.dtype().size() <= 4 && length <= POSITION_MASK;
        let word_count = if is_one_word { 1 } else { 2 };
        let all = Array::scratch(call, DType::I64, &[word_count, places, runs, self.input.len() / length])?;
        let words = Vec::from_iter((0..word_count).map(|word| all.select(0, word)));
        let as_lines = |word: &Array<'a>| word.view(&self.shape(places * runs)).expect("it is row-major");

        let pass = Pass::new(call);
        let rank = self.load_rank(&pass) ^ pass.integer(Number::I64, -i64::from(self.is_descending));
        let position = pass.position(0, self.input.ndim());
        let key = if is_one_word { vec![rank << POSITION_BITS | position] } else { vec![rank, position] };
        for (word, value) in words.iter().zip(key) {
            pass.store(&as_lines(word).narrow(0, 0, length), value);
        }
        pass.map()?;

        if places * runs > length {
            let pass = Pass::new(call);
            for word in &words {
                let padding = as_lines(word).narrow(0, length, places * runs - length);
                pass.store(&padding, pass.integer(Number::I64, i64::MAX));
            }
            pass.map()?;
        }
        Ok(Runs { words })
    }

    /// An i64 that is ordered as the value is, and fits in as many bits.
    fn load_rank<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        let bits = pass.load(&as_integers(&self.input)).cast(Number::I64);
        let infinity = match self.input.element() {
            Element::F16 => half::f16::INFINITY.to_bits().into(),
            Element::BF16 => half::bf16::INFINITY.to_bits().into(),
            Element::F32 => f32::INFINITY.to_bits().into(),
            Element::F64 => f64::INFINITY.to_bits() as i64,
            Element::I64 | Element::I32 | Element::I16 | Element::I8 | Element::U8 | Element::Bool => return bits,
        };
        let all_but_the_sign = pass.integer(Number::I64, i64::MAX >> (64 - 8 * self.input.dtype().size()));
        let magnitude = bits & all_but_the_sign;
        let is_nan = magnitude.greater(pass.integer(Number::I64, infinity));
        is_nan.select(all_but_the_sign, bits.less(0_i64).select(-magnitude, magnitude))
    }

    fn read_positions(&self, call: &'a Call, runs: &Runs<'a>, positions: &Array<'a>) -> Result {
        let mut shape = vec![1; self.input.ndim()];
        shape[0] = self.kept;
        let stored_at = Array::scratch(call, DType::I64, &shape)?;
        let pass = Pass::new(call);
        let place = pass.position(0, shape.len());
        // The shift comes in two, as one of 64 would be none. The mask takes away the sign.
        let reversed =
            (reverse_bits(place) >> 1_i64 & i64::MAX) >> pass.integer(Number::I64, (63 - runs.bits()).into());
        pass.store(&stored_at, reversed);
        pass.map()?;

        let first_run = runs.words[runs.words.len() - 1].select(1, 0);
        let first_run = first_run.view(&self.shape(first_run.size(0))).expect("its lines are row-major");
        gather(call, positions, &first_run.unsqueeze(1), &[&stored_at], OPDOCK_INDEX_SKIP)?;
        if runs.words.len() > 1 {
            return Ok(());
        }
        let pass = Pass::new(call);
        pass.store(positions, pass.load(positions) & POSITION_MASK);
        pass.map()
    }
}

fn as_integers<'a>(array: &Array<'a>) -> Array<'a> {
    match array.element() {
        Element::F16 | Element::BF16 => array.reinterpret(DType::I16),
        Element::F32 => array.reinterpret(DType::I32),
        Element::F64 => array.reinterpret(DType::I64),
        Element::I64 | Element::I32 | Element::I16 | Element::I8 | Element::U8 | Element::Bool => array.clone(),
    }
}

/// Swaps neighbouring bits, then neighbouring pairs, and so on up to the two halves.
fn reverse_bits(word: Expr) -> Expr {
    [1_i64, 2, 4, 8, 16, 32].into_iter().fold(word, |word, width| {
        let low_groups = (u64::MAX / ((1 << width) + 1)) as i64;
        word >> width & low_groups | (word & low_groups) << width
    })
}

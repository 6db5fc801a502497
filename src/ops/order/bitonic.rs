//! Batcher's bitonic sort, in place, on many runs of keys at once.
//!
//! A run's places are stored in bit-reversed order. The network compares places that differ in one bit, and in the low
//! bits most often. So most launches read and write long stretches of adjacent memory.

use opdock_sdk::abi::OPDOCK_MAX_OUTPUTS;
use opdock_sdk::compose::{Array, Pass};
use opdock_sdk::program::Expr;
use opdock_sdk::{Call, Result};

/// Keys of one or two i64 words, the more significant first. Each word has an array `[places, runs, lines]`, where
/// the count of places is a power of two.
pub struct Runs<'a> {
    pub words: Vec<Array<'a>>,
}

impl<'a> Runs<'a> {
    /// The bits of a place.
    pub fn bits(&self) -> u32 {
        self.words[0].size(0).ilog2()
    }

    fn each_word(&self, view: impl Fn(&Array<'a>) -> Array<'a>) -> Self {
        Self { words: self.words.iter().map(view).collect() }
    }

    pub fn sort(&self, call: &'a Call) -> Result {
        (1..=self.bits()).try_for_each(|bits| self.merge(call, bits, true))
    }

    /// Leaves the least keys of all a line's sorted runs in its first run, in order.
    pub fn keep_least(&self, call: &'a Call) -> Result {
        let mut runs = self.words[0].size(1);
        while runs > 1 {
            let pairs = runs / 2;
            let first = self.each_word(|word| word.narrow(1, 0, pairs));
            let last_reversed = self.each_word(|word| word.narrow(1, runs - pairs, pairs).flip(0));
            exchange(call, &[&first, &last_reversed], &[&first, &last_reversed])?;
            first.merge(call, self.bits(), false)?;
            runs -= pairs;
        }
        Ok(())
    }

    /// Sorts each group of `2^bits` places. A group has two sorted halves, or else is bitonic.
    fn merge(&self, call: &'a Call, mut bits: u32, mut has_sorted_halves: bool) -> Result {
        let most_stages = (OPDOCK_MAX_OUTPUTS as usize / self.words.len()).ilog2();
        while bits > 0 {
            let stages = bits.min(most_stages);
            bits -= stages;
            let mut lanes = Vec::from_iter((0..1 << stages).map(|lane| self.lane(bits, stages, lane)));
            let half = lanes.len() / 2;
            if has_sorted_halves {
                // Reading the second half backwards makes the group bitonic. Its low bits may stay reversed, since
                // the reverse of a bitonic sequence is bitonic too.
                lanes[half..].iter_mut().for_each(|lane| *lane = lane.each_word(|word| word.flip(0)));
            }
            let outputs = Vec::from_iter(&lanes);
            let mut inputs = outputs.clone();
            if has_sorted_halves {
                inputs[half..].reverse();
            }
            exchange(call, &inputs, &outputs)?;
            has_sorted_halves = false;
        }
        Ok(())
    }

    /// The places whose `stages` bits above the `low_bits` are `lane`, as `[low bits, high bits, runs, lines]`.
    fn lane(&self, low_bits: u32, stages: u32, lane: u32) -> Self {
        let high = 1 << (self.bits() - low_bits - stages);
        let first = i64::from(lane.reverse_bits() >> (u32::BITS - stages)) * high;
        let places = |word: &Array<'a>| word.narrow(0, first, word.size(0) - first);
        self.each_word(|word| places(word).windows(0, [1 << low_bits, high], [high << stages, 1]))
    }
}

/// Sorts the bitonic sequence that runs across `inputs` at each position, in one launch.
fn exchange<'a>(call: &'a Call, inputs: &[&Runs<'a>], outputs: &[&Runs<'a>]) -> Result {
    let pass = Pass::new(call);
    let load = |lane: &&Runs<'a>| Vec::from_iter(lane.words.iter().map(|word| pass.load(word)));
    let mut keys = Vec::from_iter(inputs.iter().map(load));
    for distance in (0..keys.len().ilog2()).rev().map(|bit| 1 << bit) {
        for low in (0..keys.len()).filter(|low| low & distance == 0) {
            [keys[low], keys[low + distance]] = in_order(&keys[low], &keys[low + distance]);
        }
    }
    for (lane, key) in outputs.iter().zip(keys) {
        lane.words.iter().zip(key).for_each(|(word, value)| pass.store(word, value));
    }
    pass.map()
}

fn in_order<'p>(a: &[Expr<'p>], b: &[Expr<'p>]) -> [Vec<Expr<'p>>; 2] {
    let is_less = match (a, b) {
        ([a_high, a_low], [b_high, b_low]) => a_high.less(*b_high) | a_high.equal(*b_high) & a_low.less(*b_low),
        _ => a[0].less(b[0]),
    };
    [(a, b), (b, a)].map(|(then, otherwise)| then.iter().zip(otherwise).map(|(&x, &y)| is_less.select(x, y)).collect())
}

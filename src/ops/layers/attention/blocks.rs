//! Cuts attention into blocks whose scratch is bounded, and leaves out those that a causal mask hides.

use crate::ops::layers::scratch::product;
use opdock_sdk::compose::{Array, Tile, parts, tiles};

pub const HEAD: usize = 2;
pub const ROW: usize = 3;
pub const COLUMN: usize = 4;

/// More queries in a block would gain a product nothing, and leave less room for keys.
const MOST_QUERIES: i64 = 512;

/// A causal block computes half a square of scores in vain. So there are about this many blocks, within these sizes.
const CAUSAL_BLOCKS: i64 = 4;
const CAUSAL_QUERIES: (i64, i64) = (64, 256);

#[derive(Clone, Copy)]
pub struct Span {
    pub start: i64,
    pub count: i64,
}

impl Span {
    pub fn end(self) -> i64 {
        self.start + self.count
    }

    /// Its part of a dimension, unless that is broadcast.
    pub fn of<'a>(self, array: &Array<'a>, dim: usize) -> Array<'a> {
        if array.size(dim) == 1 { array.clone() } else { array.narrow(dim, self.start, self.count) }
    }
}

fn spans(size: i64, step: i64) -> impl DoubleEndedIterator<Item = Span> {
    (0..parts(size, step)).map(move |number| Span { start: number * step, count: step.min(size - number * step) })
}

/// The elements of scratch that a block needs for each of its queries, keys and scores.
pub struct Costs {
    pub query: i64,
    pub key: i64,
    pub score: i64,
}

pub struct Blocks {
    /// Of the scores.
    pub shape: [i64; 5],
    /// Query `i` sees the keys up to `i + diagonal`.
    pub diagonal: Option<i64>,
    queries: i64,
    keys: i64,
    /// How many of `[B, G]` a block may have.
    most_groups: i64,
}

impl Blocks {
    /// `limit` is in elements.
    pub fn new(shape: [i64; 5], diagonal: Option<i64>, costs: &Costs, limit: i64) -> Self {
        let [.., heads, all_queries, all_keys] = shape.map(|size| size.max(1));
        let cost = |queries: i64, keys: i64| {
            let per_query = product([keys, costs.score]).saturating_add(costs.query);
            product([heads, queries, per_query]).saturating_add(product([keys, costs.key]))
        };
        let most = match diagonal {
            Some(_) => (all_queries / CAUSAL_BLOCKS).clamp(CAUSAL_QUERIES.0, CAUSAL_QUERIES.1),
            None => MOST_QUERIES,
        };
        let even = |size: i64, most: i64| parts(size, parts(size, most));
        let mut queries = even(all_queries, most);
        while queries > 1 && cost(queries, all_keys.min(queries)) > limit {
            queries = parts(queries, 2);
        }
        let room = (limit - cost(queries, 0)) / (cost(queries, 1) - cost(queries, 0)).max(1);
        let keys = even(all_keys, room.max(1));
        Self { shape, diagonal, queries, keys, most_groups: limit / cost(queries, keys) }
    }

    /// Tiles of `[B, G]`.
    pub fn groups(&self) -> impl Iterator<Item = Tile> {
        tiles(&self.shape[..HEAD], &[0, 1], |shape| shape[0] * shape[1] <= self.most_groups)
    }

    /// From the last, which sees the most keys.
    pub fn queries(&self) -> impl Iterator<Item = Span> {
        spans(self.shape[ROW], self.queries).rev()
    }

    pub fn keys(&self) -> impl Iterator<Item = Span> {
        spans(self.shape[COLUMN], self.keys)
    }

    pub fn has_one_block_of_keys(&self) -> bool {
        self.shape[COLUMN] <= self.keys
    }

    /// Those of the keys that some of the queries see, if any.
    pub fn seen(&self, queries: Span, keys: Span) -> Option<Span> {
        let end = self.diagonal.map_or(keys.end(), |diagonal| keys.end().min(queries.end() + diagonal));
        (end > keys.start).then_some(Span { start: keys.start, count: end - keys.start })
    }

    pub fn keys_seen_by(&self, queries: Span) -> impl Iterator<Item = Span> {
        self.keys().map_while(move |keys| self.seen(queries, keys))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: Costs = Costs { query: 128, key: 128, score: 2 };

    #[test]
    fn a_block_keeps_to_the_limit_at_any_length() {
        for length in [1, 100, 5000, 1 << 20, 1 << 30] {
            let blocks = Blocks::new([4, 3, 2, length, length], None, &COSTS, 1 << 20);
            let Blocks { queries, keys, most_groups, .. } = blocks;
            assert!(most_groups >= 1 && most_groups * (2 * queries * (128 + 2 * keys) + 128 * keys) <= 1 << 20);
            assert!(queries.min(keys) >= length.min(128), "{queries} by {keys} at {length}");
        }
    }

    #[test]
    fn causal_blocks_leave_out_nearly_half_of_a_long_sequence() {
        let blocks = Blocks::new([1, 1, 1, 8192, 8192], Some(0), &COSTS, 1 << 20);
        let per_query = |queries| blocks.keys_seen_by(queries).map(|keys| keys.count).sum::<i64>();
        let scores: i64 = blocks.queries().map(|queries| queries.count * per_query(queries)).sum();
        assert!((8192 * 8193 / 2..8192 * 8192 * 52 / 100).contains(&scores));
    }
}

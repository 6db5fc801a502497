//! `sort`, against the standard library's stable sort.

use super::lines::{ELEMENTS, Lines, work};
use crate::client::{DType, Value};
use crate::harness::{Allowed, Placement, Requirement, Sample, Suite, Trial};
use fastrand::Rng;
use opdock_sdk::ops::OPDOCK_SORT_DESCENDING;

/// A language model's words, of which it samples among the likeliest few.
const VOCABULARY: i64 = 50_257;
const LIKELIEST: i64 = 50;

#[derive(Clone, Copy)]
struct Order {
    is_descending: bool,
    kept: usize,
    has_values: bool,
    has_positions: bool,
}

impl Order {
    fn first(kept: usize, is_descending: bool) -> Self {
        Self { is_descending, kept, has_values: true, has_positions: true }
    }

    fn trial(self, lines: &Lines) -> Trial {
        let results = lines.results(self.kept, |line| {
            let mut items = Vec::from_iter(line.iter().copied().zip(0..));
            items.sort_by(|a, b| if self.is_descending { lines.compare(b.0, a.0) } else { lines.compare(a.0, b.0) });
            items
        });
        let mut shape = lines.input.shape.clone();
        shape[lines.dimension] = self.kept as i64;
        let mut trial = lines.trial("sort");
        trial.integer("flags", if self.is_descending { OPDOCK_SORT_DESCENDING } else { 0 });
        if self.has_values {
            trial.output("values", lines.input.dtype, &shape, results.iter().map(|item| Allowed::Bits(item.0)));
        }
        if self.has_positions {
            trial.output("positions", DType::I64, &shape, results.iter().map(|item| Allowed::Bits(item.1)));
        }
        trial
    }
}

pub fn add(suite: &mut Suite) {
    suite.add_operator("sort", &Sample::DTYPES, sample);
    for dtype in ELEMENTS {
        suite.add(format!("sort/{dtype}/ties"), move |session| {
            let lines = Lines::awkward(&mut session.random, dtype, &[2, 45], 1);
            for order in [Order::first(45, false), Order::first(45, true), Order::first(6, true)] {
                order.trial(&lines).citing(Requirement::Stable).run(session, Placement::Contiguous)?;
            }
            Ok(())
        });
    }
    suite.add("sort/lengths", |session| {
        for [length, kept] in [[0, 0], [5, 0], [1, 1], [2, 2], [9, 1], [64, 64], [65, 65], [65, 64], [200, 3]] {
            let lines = Lines::uniform(&mut session.random, DType::F32, &[length as i64, 3], 0, -1.0, 1.0);
            Order::first(kept, false).trial(&lines).run(session, Placement::Contiguous)?;
        }
        Ok(())
    });
    suite.add("sort/one_output", |session| {
        let lines = Lines::uniform(&mut session.random, DType::F32, &[3, 11], 1, -1.0, 1.0);
        for has_values in [false, true] {
            let order = Order { has_values, has_positions: !has_values, ..Order::first(11, false) };
            order.trial(&lines).run(session, Placement::Contiguous)?;
        }
        Ok(())
    });
    for (name, length, kept) in [("long_line", 5003, 5003), ("greatest_of_many", VOCABULARY, LIKELIEST)] {
        suite.add_large(format!("sort/{name}"), sample, Placement::Contiguous, move |session, dtype| {
            let lines = Lines::uniform(&mut session.random, dtype, &[length], 0, -1.0, 1.0);
            Order::first(kept as usize, true).trial(&lines).run_all(session, [Placement::Contiguous])
        });
    }
    for (name, length, kept) in [("rows", 1024, 1024), ("greatest_of_many", VOCABULARY, LIKELIEST)] {
        suite.add_workload(format!("sort/f32/{name}"), move |setup| {
            let (mut work, [lines, length]) = work(setup, length)?;
            work.value("flags", Value::Integer(OPDOCK_SORT_DESCENDING));
            work.tensor("values", setup.floats(DType::F32, &[lines, kept.min(length)])?);
            Ok(work)
        });
    }
}

fn sample(sample: Sample, random: &mut Rng) -> Trial {
    let shape = if sample.has_round_sizes { [2, 8, 16] } else { [3, 7, 5] };
    let lines = Lines::uniform(random, sample.dtype, &shape, 1, -1.0, 1.0);
    Order::first(lines.len(), sample.has_other_scalars).trial(&lines)
}

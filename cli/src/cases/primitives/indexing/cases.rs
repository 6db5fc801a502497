//! `gather` and `scatter` over types, forms of index, flags and indices out of range.

use super::trials::{Indexing, Operator};
use crate::cases::primitives::data::{ELEMENTS, LAYOUT_DTYPES, drawn_from};
use crate::cases::primitives::map::MILLIONS;
use crate::cases::primitives::map_reduce::REDUCTIONS;
use crate::client::DType;
use crate::harness::{
    Operand, Placement, RawArray, Requirement, Sample, Session, Stop, Suite, bits_of, error_then_valid_call,
};
use fastrand::Rng;
use opdock_sdk::compose::Combine;
use opdock_sdk::ops::{OPDOCK_INDEX_ANY_ORDER, OPDOCK_INDEX_FROM_END, OPDOCK_INDEX_SKIP};
use opdock_sdk::program::Element;

const WRITE: Operator = Operator::Scatter(None);
const ADD: Operator = Operator::Scatter(Some(Combine::Sum));
const LAYOUTS: [Placement; 2] = [Placement::Contiguous, Placement::Sliced];

pub fn add(suite: &mut Suite) {
    for op in [Operator::Gather, WRITE] {
        add_shared(suite, op);
    }
    for dtype in ELEMENTS.map(Element::dtype) {
        suite.add(format!("gather/{dtype}/values"), move |session| {
            with_special_values(&mut session.random, dtype).trial(Operator::Gather).run_all(session, LAYOUTS)
        });
        suite.add(format!("scatter/{dtype}/repeated_indices"), move |session| repeated_indices(session, dtype));
    }
    for dtype in [DType::F32, DType::BF16, DType::I64] {
        suite.add(format!("scatter/{dtype}/any_order"), move |session| any_order(session, dtype));
    }
    suite.add("scatter/hot_element", |session| {
        let indexing = Indexing::new(&mut session.random, DType::F32, &[2, 1], &[5003], &[&[5003]]);
        for op in [WRITE, ADD] {
            indexing.trial(op).citing(Requirement::ScatterOrder).run(session, Placement::Contiguous)?;
        }
        Ok(())
    });
}

/// The cases that both operators have.
fn add_shared(suite: &mut Suite, op: Operator) {
    let name = |case: &str| format!("{}/{case}", op.name());
    let make = move |sample: Sample, random: &mut Rng| {
        let (table, count) = if sample.has_round_sizes { ([8, 32], 4) } else { ([9, 7], 5) };
        let indexing = distinct_rows(random, sample.dtype, table, count);
        if sample.has_other_scalars { indexing.counting_from_end() } else { indexing }.trial(op)
    };
    suite.add_operator(op.name(), &LAYOUT_DTYPES, make);
    let cited = if op == WRITE { Requirement::ScatterOrder } else { Requirement::Values };
    suite.add(name("forms"), move |session| {
        forms(&mut session.random).iter().try_for_each(|form| form.trial(op).citing(cited).run_all(session, LAYOUTS))
    });
    suite.add(name("from_end"), move |session| {
        for form in forms(&mut session.random).into_iter().take(3) {
            form.counting_from_end().trial(op).run(session, Placement::Contiguous)?;
        }
        Ok(())
    });
    suite.add_far(op.name(), move |random| distinct_rows(random, DType::F32, [2, 2], 2).trial(op));
    suite.add(name("out_of_range"), move |session| out_of_range(session, op, 0));
    suite.add(name("skipped"), move |session| out_of_range(session, op, OPDOCK_INDEX_SKIP));
    suite.add_if_native(name("error_then_valid_call"), make, Placement::Contiguous, move |session, dtype| {
        let valid = distinct_rows(&mut session.random, dtype, [9, 7], 5);
        let mut bad = valid.clone();
        bad.indices[0].bits[2] = 9;
        error_then_valid_call(session, &bad.trial(op), &valid.trial(op))
    });
    suite.add(name("empty"), move |session| {
        for (rows, count, flags) in [(3, 0, 0), (0, 3, 0), (0, 3, OPDOCK_INDEX_SKIP)] {
            let indexing = Indexing { flags, ..Indexing::rows(&mut session.random, DType::F32, [rows, 5], count) };
            indexing.trial(op).citing(Requirement::Empty).run(session, Placement::Contiguous)?;
        }
        Ok(())
    });
    suite.add_large(name("millions"), make, Placement::Contiguous, move |session, dtype| {
        let trial = distinct_rows(&mut session.random, dtype, [4, 1031], 4).trial(op);
        session.scale_up_to(MILLIONS / (4 * 1031), |session, tiles| {
            let columns = |it: &Operand| (it.name != "indices").then(|| it.shape.len() - 1);
            trial.run_tiled(session, Placement::Contiguous, columns, tiles)
        })
    });
    suite.add(name("u8/huge"), move |session| {
        let mut trial = distinct_rows(&mut session.random, DType::U8, [7, 64], 5).trial(op);
        trial.operands_mut()[0].row_numbers();
        trial.run_huge(session, Placement::Contiguous, |operand| (operand.shape.len() == 3).then_some(0))
    });
}

fn distinct_rows(random: &mut Rng, dtype: DType, table: [i64; 2], count: i64) -> Indexing {
    let mut rows = Vec::from_iter(0..table[0] as u64);
    random.shuffle(&mut rows);
    let indices = vec![RawArray::new(DType::I64, &[count, 1], rows.into_iter().take(count as usize))];
    Indexing { indices, ..Indexing::rows(random, dtype, table, count) }
}

/// The ways in which frameworks index.
fn forms(random: &mut Rng) -> Vec<Indexing> {
    let mut form =
        |table: &[i64], values: &[i64], indices: &[&[i64]]| Indexing::new(random, DType::F32, table, values, indices);
    let mut forms = vec![
        // `table[index]`, of a vector.
        form(&[23, 1], &[37], &[&[37]]),
        // `torch.gather` along the last dimension.
        form(&[11, 5, 1], &[5, 7], &[&[5, 7]]),
        // `table[rows[:, None], columns]`, of three dimensions.
        form(&[6, 5, 1, 1, 3], &[4, 7, 3], &[&[4, 1, 1], &[7, 1]]),
        // `torch.index_select` in the middle.
        form(&[6, 3, 1, 5], &[3, 4, 5], &[&[4, 1]]),
        form(&[5], &[], &[&[]]),
        form(&[2, 1, 2, 3, 2, 1, 2, 2, 1], &[19], &[&[19][..]; 8]),
    ];
    let mut with_i32 = forms[0].clone();
    with_i32.indices[0].dtype = DType::I32;
    forms.push(with_i32);
    forms
}

/// Rows that repeat, with NaN, infinities and zeros among floats.
fn with_special_values(random: &mut Rng, dtype: DType) -> Indexing {
    let mut indexing = Indexing::rows(random, dtype, [5, 19], 23);
    if dtype.is_float() {
        for array in [&mut indexing.table, &mut indexing.values] {
            for special in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0].repeat(2) {
                let at = random.usize(..array.bits.len());
                array.bits[at] = bits_of(dtype, special);
            }
        }
    }
    indexing
}

/// A sum is rounded after each element, so its bits show the order.
fn repeated_indices(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    let indexing = with_special_values(&mut session.random, dtype);
    for (name, how) in [("write", None)].into_iter().chain(REDUCTIONS.map(|(name, how)| (name, Some(how)))) {
        let trial = indexing.trial(Operator::Scatter(how)).citing(Requirement::ScatterOrder);
        let outcome = trial.run(session, Placement::Contiguous);
        outcome.map_err(|failure| failure.requirement.blame(&format!("in a {name}"), failure))?;
    }
    Ok(())
}

/// Any order is allowed, but no element may be lost. Small whole numbers have one sum in every order.
fn any_order(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    let random = &mut session.random;
    let distinct = distinct_rows(random, dtype, [37, 5], 29);
    let mut repeated = Indexing::rows(random, dtype, [3, 5], 101);
    repeated.table = drawn_from(random, dtype, &[3, 1, 5], &[1.0, 2.0]);
    repeated.values = drawn_from(random, dtype, &[101, 5], &[1.0, 2.0]);
    for (indexing, op) in [(distinct, WRITE), (repeated, ADD)] {
        Indexing { flags: OPDOCK_INDEX_ANY_ORDER, ..indexing }.trial(op).run(session, Placement::Contiguous)?;
    }
    Ok(())
}

/// One bad index in each call. Some of them give an offset inside the table, or a valid index in their low 32 bits.
fn out_of_range(session: &mut Session, op: Operator, flags: i64) -> Result<(), Stop> {
    let [i32_min, i32_max] = [i32::MIN, i32::MAX].map(i64::from);
    let in_i64 = [6, -1, -7, (1 << 32) + 1, 1 - (1 << 32), i64::MAX, i64::MIN].map(|bad| (0, bad));
    let in_i32 = [5, -1, -6, i32_max, i32_min].map(|bad| (1, bad));
    for flags in [flags, flags | OPDOCK_INDEX_FROM_END] {
        for (dim, bad) in in_i64.into_iter().chain(in_i32) {
            let indices: [&[i64]; 2] = [&[4, 1], &[4, 1]];
            let mut indexing = Indexing::new(&mut session.random, DType::F32, &[6, 5, 1, 3], &[4, 3], &indices);
            indexing.flags = flags;
            indexing.indices[dim].bits[1] = bad as u64;
            let outcome = indexing.trial(op).citing(Requirement::IndexRange).run(session, Placement::Contiguous);
            let circumstance = format!("with the index {bad} for a size of {}", indexing.table.shape[dim]);
            outcome.map_err(|failure| Requirement::IndexRange.blame(&circumstance, failure))?;
        }
    }
    Ok(())
}

//! `map_reduce` over reductions, types, dimensions and lengths.

use super::data::{LAYOUT_DTYPES, NUMBERS, drawn_from, element_of, ordinary};
use super::map::MILLIONS;
use super::program_call::ProgramCall;
use crate::client::DType;
use crate::harness::{Array, Expected, Placement, Precision, RawArray, Requirement, Sample, Session, Stop, Suite};
use crate::harness::{Trial, bits_of, round};
use fastrand::Rng;
use opdock_sdk::compose::Combine;
use opdock_sdk::program::{Builder, Number};

pub const REDUCTIONS: [(&str, Combine); 4] =
    [("sum", Combine::Sum), ("product", Combine::Product), ("min", Combine::Min), ("max", Combine::Max)];

const NARROW_DTYPES: [DType; 5] = [DType::F16, DType::BF16, DType::I16, DType::I8, DType::U8];

/// Kernels tend to have one path for rows, and another for columns.
const ROWS_AND_COLUMNS: [Placement; 2] = [Placement::Contiguous, Placement::Transposed];

pub fn add(suite: &mut Suite) {
    suite.add_operator("map_reduce", &LAYOUT_DTYPES, sample_trial);
    for (name, how) in REDUCTIONS {
        for dtype in NUMBERS.map(Number::dtype) {
            suite.add(format!("map_reduce/{dtype}/{name}"), move |session| reduce_rows(session, how, &[dtype]));
        }
    }
    for (name, how) in [("sum", Combine::Sum), ("max", Combine::Max)] {
        suite.add(format!("map_reduce/narrow_types/{name}"), move |session| reduce_rows(session, how, &NARROW_DTYPES));
    }
    for dtype in [DType::F32, DType::BF16, DType::I64, DType::Bool] {
        suite.add(format!("map_reduce/{dtype}/positions"), move |session| positions(session, dtype));
    }
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        suite.add_if_native(format!("map_reduce/{dtype}/long_sums"), sample_trial, Placement::Contiguous, {
            move |session, _| long_sums(session, dtype)
        });
    }
    suite.add("map_reduce/dimensions", |session| {
        let call = identity([ordinary(&mut session.random, DType::F32, &[3, 2, 5, 7])]);
        for set in 0..1 << call.shape.len() {
            let dims = Vec::from_iter((0..call.shape.len()).filter(|dim| set >> dim & 1 == 1));
            call.reduce(Combine::Sum, &dims).run_all(session, [Placement::Contiguous, Placement::Sliced])?;
        }
        Ok(())
    });
    suite.add("map_reduce/lengths", |session| {
        for shape in [[1, 1], [1, 2], [67, 3], [2, 64], [3, 257], [1, 4099]] {
            let call = identity([drawn_from(&mut session.random, DType::F32, &shape, &[1.0, 2.0, 3.0])]);
            call.reduce(Combine::Sum, &[1]).run_all(session, ROWS_AND_COLUMNS)?;
        }
        Ok(())
    });
    suite.add("map_reduce/program", |session| {
        for dims in [&[2][..], &[0], &[0, 2]] {
            moments(&mut session.random).reduce(Combine::Sum, dims).run_all(session, ROWS_AND_COLUMNS)?;
        }
        Ok(())
    });
    suite.add_far("map_reduce", |random| identity([ordinary(random, DType::F32, &[2, 2])]).reduce(Combine::Sum, &[1]));
    suite.add("map_reduce/empty", |session| {
        let call = identity([RawArray::new(DType::F32, &[3, 0], [])]);
        for (how, dim) in [(Combine::Sum, 1), (Combine::Product, 1), (Combine::Sum, 0)] {
            call.reduce(how, &[dim]).citing(Requirement::Empty).run(session, Placement::Contiguous)?;
        }
        Ok(())
    });
    suite.add_if_native("map_reduce/repeatable".into(), sample_trial, Placement::Contiguous, |session, _| {
        let input = Array::uniform(&mut session.random, DType::F32, &[2, 20_011], -1.0, 1.0);
        let trial =
            sum_rows(&input, input.values.chunks(20_011).map(|row| Precision::of(DType::F32).sum(row.to_vec())));
        Ok(ROWS_AND_COLUMNS.into_iter().try_for_each(|placement| trial.run_repeatedly(session, placement, 3))?)
    });
    suite.add_large("map_reduce/millions".into(), sample_trial, Placement::Contiguous, |session, dtype| {
        let trial = identity([ordinary(&mut session.random, dtype, &[67, 61])]).reduce(Combine::Sum, &[1]);
        session.scale_up_to(MILLIONS / (67 * 61), |session, tiles| {
            trial.run_tiled(session, Placement::Contiguous, |_| Some(0), tiles)
        })
    });
    suite.add("map_reduce/u8/huge", |session| {
        let trial = identity([ordinary(&mut session.random, DType::U8, &[7, 1031])]).reduce(Combine::Max, &[1]);
        trial.run_huge(session, Placement::Contiguous, |_| Some(0))
    });
}

/// Each path may need a program of its own, so only f32 takes both.
fn placements(dtype: DType) -> Vec<Placement> {
    if dtype == DType::F32 { ROWS_AND_COLUMNS.to_vec() } else { vec![Placement::Contiguous] }
}

/// Stores each input as it is. They all have one shape.
fn identity(inputs: impl Into<Vec<RawArray>>) -> ProgramCall {
    let inputs = inputs.into();
    let builder = Builder::default();
    for (slot, input) in inputs.iter().enumerate() {
        builder.store(slot, element_of(input.dtype), builder.load(slot, element_of(input.dtype)));
    }
    ProgramCall::new(&builder, &inputs[0].shape.clone(), inputs)
}

fn sample_trial(sample: Sample, random: &mut Rng) -> Trial {
    let shape = if sample.has_round_sizes { [2, 4, 32] } else { [3, 5, 7] };
    let element = element_of(sample.dtype);
    let builder = Builder::default();
    let factor = builder.scalar(0, Number::I32).cast(element.widened());
    builder.store(0, element, builder.load(0, element) * factor);
    let mut call = ProgramCall::new(&builder, &shape, [ordinary(random, sample.dtype, &shape)]);
    call.integers = vec![if sample.has_other_scalars { -5 } else { 3 }];
    call.reduce(Combine::Sum, &[0, 2])
}

/// Two sums from a program with a broadcast input, a scalar and a counter, which masks some terms.
fn moments(random: &mut Rng) -> ProgramCall {
    let shape = [5, 3, 37];
    let builder = Builder::default();
    let centred = builder.load(0, element_of(DType::BF16)) - builder.load(1, Number::F32);
    let term = builder.counter(0).less(0).select((centred * builder.scalar(0, Number::F32)).exp(), 0.0);
    builder.store(0, Number::F32, term);
    builder.store(1, Number::F32, centred * centred);
    let inputs = [ordinary(random, DType::BF16, &shape), ordinary(random, DType::F32, &[3, 1])];
    ProgramCall { reals: vec![0.75], counters: vec![vec![-20, -3, 2, 1]], ..ProgramCall::new(&builder, &shape, inputs) }
}

/// Rows that are all positive, all negative, or hold the values that a wrong identity or comparison loses.
fn rows(random: &mut Rng, dtype: DType, length: usize) -> RawArray {
    let mut rows = Vec::new();
    let mut row_with = |background: &mut dyn FnMut(&mut Rng) -> u64, planted: &[u64]| {
        for place in [0, length / 2, length - planted.len()] {
            let mut row = Vec::from_iter((0..length).map(|_| background(random)));
            row[place..place + planted.len()].copy_from_slice(planted);
            rows.extend(row);
        }
    };
    let bits = |value| bits_of(dtype, value);
    if dtype.is_float() {
        // Products of these stay near 1.
        let near = |centre: f64| move |random: &mut Rng| bits(centre * (0.4 * random.f64() - 0.2).exp());
        let (infinity, minus_infinity) = (bits(f64::INFINITY), bits(f64::NEG_INFINITY));
        row_with(&mut near(1.0), &[bits(0.5)]);
        row_with(&mut near(-1.0), &[bits(-0.5)]);
        row_with(&mut near(1.0), &[bits(f64::NAN), infinity, bits(f64::NAN)]);
        row_with(&mut near(-1.0), &[infinity, minus_infinity]);
        row_with(&mut near(1.0), &[bits(0.0), bits(-0.0)]);
        row_with(&mut near(-1.0), &[bits(-0.0), bits(0.0)]);
        row_with(&mut |_| infinity, &[infinity]);
        row_with(&mut |_| minus_infinity, &[minus_infinity]);
    } else if dtype == DType::Bool {
        for (background, planted) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            row_with(&mut |_| background, &[planted]);
        }
    } else {
        let least = 1 << (8 * dtype.size() - 1);
        // Products of odd numbers do not wrap to 0.
        row_with(&mut |random| random.u64(..) | 1, &[1]);
        row_with(&mut |random| random.i64(-9..0) as u64, &[u64::MAX]);
        row_with(&mut |_| least - 2, &[least - 1]);
        row_with(&mut |_| least + 1, &[least]);
        row_with(&mut |_| least - 1, &[least - 1]);
        row_with(&mut |_| least, &[least]);
        row_with(&mut |random| random.u64(1..9), &[0]);
        row_with(&mut |random| random.u64(1..9), &[9, 9]);
    }
    RawArray::new(dtype, &[(rows.len() / length) as i64, length as i64], rows)
}

fn reduce_rows(session: &mut Session, how: Combine, dtypes: &[DType]) -> Result<(), Stop> {
    let inputs = Vec::from_iter(dtypes.iter().map(|&dtype| rows(&mut session.random, dtype, 71)));
    let cited = if matches!(how, Combine::Min | Combine::Max) { Requirement::Extremes } else { Requirement::Values };
    identity(inputs).reduce(how, &[1]).citing(cited).run_all(session, placements(dtypes[0]))
}

fn positions(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    let random = &mut session.random;
    let ties = |random: &mut Rng, shape: &[i64]| drawn_from(random, dtype, shape, &[0.0, 1.0, 1.0, 2.0, 3.0]);
    // Each extreme occurs twice, so far apart that different blocks or threads find them.
    let mut long = drawn_from(random, dtype, &[1, 9001], &[1.0, 2.0]);
    for (place, value) in [(3001, 0.0), (8192, 0.0), (4095, 3.0), (8999, 3.0)] {
        long.bits[place] = bits_of(dtype, value);
    }
    let mut calls = vec![(rows(random, dtype, 71), &[1][..]), (ties(random, &[4, 30]), &[1])];
    if dtype == DType::F32 {
        calls.extend([(ties(random, &[4, 5, 6]), &[0, 2][..]), (long, &[0, 1])]);
    }
    for (input, dims) in calls {
        let call = identity([input]);
        for how in [Combine::Min, Combine::Max] {
            call.reduce_with_positions(how, dims).citing(Requirement::Extremes).run_all(session, placements(dtype))?;
        }
    }
    Ok(())
}

/// For rows too long to be worth interpreting.
fn sum_rows(input: &Array, sums: impl IntoIterator<Item = Expected>) -> Trial {
    let mut trial = identity([input.into()]).trial_without_outputs("map_reduce");
    trial.integer("reduction", Combine::Sum as i64);
    trial.integer("dimensions", 0b10);
    trial.output("outputs", input.dtype, &[input.shape[0], 1], sums);
    trial
}

/// Equal terms round the same way each time, so one running sum drifts. In 16 bits it soon stops growing.
fn long_sums(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    let length = if dtype == DType::F32 { 100_003 } else { 5003 };
    let term = round(dtype, 0.1);
    let total = term * length as f64;
    let sum = Expected::within(total, Precision::of(dtype).summation(length, total));
    for (rows, placement) in [(1, Placement::Contiguous), (2, Placement::Transposed)] {
        let input = Array { dtype, shape: vec![rows as i64, length as i64], values: vec![term; rows * length] };
        sum_rows(&input, vec![sum; rows]).citing(Requirement::Accumulation).run(session, placement)?;
    }
    Ok(())
}

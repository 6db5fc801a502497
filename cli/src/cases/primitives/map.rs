//! `map` over layouts, shapes, counters and its limits. `instructions` and `random_programs` have the rest.

use super::data::{ELEMENTS, element_of, ordinary};
use super::program_call::ProgramCall;
use crate::client::DType;
use crate::harness::{Placement, Requirement, Sample, Session, Stop, Suite, Trial};
use fastrand::Rng;
use opdock_sdk::abi::*;
use opdock_sdk::program::{Builder, Element, Number};

/// More than 65,535 blocks of 256 take.
pub const MILLIONS: usize = 17_000_000;

pub fn add(suite: &mut Suite) {
    suite.add_operator("map", &ELEMENTS.map(Element::dtype), sample_trial);
    suite.add("map/broadcast", |session| {
        let shape = [3, 5, 19];
        for other in [&[][..], &[19], &[5, 1], &[3, 1, 19], &[3, 1, 1]] {
            run_shapes(session, &shape, &shape, other, Requirement::Strides)?;
        }
        run_shapes(session, &shape, &[5, 1], &[3, 1, 19], Requirement::Strides)?;
        run_shapes(session, &shape, &[1], &[], Requirement::Strides)
    });
    suite.add("map/lengths", |session| {
        for shape in [&[][..], &[1], &[2], &[7], &[8], &[33], &[255], &[1024], &[4099], &[67, 65]] {
            run_shapes(session, shape, shape, shape, Requirement::Values)?;
        }
        Ok(())
    });
    suite.add("map/many_dimensions", |session| {
        // Broadcasting along every second dimension keeps them from being merged.
        let shape = [2; 11];
        let other = Vec::from_iter((0..shape.len() as i64).map(|dim| 1 + dim % 2));
        run_shapes(session, &shape, &shape, &other, Requirement::Strides)
    });
    suite.add_far("map", |random| square(random, DType::F32, &[2, 2]));
    suite.add("map/swap", |session| {
        (0..2).try_for_each(|slot| swap(&mut session.random, slot).run_all(session, [Placement::InPlace]))
    });
    suite.add("map/empty", |session| run_shapes(session, &[3, 0, 5], &[3, 0, 5], &[5], Requirement::Empty));
    suite.add("map/counters", |session| {
        for shape in [&[1031][..], &[3, 5, 19]] {
            let trial = counters(shape).citing(Requirement::Counters);
            trial.run_all(session, [Placement::Contiguous, Placement::Transposed, Placement::Flipped])?;
        }
        Ok(())
    });
    suite.add("map/most_arguments", |session| {
        most_arguments(&mut session.random).run_all(session, [Placement::Contiguous, Placement::InPlace])
    });
    suite
        .add("map/long_program", |session| long_program(&mut session.random).run_all(session, [Placement::Contiguous]));
    suite.add_large("map/millions".into(), sample_trial, Placement::Contiguous, |session, dtype| {
        let trial = square(&mut session.random, dtype, &[4099]);
        session.scale_up_to(MILLIONS / 4099, |session, tiles| {
            trial.run_tiled(session, Placement::Contiguous, |_| Some(0), tiles)
        })
    });
    suite.add("map/u8/huge", |session| {
        square(&mut session.random, DType::U8, &[4099]).run_huge(session, Placement::Contiguous, |_| Some(0))
    });
}

/// Two outputs from two inputs and a scalar. The first output may be the first input, which the second also needs.
fn two_by_two(random: &mut Rng, dtype: DType, shape: &[i64], input_shapes: [&[i64]; 2], scalar: i64) -> Trial {
    let element = element_of(dtype);
    let number = element.widened();
    let builder = Builder::default();
    let (a, b, factor) = (builder.load(0, element), builder.load(1, element), builder.scalar(0, number));
    let results = if number == Number::Bool { [a & factor ^ b, a | b] } else { [a * factor + b, a - b] };
    builder.store(0, element, results[0]);
    builder.store(1, element, results[1]);
    let mut call = ProgramCall::new(&builder, shape, input_shapes.map(|shape| ordinary(random, dtype, shape)));
    if number.is_float() {
        call.reals = vec![scalar as f64 / 4.0];
    } else {
        call.integers = vec![scalar];
    }
    call.map()
}

fn sample_trial(sample: Sample, random: &mut Rng) -> Trial {
    let shape = if sample.has_round_sizes { [2, 4, 32] } else { [3, 5, 7] };
    let scalar = if sample.has_other_scalars { -5 } else { 3 };
    let mut trial = two_by_two(random, sample.dtype, &shape, [&shape, &shape], scalar);
    trial.operands_mut()[2].may_alias("inputs", 0);
    trial
}

fn run_shapes(session: &mut Session, shape: &[i64], a: &[i64], b: &[i64], cited: Requirement) -> Result<(), Stop> {
    let trial = two_by_two(&mut session.random, DType::F32, shape, [a, b], 3).citing(cited);
    let outcome = trial.run(session, Placement::Contiguous).and_then(|_| trial.run(session, Placement::Transposed));
    let circumstance = format!("with inputs of {a:?} and {b:?}");
    Ok(outcome.map(drop).map_err(|failure| failure.requirement.blame(&circumstance, failure))?)
}

fn square(random: &mut Rng, dtype: DType, shape: &[i64]) -> Trial {
    let builder = Builder::default();
    let x = builder.load(0, element_of(dtype));
    builder.store(0, element_of(dtype), x * x);
    ProgramCall::new(&builder, shape, [ordinary(random, dtype, shape)]).map()
}

/// Stores only what it loads: `b` to the output in `slot`, which may be `a`, and `a` to the other. A kernel that
/// loads a value just before it stores it gets one of the two slots wrong.
fn swap(random: &mut Rng, slot: usize) -> Trial {
    let builder = Builder::default();
    let (a, b) = (builder.load(0, Number::F32), builder.load(1, Number::F32));
    (0..2).for_each(|output| builder.store(output, Number::F32, if output == slot { b } else { a }));
    let mut trial = ProgramCall::new(&builder, &[37], [(); 2].map(|()| ordinary(random, DType::F32, &[37]))).map();
    trial.operands_mut()[2 + slot].may_alias("inputs", 0);
    trial
}

/// The element's number, from 0 and from past 2^53; its first and last coordinates; and steps that wrap.
fn counters(shape: &[i64]) -> Trial {
    let counter =
        |start: i64, step: &dyn Fn(usize) -> i64| [vec![start], (0..shape.len()).map(step).collect()].concat();
    let row_major = |dim: usize| shape[dim + 1..].iter().product();
    let counters = vec![
        counter(0, &row_major),
        counter((1 << 53) + 1, &row_major),
        counter(0, &|dim| (dim == 0).into()),
        counter(-7, &|dim| -i64::from(dim == shape.len() - 1)),
        counter(i64::MAX, &|dim| i64::MAX / 3 + dim as i64),
    ];
    let builder = Builder::default();
    (0..counters.len()).for_each(|slot| builder.store(slot, Number::I64, builder.counter(slot)));
    ProgramCall { counters, ..ProgramCall::new(&builder, shape, []) }.map()
}

/// As many inputs, outputs, scalars and counters as a program may have. Each output depends on some of each.
fn most_arguments(random: &mut Rng) -> Trial {
    let shape = [3, 5, 7];
    let builder = Builder::default();
    let mut terms = Vec::from_iter((0..OPDOCK_MAX_INPUTS as usize).map(|slot| builder.load(slot, Number::F32)));
    for slot in 0..OPDOCK_MAX_SCALARS as usize {
        terms.push(builder.scalar(slot, Number::F32) * builder.scalar(slot, Number::I32).cast(Number::F32));
    }
    terms.extend((0..OPDOCK_MAX_COUNTERS as usize).map(|slot| builder.counter(slot).cast(Number::F32)));
    for slot in 0..OPDOCK_MAX_OUTPUTS as usize {
        let own = terms[slot..].iter().copied().step_by(OPDOCK_MAX_OUTPUTS as usize);
        builder.store(slot, Number::F32, own.fold(terms[0], |total, term| term - total));
    }
    let inputs = Vec::from_iter((0..OPDOCK_MAX_INPUTS).map(|_| ordinary(random, DType::F32, &shape)));
    let mut call = ProgramCall::new(&builder, &shape, inputs);
    call.reals = (0..OPDOCK_MAX_SCALARS).map(|_| random.f64()).collect();
    call.integers = (0..OPDOCK_MAX_SCALARS).map(|_| random.i64(1..9)).collect();
    call.counters = (0..OPDOCK_MAX_COUNTERS).map(|_| (0..=shape.len()).map(|_| random.i64(-9..9)).collect()).collect();
    let mut trial = call.map();
    trial.operands_mut()[OPDOCK_MAX_INPUTS as usize].may_alias("inputs", 0);
    trial
}

/// Some hundred instructions, half of whose values are still needed at its middle.
fn long_program(random: &mut Rng) -> Trial {
    let builder = Builder::default();
    let x = builder.load(0, Number::I32);
    let powers = Vec::from_iter(std::iter::successors(Some(x | 1), |&power| Some(power * power + x)).take(100));
    builder.store(0, Number::I32, powers.into_iter().rev().fold(x, |total, power| power - total));
    ProgramCall::new(&builder, &[37], [ordinary(random, DType::I32, &[37])]).map()
}

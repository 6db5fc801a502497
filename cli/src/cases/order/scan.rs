//! `scan`, against a walk along each line.

use super::lines::{ELEMENTS, Lines, work};
use crate::client::{DType, Value};
use crate::harness::{Allowed, Expected, Placement, Precision, Requirement, Sample, Session, Stop, Suite, Sum, Trial};
use fastrand::Rng;
use opdock_sdk::abi::{OPDOCK_REDUCE_MAX, OPDOCK_REDUCE_MIN, OPDOCK_REDUCE_PRODUCT, OPDOCK_REDUCE_SUM};
use opdock_sdk::ops::OPDOCK_SCAN_LOG_SUM_EXP;
use std::cmp::Ordering;

pub fn add(suite: &mut Suite) {
    suite.add_operator("scan", &Sample::DTYPES, sample);
    for dtype in ELEMENTS {
        suite.add(format!("scan/{dtype}/reductions"), move |session| reductions(session, dtype));
        suite.add(format!("scan/{dtype}/extremes"), move |session| {
            let lines = Lines::awkward(&mut session.random, dtype, &[7, 22], 1);
            [Ordering::Less, Ordering::Greater]
                .into_iter()
                .try_for_each(|better| run(session, extremes(&lines, better)))
        });
    }
    suite.add("scan/lengths", |session| {
        for length in [0, 1, 2, 3, 4, 5, 16, 17, 64, 67, 257] {
            let lines = Lines::uniform(&mut session.random, DType::F32, &[length, 2], 0, -1.0, 1.0);
            run(session, sums(&lines))?;
        }
        Ok(())
    });
    suite.add("scan/f16/wide_accumulation", |session| {
        let lines = Lines::uniform(&mut session.random, DType::F16, &[3001], 0, 0.9, 1.1);
        run(session, sums(&lines).citing(Requirement::Accumulation))
    });
    suite.add_large("scan/long_line".into(), sample, Placement::Contiguous, |session, dtype| {
        let lines = Lines::uniform(&mut session.random, dtype, &[70_001], 0, -1.0, 1.0);
        Ok(sums(&lines).run_repeatedly(session, Placement::Contiguous, 2)?)
    });
    for (name, length) in [("one_line", i64::MAX), ("rows", 1024)] {
        suite.add_workload(format!("scan/f32/{name}"), move |setup| {
            let (mut work, shape) = work(setup, length)?;
            work.value("reduction", Value::Integer(OPDOCK_REDUCE_SUM));
            work.tensor("output", setup.floats(DType::F32, &shape)?);
            Ok(work)
        });
    }
}

fn run(session: &Session, trial: Trial) -> Result<(), Stop> {
    trial.run_all(session, [Placement::Contiguous])
}

fn sample(sample: Sample, random: &mut Rng) -> Trial {
    let shape = if sample.has_round_sizes { [2, 16, 16] } else { [3, 19, 5] };
    sums(&Lines::uniform(random, sample.dtype, &shape, 1 + usize::from(sample.has_other_scalars), -1.0, 1.0))
}

/// `step` is given each element in turn, with a state that starts afresh in each line.
fn trial<State: Clone>(
    lines: &Lines,
    reduction: i64,
    dtype: DType,
    start: State,
    step: impl Fn(&mut State, u64) -> Allowed,
) -> Trial {
    let of_line = |line: &[u64]| line.iter().scan(start.clone(), |state, &bits| Some(step(state, bits))).collect();
    let mut trial = lines.trial("scan");
    trial.integer("reduction", reduction);
    let output = trial.output("output", dtype, &lines.input.shape, lines.results(lines.len(), of_line));
    if dtype == lines.input.dtype {
        output.may_alias("input", 0);
    }
    trial
}

fn sums(lines: &Lines) -> Trial {
    let dtype = lines.input.dtype;
    trial(lines, OPDOCK_REDUCE_SUM, dtype, Sum::default(), |sum, bits| {
        sum.add(lines.float(bits));
        sum.computed_in(Precision::of(dtype)).into()
    })
}

fn reductions(session: &mut Session, dtype: DType) -> Result<(), Stop> {
    const LENGTH: usize = 21;
    let lines = Lines::uniform(&mut session.random, dtype, &[3, LENGTH as i64], 1, 0.7, 1.4);
    if !dtype.is_float() {
        for output in [dtype, DType::I64] {
            let stored =
                |total: i64| Allowed::Bits(if output == DType::Bool { (total != 0).into() } else { total as u64 });
            for (reduction, start, combine) in [
                (OPDOCK_REDUCE_SUM, 0, i64::wrapping_add as fn(_, _) -> _),
                (OPDOCK_REDUCE_PRODUCT, 1, i64::wrapping_mul),
            ] {
                let step = |total: &mut i64, bits| {
                    *total = combine(*total, lines.integer(bits));
                    stored(*total)
                };
                run(session, trial(&lines, reduction, output, start, step))?;
            }
        }
        return Ok(());
    }
    let error = |magnitude: f64| LENGTH as f64 * Precision::of(dtype).formula(magnitude);
    run(session, sums(&lines))?;
    let multiply = |product: &mut f64, bits| {
        *product *= lines.float(bits);
        Expected::within(*product, error(*product)).into()
    };
    run(session, trial(&lines, OPDOCK_REDUCE_PRODUCT, dtype, 1.0, multiply))?;

    // The exponential of any of these overflows, even in f64.
    const BASE: f64 = 800.0;
    let lines = Lines::uniform(&mut session.random, dtype, &[3, LENGTH as i64], 1, BASE - 8.0, BASE + 8.0);
    let add = |sum: &mut f64, bits| {
        *sum += (lines.float(bits) - BASE).exp();
        Expected::within(BASE + sum.ln(), Precision::of(dtype).formula(BASE)).into()
    };
    run(session, trial(&lines, OPDOCK_SCAN_LOG_SUM_EXP, dtype, 0.0, add))
}

/// The running minimum or maximum, with positions.
fn extremes(lines: &Lines, better: Ordering) -> Trial {
    let (dtype, shape) = (lines.input.dtype, &lines.input.shape);
    let is_nan = |bits| dtype.is_float() && lines.float(bits).is_nan();
    let results = lines.results(lines.len(), |line| {
        let mut best = 0;
        let step = |position: usize| {
            let is_as_good = lines.compare(line[position], line[best]) != better.reverse();
            if is_nan(line[position]) || is_as_good && !is_nan(line[best]) {
                best = position;
            }
            (line[best], best)
        };
        (0..line.len()).map(step).collect()
    });
    let value = |bits| if dtype.is_float() { Expected::exactly(lines.float(bits)).into() } else { Allowed::Bits(bits) };
    let mut trial = lines.trial("scan").citing(Requirement::RunningExtremes);
    trial.integer("reduction", if better == Ordering::Less { OPDOCK_REDUCE_MIN } else { OPDOCK_REDUCE_MAX });
    trial.output("output", dtype, shape, results.iter().map(|&(bits, _)| value(bits)));
    trial.output("positions", DType::I64, shape, results.iter().map(|&(_, position)| Allowed::Bits(position as u64)));
    trial
}

//! Every embedding operator, over dtypes, batch layouts and bad data.

use super::reference::Pooling;
use super::scenario::{BadInput, Scenario};
use super::trials::Operator;
use super::workloads;
use crate::client::DType;
use crate::harness::{Placement, Requirement, Sample, Session, Stop, Suite, Trial, error_then_valid_call};
use fastrand::Rng;

/// More than 65,535 blocks take, at four bags to a block or, with rows of 16 columns, at 64 elements to a block.
const MILLIONS_BAGS: usize = 270_001;

pub fn add(suite: &mut Suite) {
    for op in Operator::ALL {
        let name = op.name();
        for dtype in Sample::DTYPES {
            for (variant, scenario) in scenarios(op) {
                suite.add(format!("{name}/{dtype}/{variant}"), move |session| run_twice(session, op, dtype, &scenario));
            }
            suite.add(format!("{name}/{dtype}/huge"), move |session| {
                let trial = op.trial(dtype, &Scenario { tables: vec![[7, 64]], ..base() }, &mut session.random);
                trial.run_huge(session, Placement::Contiguous, |operand| operand.is_table.then_some(0))
            });
            if op.updates_tables() && dtype != DType::F32 {
                let case = format!("{name}/{dtype}/stochastic_rounding");
                suite.add(case, move |session| stochastic_rounding(session, op, dtype));
            }
        }

        let make = move |sample, random: &mut Rng| sample_trial(op, sample, random);
        suite.add_operator(name, &Sample::DTYPES, make);
        let case = format!("{name}/error_then_valid_call");
        suite.add_if_native(case, make, Placement::Contiguous, move |session, dtype| {
            let scenarios = [Scenario { bad_input: Some(BadInput::NegativeIndex), ..base() }, base()];
            let [bad, valid] = scenarios.map(|scenario| op.trial(dtype, &scenario, &mut session.random));
            error_then_valid_call(session, &bad, &valid)
        });
        for (variant, scenario) in large_scenarios() {
            suite.add_large(format!("{name}/{variant}"), make, Placement::Contiguous, move |session, dtype| {
                run_twice(session, op, dtype, &scenario)
            });
        }
        suite.add_large(format!("{name}/millions"), make, Placement::Contiguous, move |session, dtype| {
            session.scale_up_to(MILLIONS_BAGS, |session, bags| many_bags(session, op, dtype, bags))
        });
        workloads::add(suite, op);
    }
}

fn base() -> Scenario {
    Scenario::default()
}

fn scenarios(op: Operator) -> Vec<(&'static str, Scenario)> {
    let bad = |bad_input| Scenario { bad_input: Some(bad_input), ..base() };
    let summing_gradients = if op.updates_tables() { Requirement::OneUpdate } else { Requirement::Values };
    let adagrad = Scenario { uses_adagrad: true, requirement: summing_gradients, ..base() };
    let mut scenarios = vec![("contiguous", base())];
    for placement in [Placement::Sliced, Placement::Transposed, Placement::Flipped, Placement::Queued] {
        scenarios.push((placement.name(), Scenario { placement, is_weighted: true, uses_adagrad: true, ..base() }));
    }
    scenarios.extend([
        ("misaligned", Scenario { placement: Placement::Misaligned, tables: vec![[7, 16], [9, 64]], ..base() }),
        ("i32_indices", Scenario { index_dtype: DType::I32, ..base() }),
        ("same_dtype", Scenario { output_dtype: None, ..base() }),
        ("widths", Scenario { tables: [1, 3, 4, 32, 64, 128, 260].map(|width| [9, width]).to_vec(), ..base() }),
        ("long_bags", Scenario { tables: vec![[3, 8], [300, 4]], longest_bag: 400, ..base() }),
        ("many_bags", Scenario { tables: vec![[50, 8], [700, 4]], bags: 600, ..base() }),
        ("swapped_tables", Scenario { feature_tables: Some(vec![2, 0]), ..base() }),
        ("shared_table", Scenario { feature_tables: Some(vec![0, 1, 0]), ..adagrad.clone() }),
        ("no_indices", Scenario { longest_bag: 0, requirement: Requirement::Empty, ..base() }),
        ("negative_index", bad(BadInput::NegativeIndex)),
        ("large_index", Scenario { uses_adagrad: true, ..bad(BadInput::LargeIndex) }),
        ("wide_index", bad(BadInput::WideIndex)),
    ]);
    if op.takes_bags() {
        let variable = Scenario { batch_sizes: Some(vec![vec![2, 0, 3], vec![0, 0, 0], vec![1, 0, 4]]), ..base() };
        scenarios.extend([
            ("bf16_output", Scenario { output_dtype: Some(DType::BF16), ..base() }),
            ("no_bags", Scenario { bags: 0, requirement: Requirement::Empty, ..base() }),
            ("mean", Scenario { pooling: Pooling::Mean, ..base() }),
            ("unpooled", Scenario { pooling: Pooling::None, tables: vec![[7, 12], [30, 12]], ..base() }),
            ("weighted", Scenario { is_weighted: true, ..base() }),
            ("variable_batch", Scenario { is_weighted: true, ..variable.clone() }),
            ("variable_batch_mean", Scenario { pooling: Pooling::Mean, ..variable }),
            ("skipped", Scenario { is_weighted: true, ..bad(BadInput::Skipped) }),
            ("skipped_mean", Scenario { pooling: Pooling::Mean, ..bad(BadInput::Skipped) }),
            ("falling_offsets", bad(BadInput::FallingOffsets)),
            ("offsets_past_the_end", bad(BadInput::OffsetsPastTheEnd)),
        ]);
    }
    if matches!(op, Operator::Backward | Operator::BackwardApply) {
        scenarios.push(("clamped", Scenario { max_gradient: 0.25, is_weighted: true, ..base() }));
    }
    if op.updates_tables() {
        scenarios.push(("adagrad", adagrad));
    }
    scenarios
}

/// Each passes a limit that kernels tend to have.
fn large_scenarios() -> [(&'static str, Scenario); 4] {
    [
        // The threads of a block, each with one column or with four.
        ("wide_rows", Scenario { tables: vec![[3, 1028], [4, 4100]], bags: 3, uses_adagrad: true, ..base() }),
        // The 4 KiB of a kernel's parameters.
        ("many_tables", Scenario { tables: vec![[5, 4]; 600], bags: 3, longest_bag: 2, ..base() }),
        // The terms that one block adds up by itself.
        ("hot_row", Scenario { tables: vec![[2, 4]], bags: 9000, longest_bag: 2, ..base() }),
        ("long_bag", Scenario { tables: vec![[5000, 4]], bags: 3, longest_bag: 9000, ..base() }),
    ]
}

fn sample_trial(op: Operator, sample: Sample, random: &mut Rng) -> Trial {
    let tables = if sample.has_round_sizes { vec![[4, 16], [6, 32]] } else { vec![[4, 3], [7, 5]] };
    let mut scenario = Scenario { tables, bags: 4, longest_bag: 3, has_fixed_lengths: true, ..base() };
    if sample.has_other_scalars {
        scenario.learning_rate = 0.625;
        scenario.max_gradient = 0.5;
    }
    op.trial(sample.dtype, &scenario, random)
}

fn run_twice(session: &mut Session, op: Operator, dtype: DType, scenario: &Scenario) -> Result<(), Stop> {
    let trial = op.trial(dtype, scenario, &mut session.random);
    let first = trial.run(session, scenario.placement)?;
    let second = trial.run(session, scenario.placement)?;
    Ok(Requirement::OneUpdate.unless(first == second, || "the same call gave other bits the second time".into())?)
}

fn many_bags(session: &mut Session, op: Operator, dtype: DType, bags: usize) -> Result<(), Stop> {
    const WIDTH: usize = 16;
    // The table, the output or its gradient, the rows' gradients, and scratch memory.
    session.needs_memory(&[bags * WIDTH * size_of::<f32>(); 6])?;
    let tables = vec![[bags as i64, WIDTH as i64]];
    let scenario = Scenario { tables, bags, longest_bag: 2, has_fixed_lengths: true, ..base() };
    op.trial(dtype, &scenario, &mut session.random).run(session, Placement::Contiguous)?;
    Ok(())
}

fn stochastic_rounding(session: &mut Session, op: Operator, dtype: DType) -> Result<(), Stop> {
    let seed = session.random.i64(..);
    let weights_after = |step| {
        let results = op.quarter_step(dtype, seed, step).run(session, Placement::Contiguous);
        results.map(|results| results.of("weights"))
    };
    let first = weights_after(1)?;
    let again = weights_after(1)?;
    let next = weights_after(2)?;
    let risen = first.iter().filter(|&&weight| weight > 1.0).count() as f64 / first.len() as f64;
    // Ten standard deviations.
    Requirement::Values.unless((risen - 0.25).abs() < 0.05, || format!("{risen} of the weights rose, not 0.25"))?;
    Requirement::Values.unless(first != next, || "two steps drew the same noise".into())?;
    Ok(Requirement::OneUpdate.unless(first == again, || "the same seed and step drew other noise".into())?)
}

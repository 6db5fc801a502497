//! Every batch-norm operator, over dtypes, layouts and edge cases.

use super::fusion::Packing;
use super::layer::{Data, Layer, Options, Scenario};
use super::{trials, workloads};
use crate::client::DType;
use crate::harness::Placement::{self, *};
use crate::harness::{Operand, Requirement, Sample, Session, Stop, Suite, Trial};
use fastrand::Rng;

const DTYPES: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

/// More than 65,535 blocks of 256 threads take, an element to a thread.
const MILLIONS: usize = 17_000_000;

#[derive(Clone, Copy)]
struct Operator {
    name: &'static str,
    /// Fills in the call of a rank.
    trial: fn(&mut Trial, &Layer, usize),
    family: Family,
    /// It has an output that may be one of its inputs.
    aliases: bool,
    takes_group: bool,
    is_fused: bool,
}

/// Decides which edge cases an operator takes.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    Statistics,
    Merge,
    Elementwise,
    Gradients,
}

const OPERATORS: [Operator; 14] = [
    Operator::new("batch_norm_stats", trials::stats, Family::Statistics),
    Operator::new("batch_norm_moments", trials::moments, Family::Statistics),
    Operator::new("batch_norm_gather_stats_with_counts", trials::gather_stats, Family::Merge),
    Operator::new("batch_norm_merge_moments", trials::merge_moments, Family::Merge),
    Operator::new("batch_norm_elemt", trials::elemt, Family::Elementwise).aliasing(),
    Operator::new("batch_norm_backward_reduce", trials::backward_reduce, Family::Gradients),
    Operator::new("batch_norm_backward_elemt", trials::backward_elemt, Family::Gradients).aliasing(),
    Operator::new("sync_batch_norm_forward", trials::forward, Family::Statistics).aliasing().taking_group(),
    Operator::new("sync_batch_norm_backward", trials::backward, Family::Gradients).aliasing().taking_group(),
    Operator::new("fused_batch_norm_elemt", trials::elemt, Family::Elementwise).aliasing().fused(),
    Operator::new("fused_batch_norm_backward_reduce", trials::backward_reduce, Family::Gradients).fused(),
    Operator::new("fused_batch_norm_backward_elemt", trials::backward_elemt, Family::Gradients).aliasing().fused(),
    Operator::new("fused_batch_norm_forward", trials::forward, Family::Statistics).aliasing().taking_group().fused(),
    Operator::new("fused_batch_norm_backward", trials::backward, Family::Gradients).aliasing().taking_group().fused(),
];

struct Variant {
    name: String,
    scenario: Scenario,
    placement: Placement,
}

pub fn add(suite: &mut Suite) {
    for op in OPERATORS {
        let make = move |sample, random: &mut Rng| op.sample(sample, Contiguous, random);
        if op.family == Family::Merge {
            // A merge sees only statistics.
            op.add_variants(suite, &[DType::F32, DType::F64], merges);
            suite.add_operator(op.name, &[DType::F32], make);
            workloads::add_merge(suite, op.name);
        } else {
            op.add_variants(suite, &DTYPES, |dtype| op.on_one_rank(dtype));
            suite.add_operator(op.name, &Sample::DTYPES, make);
            op.add_large_sizes(suite);
            workloads::add(suite, op.name);
        }
        if op.takes_group {
            op.add_on_ranks(suite);
            workloads::add_on_ranks(suite, op.name);
        }
    }
}

impl Operator {
    const fn new(name: &'static str, trial: fn(&mut Trial, &Layer, usize), family: Family) -> Self {
        Self { name, trial, family, aliases: false, takes_group: false, is_fused: false }
    }

    const fn aliasing(self) -> Self {
        Self { aliases: true, ..self }
    }

    const fn taking_group(self) -> Self {
        Self { takes_group: true, ..self }
    }

    const fn fused(self) -> Self {
        Self { is_fused: true, ..self }
    }

    /// A fused one has the mask that suits the placement, unless the scenario names another.
    fn layer(self, scenario: &Scenario, placement: Placement, random: &mut Rng) -> Layer {
        let packing = scenario.packing.unwrap_or(Packing::suiting(placement, 1 + scenario.row_shape.len()));
        Layer::new(&Scenario { packing: self.is_fused.then_some(packing), ..scenario.clone() }, random)
    }

    fn trial_on(self, layer: &Layer, rank: usize) -> Trial {
        let mut trial = Trial::new(self.name);
        (self.trial)(&mut trial, layer, rank);
        trial
    }

    fn run(self, session: &mut Session, scenario: &Scenario, placement: Placement) -> Result<(), Stop> {
        let layer = self.layer(scenario, placement, &mut session.random);
        let trial = self.trial_on(&layer, session.member.rank).citing(scenario.requirement);
        let results = trial.run(session, placement)?;
        session.must_agree("running statistics", &[results.of("running_mean"), results.of("running_var")].concat());
        Ok(())
    }

    fn trial_of_shape(self, dtype: DType, shape: &[i64], placement: Placement, random: &mut Rng) -> Trial {
        self.trial_on(&self.layer(&Scenario::of_shape(dtype, shape), placement, random), 0)
    }

    fn sample(self, sample: Sample, placement: Placement, random: &mut Rng) -> Trial {
        let rows: &[i64] = if self.family == Family::Merge { &[2, 1, 4] } else { &[2] };
        let row_shape = if sample.has_round_sizes { [16, 4, 4] } else { [5, 3, 3] };
        let mut layer = self.layer(&Scenario::new(sample.dtype, rows, &row_shape), placement, random);
        if sample.has_other_scalars {
            layer.momentum = 0.625;
            layer.eps = 0.25;
        }
        self.trial_on(&layer, 0)
    }

    fn add_variants(self, suite: &mut Suite, dtypes: &[DType], variants: impl Fn(DType) -> Vec<Variant>) {
        for &dtype in dtypes {
            for Variant { name, scenario, placement } in variants(dtype) {
                let name = format!("{}/{dtype}/{name}", self.name);
                suite.add(name, move |session| self.run(session, &scenario, placement));
            }
        }
    }

    fn add_large_sizes(self, suite: &mut Suite) {
        let op = self.name;
        for placement in [Contiguous, ChannelsLast] {
            let make = move |sample, random: &mut Rng| self.sample(sample, placement, random);
            let layout = placement.name();
            // More rows than the second dimension of a grid holds. Statistics of any more values would lose too much
            // when they are added one by one in f32, which is allowed.
            let shape = if self.family == Family::Statistics { [70_001, 3, 1, 1] } else { [70_001, 2, 1, 2] };
            suite.add_large(format!("{op}/many_rows/{layout}"), make, placement, move |session, dtype| {
                self.run(session, &Scenario::of_shape(dtype, &shape), placement)
            });
            // At its full size it has more than 65,535 channels too.
            suite.add_large(format!("{op}/millions/{layout}"), make, placement, move |session, dtype| {
                // A mask can only be repeated in whole bytes.
                let shape = if self.is_fused { [4, 16, 6, 10] } else { [4, 7, 6, 10] };
                let trial = self.trial_of_shape(dtype, &shape, placement, &mut session.random);
                let tiles = MILLIONS.div_ceil(shape.iter().product::<i64>() as usize);
                session
                    .scale_up_to(tiles, |session, tiles| trial.run_tiled(session, placement, channel_dimension, tiles))
            });
            for dtype in Sample::DTYPES {
                suite.add(format!("{op}/{dtype}/huge/{layout}"), move |session| {
                    let shape = [2, if self.is_fused { 16 } else { 8 }, 64, 64];
                    let trial = self.trial_of_shape(dtype, &shape, placement, &mut session.random);
                    trial.run_huge(session, placement, channel_dimension)
                });
            }
        }
    }

    fn add_on_ranks(self, suite: &mut Suite) {
        for dtype in DTYPES {
            let basic = Scenario::new(dtype, &[2, 1, 4], &[5, 4, 7]);
            let mut variants = placed(&basic, &[Contiguous, ChannelsLast, Sliced, InPlace, Queued]);
            variants.extend(splits(dtype));
            if self.family == Family::Statistics && dtype == DType::F32 {
                variants.push(split_with_large_mean());
            }
            for Variant { name, scenario, placement } in variants {
                suite.add_on_ranks(format!("{}/{dtype}/ranks/{name}", self.name), move |session| {
                    // Ranks past the third hold what the third does.
                    let rows = (0..session.member.ranks).map(|rank| scenario.rows[rank.min(2)]).collect();
                    self.run(session, &Scenario { rows, ..scenario.clone() }, placement)
                });
            }
        }
    }

    fn on_one_rank(self, dtype: DType) -> Vec<Variant> {
        let shaped = |shape: &[i64]| Scenario::of_shape(dtype, shape);
        // No size of the first is a multiple of a vector. Those of the second are, wherever it matters.
        let odd = shaped(&[3, 5, 4, 7]);
        let round = shaped(&[2, 16, 4, 4]);
        let mut variants = placed(&odd, &[Contiguous, ChannelsLast, Mixed, Sliced, Transposed, Flipped, Queued]);
        variants.extend(placed(&round, &[Misaligned, MisalignedChannelsLast]));
        if self.aliases {
            variants.extend(placed(&odd, &[InPlace]));
        }
        if self.family == Family::Gradients {
            variants.extend(placed(&odd.with_data(Data::RepeatedGradient), &[Expanded]));
        }
        let mut scenarios = vec![
            ("2d", shaped(&[37, 19])),
            ("3d", shaped(&[4, 3, 33])),
            ("5d", shaped(&[2, 3, 2, 3, 5])),
            ("round_sizes", round),
            ("many_channels", shaped(&[2, 515, 1, 2])),
            ("one_element", shaped(&[1, 3, 1, 1])),
            ("empty", shaped(&[0, 3, 2, 2]).citing(Requirement::Empty)),
            ("no_options", odd.with_options(Options::Absent)),
            ("some_options", odd.with_options(Options::Alternate)),
            ("other_parameter_dtypes", odd.with_options(Options::OtherDTypes)),
            ("nan", odd.with_data(Data::NanInOneChannel).citing(Requirement::NanChannel)),
        ];
        if matches!(dtype, DType::F32 | DType::F16) {
            // More than f16 can count or add up, and more than one block or thread takes.
            scenarios.push(("long_channels", shaped(&[5, 2, 16_001])));
        }
        if self.family == Family::Statistics && dtype == DType::F32 {
            let unstable = shaped(&[8, 4, 9, 9]).citing(Requirement::Variance);
            scenarios.push(("large_mean", unstable.with_data(Data::LargeMean)));
            scenarios.push(("constant", unstable.with_data(Data::Constant)));
        }
        if self.is_fused {
            // Both the channels and the positions fill several bytes, and end within one.
            let ragged = shaped(&[3, 19, 5, 7]);
            let edge = match self.family {
                Family::Gradients => ("nan_where_masked", ragged.with_data(Data::NanWhereMasked)),
                _ => ("exactly_zero", ragged.with_data(Data::ZeroChannel)),
            };
            scenarios.extend([edge, ("no_residual", ragged.with_options(Options::NoResidual))]);
            for placement in [Contiguous, ChannelsLast, Sliced, Flipped] {
                let scenario = Scenario { packing: Some(Packing::suiting(placement, 4).other()), ..ragged.clone() };
                variants.push(Variant { name: format!("other_mask_{}", placement.name()), scenario, placement });
            }
        }
        for (name, scenario) in scenarios {
            if matches!(scenario.options, Options::Present | Options::NoResidual) && scenario.row_shape.len() > 1 {
                let name = format!("{name}_channels_last");
                variants.push(Variant { name, scenario: scenario.clone(), placement: ChannelsLast });
            }
            variants.push(contiguous(name, scenario));
        }
        variants
    }
}

fn channel_dimension(operand: &Operand) -> Option<usize> {
    let is_count = operand.dtype == DType::I64;
    if is_count { None } else { Some(usize::from(operand.shape.len() > 1)) }
}

fn contiguous(name: &str, scenario: Scenario) -> Variant {
    Variant { name: name.into(), scenario, placement: Contiguous }
}

fn placed(scenario: &Scenario, placements: &[Placement]) -> Vec<Variant> {
    let variant =
        |&placement: &Placement| Variant { name: placement.name().into(), scenario: scenario.clone(), placement };
    placements.iter().map(variant).collect()
}

/// How ranks can split a batch.
fn splits(dtype: DType) -> Vec<Variant> {
    let split = |rows: &[i64], row_shape: &[i64]| Scenario::new(dtype, rows, row_shape);
    let basic = split(&[2, 1, 4], &[5, 3]);
    let mut splits = vec![
        contiguous("uneven", split(&[1, 3, 2], &[5])),
        contiguous("empty_rank", split(&[0, 2, 0], &[5, 3]).citing(Requirement::Empty)),
        contiguous("all_empty", split(&[0, 0, 0], &[5, 3]).citing(Requirement::Empty)),
        contiguous("one_element", split(&[0, 1, 0], &[5])),
        contiguous("no_options", basic.with_options(Options::Absent)),
        contiguous("other_parameter_dtypes", basic.with_options(Options::OtherDTypes)),
        contiguous("nan", basic.with_data(Data::NanInOneChannel).citing(Requirement::NanChannel)),
    ];
    if matches!(dtype, DType::F32 | DType::F16) {
        splits.push(contiguous("long_channels", split(&[4, 4, 0], &[1, 10_000]).with_options(Options::OtherDTypes)));
    }
    splits
}

fn split_with_large_mean() -> Variant {
    let scenario = Scenario::new(DType::F32, &[3, 5, 2], &[4, 81]).with_data(Data::LargeMean);
    contiguous("large_mean", scenario.citing(Requirement::Variance))
}

fn merges(dtype: DType) -> Vec<Variant> {
    let basic = Scenario::new(dtype, &[2, 1, 4], &[19, 3]);
    let mut variants = placed(&basic, &[Contiguous, Sliced, Transposed, Flipped, Misaligned, Queued]);
    variants.extend(splits(dtype));
    variants.extend([
        contiguous("one_rank", Scenario::new(dtype, &[4], &[515])),
        contiguous("many_ranks", Scenario::new(dtype, &[1, 0, 3].repeat(23), &[3, 2])),
        contiguous("some_options", basic.with_options(Options::Alternate)),
        // One count passes 2^31 and their sum passes 2^32, but no product of two passes 2^63.
        contiguous("large_counts", Scenario { repeats: (1 << 28) + 1, ..basic }.citing(Requirement::Huge)),
    ]);
    if dtype == DType::F32 {
        variants.push(split_with_large_mean());
    }
    variants
}

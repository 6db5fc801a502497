//! Every batch-norm operator, over dtypes, layouts and edge cases.

mod layer;
mod trials;

use super::Suite;
use crate::check::requirement::Requirement;
use crate::check::session::Session;
use crate::check::trial::{Placement, Trial};
use crate::client::DType;
use layer::{Data, Layer, Options, Scenario};

const DTYPES: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

type Build = fn(&Layer, usize) -> Trial;

/// Which edge cases an operator takes.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Statistics,
    Merge,
    Elementwise,
    Gradients,
}

/// Each operator, its kind, and whether it has an output that may alias an input.
const OPERATORS: [(&str, Build, Kind, bool); 9] = [
    ("batch_norm_stats", trials::stats, Kind::Statistics, false),
    ("batch_norm_moments", trials::moments, Kind::Statistics, false),
    ("batch_norm_gather_stats_with_counts", trials::gather_stats, Kind::Merge, false),
    ("batch_norm_merge_moments", trials::merge_moments, Kind::Merge, false),
    ("batch_norm_elemt", trials::elemt, Kind::Elementwise, true),
    ("batch_norm_backward_reduce", trials::backward_reduce, Kind::Gradients, false),
    ("batch_norm_backward_elemt", trials::backward_elemt, Kind::Gradients, true),
    ("sync_batch_norm_forward", trials::forward, Kind::Statistics, true),
    ("sync_batch_norm_backward", trials::backward, Kind::Gradients, true),
];

pub fn add(suite: &mut Suite) {
    for (op, build, kind, aliases) in OPERATORS {
        for dtype in DTYPES.into_iter().filter(|dtype| kind != Kind::Merge || dtype.statistics() == *dtype) {
            let variants = if kind == Kind::Merge { merges(dtype) } else { on_one_rank(dtype, kind, aliases) };
            for (name, scenario, placement) in variants {
                suite.add(format!("{op}/{dtype}/{name}"), move |session| run(session, build, &scenario, placement));
            }
        }
        for dtype in [DType::F32, DType::F16, DType::BF16].into_iter().filter(|_| kind != Kind::Merge) {
            for placement in [Placement::Contiguous, Placement::ChannelsLast] {
                suite.add(format!("{op}/{dtype}/huge/{}", placement.name()), move |session| {
                    let layer = Layer::new(&Scenario::new(dtype, &[2], &[8, 64, 64]), &mut session.random);
                    build(&layer, 0).run_huge(session, placement)
                });
            }
        }
        for dtype in DTYPES.into_iter().filter(|_| op.starts_with("sync_")) {
            for (name, scenario, placement) in on_ranks(dtype, kind) {
                suite.add_on_ranks(format!("{op}/{dtype}/ranks/{name}"), move |session| {
                    // Ranks past the third hold what the third does.
                    let rows = (0..session.place.ranks).map(|rank| scenario.rows[rank.min(2)]).collect();
                    run(session, build, &Scenario { rows, ..scenario.clone() }, placement)
                });
            }
        }
    }
}

fn run(session: &mut Session, build: Build, scenario: &Scenario, placement: Placement) -> Result<(), super::Stop> {
    let layer = Layer::new(scenario, &mut session.random);
    let results = build(&layer, session.place.rank).citing(scenario.requirement).run(session, placement)?;
    session.must_agree("running statistics", &[results.of("running_mean"), results.of("running_var")].concat());
    Ok(())
}

type Variant = (String, Scenario, Placement);

fn placed(scenario: &Scenario, placements: &[Placement]) -> Vec<Variant> {
    placements.iter().map(|&placement| (placement.name().into(), scenario.clone(), placement)).collect()
}

fn on_one_rank(dtype: DType, kind: Kind, aliases: bool) -> Vec<Variant> {
    use Placement::*;
    let shaped = |shape: &[i64]| Scenario::new(dtype, &shape[..1], &shape[1..]);
    // No size is a multiple of a vector, and the second shape is one in every dimension that matters.
    let (usual, round) = (shaped(&[3, 5, 4, 7]), shaped(&[2, 16, 4, 4]));
    let mut variants = placed(&usual, &[Contiguous, ChannelsLast, Mixed, Sliced, Transposed, Flipped, Queued]);
    variants.extend(placed(&round, &[Misaligned, MisalignedChannelsLast]));
    variants.extend(placed(&usual, if aliases { &[InPlace] } else { &[] }));
    if kind == Kind::Gradients {
        variants.extend(placed(&Scenario { data: Data::RepeatedGradient, ..usual.clone() }, &[Expanded]));
    }
    let mut scenarios = vec![
        ("2d", shaped(&[37, 19])),
        ("3d", shaped(&[4, 3, 33])),
        ("5d", shaped(&[2, 3, 2, 3, 5])),
        ("round_sizes", round),
        ("many_channels", shaped(&[2, 515, 1, 2])),
        ("one_element", shaped(&[1, 3, 1, 1])),
        ("empty", shaped(&[0, 3, 2, 2]).citing(Requirement::Empty)),
        ("no_options", Scenario { options: Options::Absent, ..usual.clone() }),
        ("some_options", Scenario { options: Options::Alternate, ..usual.clone() }),
        ("other_parameter_dtypes", Scenario { options: Options::OtherDTypes, ..usual.clone() }),
        ("nan", Scenario { data: Data::NanInOneChannel, ..usual.citing(Requirement::NanChannel) }),
    ];
    if matches!(dtype, DType::F32 | DType::F16) {
        // More than f16 can count or add up, and more than one block or thread takes.
        scenarios.push(("long_channels", shaped(&[5, 2, 16_001])));
    }
    if kind == Kind::Statistics && dtype == DType::F32 {
        let unstable = |data| Scenario { data, ..shaped(&[8, 4, 9, 9]).citing(Requirement::Variance) };
        scenarios.extend([("large_mean", unstable(Data::LargeMean)), ("constant", unstable(Data::Constant))]);
    }
    for (name, scenario) in scenarios {
        if scenario.options == Options::Present && scenario.item.len() > 1 {
            variants.push((format!("{name}_channels_last"), scenario.clone(), ChannelsLast));
        }
        variants.push((name.into(), scenario, Contiguous));
    }
    variants
}

/// How ranks can split a batch.
fn splits(dtype: DType) -> Vec<(&'static str, Scenario)> {
    let split = |rows: &[i64], item: &[i64]| Scenario::new(dtype, rows, item);
    let mut splits = vec![
        ("uneven", split(&[1, 3, 2], &[5])),
        ("empty_rank", split(&[0, 2, 0], &[5, 3]).citing(Requirement::Empty)),
        ("all_empty", split(&[0, 0, 0], &[5, 3]).citing(Requirement::Empty)),
        ("one_element", split(&[0, 1, 0], &[5])),
        ("no_options", Scenario { options: Options::Absent, ..split(&[2, 1, 4], &[5, 3]) }),
        ("other_parameter_dtypes", Scenario { options: Options::OtherDTypes, ..split(&[2, 1, 4], &[5, 3]) }),
        ("nan", Scenario { data: Data::NanInOneChannel, ..split(&[2, 1, 4], &[5, 3]).citing(Requirement::NanChannel) }),
    ];
    if matches!(dtype, DType::F32 | DType::F16) {
        splits.push(("long_channels", Scenario { options: Options::OtherDTypes, ..split(&[4, 4, 0], &[1, 10_000]) }));
    }
    splits
}

fn large_mean(dtype: DType) -> Option<Variant> {
    let scenario = Scenario { data: Data::LargeMean, ..Scenario::new(dtype, &[3, 5, 2], &[4, 81]) };
    (dtype == DType::F32).then(|| ("large_mean".into(), scenario.citing(Requirement::Variance), Placement::Contiguous))
}

fn merges(dtype: DType) -> Vec<Variant> {
    use Placement::*;
    let usual = Scenario::new(dtype, &[2, 1, 4], &[19, 3]);
    let mut variants = placed(&usual, &[Contiguous, Sliced, Transposed, Flipped, Misaligned, Queued]);
    let more = [
        ("one_rank", Scenario::new(dtype, &[4], &[515])),
        ("many_ranks", Scenario::new(dtype, &[1, 0, 3].repeat(23), &[3, 2])),
        ("some_options", Scenario { options: Options::Alternate, ..usual }),
    ];
    variants.extend(splits(dtype).into_iter().chain(more).map(|(name, it)| (name.into(), it, Contiguous)));
    variants.into_iter().chain(large_mean(dtype)).collect()
}

fn on_ranks(dtype: DType, kind: Kind) -> Vec<Variant> {
    use Placement::*;
    let usual = Scenario::new(dtype, &[2, 1, 4], &[5, 4, 7]);
    let mut variants = placed(&usual, &[Contiguous, ChannelsLast, Sliced, InPlace, Queued]);
    variants.extend(splits(dtype).into_iter().map(|(name, it)| (name.into(), it, Contiguous)));
    variants.into_iter().chain(large_mean(dtype).filter(|_| kind == Kind::Statistics)).collect()
}

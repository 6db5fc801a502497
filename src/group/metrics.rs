//! Named metrics that one all-gather turns into the whole job's.

use super::group::Group;
use crate::ffi::Tag;
use crate::ffi::abi::*;
use crate::runtime::Context;
use crate::runtime::lock;
use opdock_sdk::abi::*;
use opdock_sdk::{Address, Counts, DType, Error, Operation, Result, ensure, try_filled};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

const MAX_METRICS: usize = OPDOCK_MAX_METRICS as usize;
const MAX_NAME_BYTES: usize = 63;

#[derive(Clone, Copy, PartialEq)]
#[repr(i32)]
enum MetricKind {
    Counter = OPDOCK_METRIC_COUNTER,
    Mean = OPDOCK_METRIC_MEAN,
    Min = OPDOCK_METRIC_MIN,
    Max = OPDOCK_METRIC_MAX,
}

impl MetricKind {
    fn new(raw: i32) -> Option<Self> {
        [Self::Counter, Self::Mean, Self::Min, Self::Max].into_iter().find(|&kind| kind as i32 == raw)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Counter => "a counter",
            Self::Mean => "a mean",
            Self::Min => "a minimum",
            Self::Max => "a maximum",
        }
    }
}

/// What was recorded for one metric, on one rank or on all.
#[derive(Clone, Copy)]
struct Tally {
    /// Of a counter. Wide, so that no sum over ranks overflows.
    count: i128,
    /// The weighted sum, the least or the greatest value.
    value: f64,
    weight: f64,
}

impl Tally {
    fn identity(kind: MetricKind) -> Self {
        let value = match kind {
            MetricKind::Min => f64::INFINITY,
            MetricKind::Max => f64::NEG_INFINITY,
            MetricKind::Counter | MetricKind::Mean => 0.0,
        };
        Self { count: 0, value, weight: 0.0 }
    }

    fn merged(self, other: Self, kind: MetricKind) -> Self {
        let value = match kind {
            _ if self.value.is_nan() || other.value.is_nan() => f64::NAN,
            MetricKind::Min => self.value.min(other.value),
            MetricKind::Max => self.value.max(other.value),
            MetricKind::Counter | MetricKind::Mean => self.value + other.value,
        };
        Self { count: self.count + other.count, value, weight: self.weight + other.weight }
    }
}

struct Metric {
    kind: MetricKind,
    local: Tally,
    reduced: Option<opdock_metric_info>,
}

/// What each rank sends. Its size is fixed, so that ranks which disagree still complete the collective.
#[repr(C)]
#[derive(Clone, Copy)]
struct RankTallies {
    declarations: u64,
    seconds: f64,
    /// Count, value and weight, in order of name.
    tallies: [(i64, f64, f64); MAX_METRICS],
}

/// A metric's kind, and then its name padded with zeros.
type Declaration = [u8; 1 + MAX_NAME_BYTES];

struct State {
    by_name: BTreeMap<String, Metric>,
    start: Instant,
}

#[repr(C)]
pub struct Metrics {
    tag: Tag,
    state: Mutex<State>,
}

crate::ffi::handle_type!(Metrics: opdock_metrics);

fn undeclared(name: &str) -> Error {
    Error::new(OPDOCK_NOT_FOUND, format!("no metric is named {name:?}; declare it first"))
}

fn overflow(name: &str) -> Error {
    Error::new(OPDOCK_OUT_OF_RANGE, format!("counter {name:?} overflows 64 bits"))
}

impl Metrics {
    pub fn new() -> Self {
        Self { tag: Tag::Metrics, state: Mutex::new(State { by_name: BTreeMap::new(), start: Instant::now() }) }
    }

    pub fn declare(&self, name: &str, kind: i32) -> Result {
        let kind = MetricKind::new(kind).ok_or_else(|| Error::invalid(format!("unknown metric kind {kind}")))?;
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&name.len()),
            "a metric's name has 1 to {MAX_NAME_BYTES} bytes, got {}",
            name.len()
        );
        let by_name = &mut lock(&self.state).by_name;
        ensure!(
            by_name.len() < MAX_METRICS || by_name.contains_key(name),
            "{name:?} is past the limit of {MAX_METRICS} metrics"
        );
        let metric = by_name.entry(name.into()).or_insert(Metric { kind, local: Tally::identity(kind), reduced: None });
        if metric.kind != kind {
            return Err(Error::new(
                OPDOCK_ALREADY_EXISTS,
                format!("metric {name:?} is {} already", metric.kind.name()),
            ));
        }
        Ok(())
    }

    pub fn add(&self, name: &str, amount: i64) -> Result {
        let mut state = lock(&self.state);
        let metric = state.by_name.get_mut(name).ok_or_else(|| undeclared(name))?;
        ensure!(metric.kind == MetricKind::Counter, "metric {name:?} is not a counter");
        metric.local.count = (metric.local.count as i64).checked_add(amount).ok_or_else(|| overflow(name))?.into();
        Ok(())
    }

    pub fn record(&self, name: &str, value: f64, weight: f64) -> Result {
        let mut state = lock(&self.state);
        let Metric { kind, local, .. } = state.by_name.get_mut(name).ok_or_else(|| undeclared(name))?;
        ensure!(*kind != MetricKind::Counter, "metric {name:?} is a counter");
        ensure!(
            weight.is_finite() && weight >= 0.0,
            "metric {name:?}: a weight is finite and not negative, got {weight}"
        );
        // The mean loss of an empty batch is NaN, and must not count.
        if weight > 0.0 {
            let value = if *kind == MetricKind::Mean { value * weight } else { value };
            *local = local.merged(Tally { count: 0, value, weight }, *kind);
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<opdock_metric_info> {
        let reduced = lock(&self.state).by_name.get(name).ok_or_else(|| undeclared(name))?.reduced;
        reduced.ok_or_else(|| Error::invalid(format!("metric {name:?} has not been reduced yet")))
    }

    /// A failure leaves what was recorded as it is.
    pub fn reduce(&self, group: Option<&Group>) -> Result {
        let mut state = lock(&self.state);
        let declarations = state.declarations();
        let end = Instant::now();
        let mut report = RankTallies {
            declarations: crc32fast::hash(declarations.as_flattened()).into(),
            seconds: (end - state.start).as_secs_f64(),
            tallies: [(0, 0.0, 0.0); MAX_METRICS],
        };
        for (sent, Metric { local, .. }) in report.tallies.iter_mut().zip(state.by_name.values()) {
            *sent = (local.count as i64, local.value, local.weight);
        }
        let reports = all_gather(group, report)?;
        if let Some(other) = reports.iter().position(|it| it.declarations != reports[0].declarations) {
            let declared = all_gather(group, declarations)?;
            return Err(disagreement([(0, &declared[0]), (other, &declared[other])]));
        }
        let reduce = |(index, (name, metric)): (usize, (&String, &Metric))| metric.reduced_over(name, &reports, index);
        let results: Vec<_> = state.by_name.iter().enumerate().map(reduce).collect::<Result<_>>()?;
        for (metric, result) in state.by_name.values_mut().zip(results) {
            (metric.local, metric.reduced) = (Tally::identity(metric.kind), Some(result));
        }
        state.start = end;
        Ok(())
    }
}

impl State {
    fn declarations(&self) -> [Declaration; MAX_METRICS] {
        let mut declarations = [[0; _]; _];
        for (declaration, (name, metric)) in declarations.iter_mut().zip(&self.by_name) {
            declaration[0] = metric.kind as u8;
            declaration[1..=name.len()].copy_from_slice(name.as_bytes());
        }
        declarations
    }
}

impl Metric {
    fn reduced_over(&self, name: &str, reports: &[RankTallies], index: usize) -> Result<opdock_metric_info> {
        let tallies = reports.iter().map(|report| report.tallies[index]);
        let tallies = tallies.map(|(count, value, weight)| Tally { count: count.into(), value, weight });
        let Tally { count, value, weight } =
            tallies.fold(Tally::identity(self.kind), |all, one| all.merged(one, self.kind));
        let seconds = reports.iter().map(|report| report.seconds).fold(0.0, f64::max);
        let total = count + i128::from(self.reduced.map_or(0, |earlier| earlier.total));
        let (Ok(count), Ok(total)) = (i64::try_from(count), total.try_into()) else { return Err(overflow(name)) };
        let value = match self.kind {
            MetricKind::Counter => count as f64,
            MetricKind::Mean => value / weight,
            MetricKind::Min | MetricKind::Max => value,
        };
        let per_second = if count == 0 { 0.0 } else { count as f64 / seconds };
        Ok(opdock_metric_info { struct_size: 0, value, weight, count, total, per_second, seconds })
    }
}

/// `T` is plain numbers with no padding.
fn all_gather<T: Copy>(group: Option<&Group>, own: T) -> Result<Vec<T>> {
    let Some(group) = group else { return Ok(vec![own]) };
    let mut all = try_filled(own, group.size).inspect_err(|error| group.fail(error))?;
    let gather = Operation::AllGather { counts: Counts::Even(size_of::<T>()) };
    let call = gather.to_raw(DType::U8.raw(), Address::of(&own), Address::of(all.as_mut_ptr()));
    // SAFETY: `all` has room for every rank's value, and any bytes make a `T`.
    unsafe { group.collective(None, &Context::plain(crate::runtime::cpu()), &call) }
        .inspect_err(|error| group.fail(error))?;
    Ok(all)
}

fn disagreement(ranks: [(usize, &[Declaration; MAX_METRICS]); 2]) -> Error {
    let kind_on = |declared: &[Declaration], name: &[u8]| {
        let declaration = declared.iter().find(|it| it[1..] == *name);
        declaration.and_then(|it| MetricKind::new(it[0].into())).map_or("not declared", MetricKind::name)
    };
    let [(first_rank, first), (second_rank, second)] = ranks;
    let mut names = first.iter().chain(second).map(|declaration| &declaration[1..]);
    let name = names.find(|name| kind_on(first, name) != kind_on(second, name)).unwrap_or_default();
    let message = format!(
        "metric {:?} is {} on rank {first_rank} but {} on rank {second_rank}",
        String::from_utf8_lossy(name).trim_end_matches('\0'),
        kind_on(first, name),
        kind_on(second, name)
    );
    Error::new(OPDOCK_MISMATCH, message)
}

use super::boundary::{Handle, give, guard, text, write_struct};
use crate::group::Group;
use crate::metrics::Metrics;
use opdock_sdk::abi::*;
use std::ffi::c_char;

/// Named metrics, recorded on each rank and reduced over all of them.
pub struct opdock_metrics {
    _opaque: [u8; 0],
}

/// The most metrics that one `opdock_metrics` holds.
pub const OPDOCK_MAX_METRICS: i64 = 128;

/// Metric kind: an exact sum of integers, with its rate.
pub const OPDOCK_METRIC_COUNTER: i32 = 1;
/// Metric kind: a weighted mean.
pub const OPDOCK_METRIC_MEAN: i32 = 2;
/// Metric kind: the least value.
pub const OPDOCK_METRIC_MIN: i32 = 3;
/// Metric kind: the greatest value.
pub const OPDOCK_METRIC_MAX: i32 = 4;

/// One metric over all ranks, for the interval that the last reduction ended. Every rank gets the same bits.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_metric_info {
    pub struct_size: u64,
    /// The count, mean, least or greatest value. With nothing recorded: 0, NaN, infinity and minus infinity.
    pub value: f64,
    /// The sum of the weights recorded.
    pub weight: f64,
    /// A counter's exact sum.
    pub count: i64,
    /// A counter's exact sum over all intervals so far.
    pub total: i64,
    /// `count / seconds`.
    pub per_second: f64,
    /// How long the interval was on the slowest rank.
    pub seconds: f64,
}

/// Makes an empty set of metrics, and starts its first interval.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_metrics_create(out: *mut *mut opdock_metrics) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { give(out, || Ok(Metrics::new().into_handle())) })
}

/// Adds a metric of an `OPDOCK_METRIC_*` kind, with a name of up to 63 bytes. All ranks declare the same metrics, in
/// any order, whether or not they record them. Repeating a declaration is harmless.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_metrics_declare(
    metrics: *mut opdock_metrics,
    name: *const c_char,
    kind: i32,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { Metrics::from_handle(metrics, "metrics")?.declare(text(name, "name")?, kind) })
}

/// Adds to a counter. What all ranks do together, such as an update, is counted on one of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_metrics_add(
    metrics: *mut opdock_metrics,
    name: *const c_char,
    amount: i64,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { Metrics::from_handle(metrics, "metrics")?.add(text(name, "name")?, amount) })
}

/// Records a value for a mean, a minimum or a maximum. With a weight of 0 it is ignored, even if it is NaN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_metrics_record(
    metrics: *mut opdock_metrics,
    name: *const c_char,
    value: f64,
    weight: f64,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { Metrics::from_handle(metrics, "metrics")?.record(text(name, "name")?, value, weight) })
}

/// Ends the interval, reduces all metrics over `group` in one collective, and starts the next interval.
/// All ranks call it together; `group` may be NULL. If their declarations differ, each gets `OPDOCK_MISMATCH` and
/// the metric's name, and the group stays usable. A failure keeps what was recorded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_metrics_reduce(
    metrics: *mut opdock_metrics,
    group: *mut opdock_group,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe {
        let group = (!group.is_null()).then(|| Group::from_handle(group, "group")).transpose()?;
        let metrics = Metrics::from_handle(metrics, "metrics");
        metrics.inspect_err(|error| group.into_iter().for_each(|group| group.fail(error)))?.reduce(group)
    })
}

/// Gives a metric as the last reduction left it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_metrics_describe(
    metrics: *const opdock_metrics,
    name: *const c_char,
    out: *mut opdock_metric_info,
) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { write_struct(out, "out", Metrics::from_handle(metrics, "metrics")?.get(text(name, "name")?)?) })
}

/// Frees the metrics. `metrics` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opdock_metrics_destroy(metrics: *mut opdock_metrics) -> opdock_status {
    // SAFETY: the caller keeps the header's rules.
    guard(|| unsafe { Metrics::take_handle(metrics, "metrics") }.map(drop))
}

//! Times one workload.

use super::timing;
use crate::client::{Buffer, Context, DType, Device, Group, Member, Op, Result, RouteCounter, RouteTaken, Tensor};
use crate::harness::{Setup, Work, Workload, topic};
use crate::options;
use std::time::Duration;

#[derive(Clone, Copy, clap::Args)]
pub struct Settings {
    /// The size of each case's main tensor or looked-up rows, and of the copy. Make it larger than the device's caches
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=4096))]
    size: u32,

    /// Roughly how long to spend timing each case
    #[arg(long, value_name = "SECONDS", default_value = "0.2", value_parser = options::seconds_above_zero)]
    time: Duration,
}

/// Of one call.
pub struct Measurement {
    pub description: String,
    pub route: RouteTaken,
    pub seconds: f64,
    pub bytes: usize,
    pub operations: Option<u64>,
}

impl Settings {
    /// The flags that give these settings.
    pub fn flags(self) -> [String; 2] {
        [format!("--size={}", self.size), format!("--time={}", self.time.as_secs_f64())]
    }

    pub fn setup(self, device: &Device, member: Member, group: Option<Group>) -> Setup {
        Setup { context: Context::new(device), bytes: i64::from(self.size) << 20, member, group }
    }

    /// In bytes read plus bytes written, per second.
    pub fn copy_bandwidth(self, setup: &Setup) -> Result<f64> {
        let context = &setup.context;
        let bytes = setup.bytes as usize;
        let from = Tensor::of_values(context, DType::U8, &[setup.bytes], &[1.0])?;
        let to = Buffer::new(context, bytes)?;
        let seconds = timing::median(self.time, context, None, || to.queue_copy(context, 0, from.buffer(), 0..bytes))?;
        Ok(2.0 * bytes as f64 / seconds)
    }

    pub fn measure(self, workload: &Workload, setup: &Setup) -> Result<Measurement> {
        let context = &setup.context;
        let group = setup.group.as_ref();
        // A rank that cannot make its call must not leave the others waiting for it.
        let work = (workload.build)(setup).inspect_err(|_| drop(group.map(Group::abort)))?;
        let call = Op::find(topic(&workload.name))?.prepare(&work.values)?;
        let routes = RouteCounter::start(context.device())?;
        let seconds = timing::median(self.time, context, group, || call.run(context).map(drop))?;
        let Work { description, bytes, operations, .. } = work;
        Ok(Measurement { description, route: routes.route_taken(group)?, seconds, bytes, operations })
    }
}

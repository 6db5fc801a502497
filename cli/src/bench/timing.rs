//! Times queued work by the host's clock, which every device has.

use crate::client::{Context, Group, Result};
use std::time::Instant;

const SAMPLES: usize = 5;

#[derive(Clone, Copy)]
pub struct Timer {
    /// To spend on one measurement.
    pub seconds: f64,
}

impl Timer {
    /// The seconds per call, over batches that each end with one wait. In a group, the slowest rank's time counts, so
    /// that all ranks make the same number of calls.
    pub fn median(self, context: &Context, group: Option<&Group>, call: impl Fn() -> Result) -> Result<f64> {
        let time = |calls: u32| {
            let start = Instant::now();
            (0..calls).try_for_each(|_| call()).and(context.synchronize())?;
            let seconds = start.elapsed().as_secs_f64();
            group.map_or(Ok(seconds), |group| group.maximum(seconds))
        };
        // The first call pays for page faults and compilation.
        time(1)?;
        let (mut calls, mut samples) = (1, vec![time(1)?]);
        while samples[0] < self.seconds / SAMPLES as f64 / 2.0 {
            calls *= 2;
            samples[0] = time(calls)?;
        }
        // A call that is far slower than the time allowed is sampled less often.
        while samples.len() < SAMPLES && samples.iter().sum::<f64>() < 4.0 * self.seconds {
            samples.push(time(calls)?);
        }
        samples.sort_by(f64::total_cmp);
        Ok(samples[(samples.len() - 1) / 2] / f64::from(calls))
    }
}

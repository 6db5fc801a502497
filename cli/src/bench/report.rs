//! The results of a run, as text and as JSON.

use super::measure::Measurement;
use crate::client::{Identity, RouteTaken};
use crate::table::Table;
use serde::Serialize;
use std::fmt;

#[derive(Serialize)]
pub struct Report {
    device: Identity,
    ranks: u32,
    pub passed: bool,
    copy_bytes_per_second: f64,
    cases: Vec<Record>,
}

/// A case that failed has no figures.
#[derive(Default, Serialize)]
struct Record {
    name: String,
    result: &'static str,
    message: Option<String>,
    description: Option<String>,
    seconds: Option<f64>,
    bytes: Option<usize>,
    share_of_copy: Option<f64>,
    flops: Option<f64>,
}

impl Report {
    pub fn new(device: Identity, ranks: u32, copy_bytes_per_second: f64) -> Self {
        Self { device, ranks, passed: true, copy_bytes_per_second, cases: Vec::new() }
    }

    pub fn add(&mut self, name: &str, outcome: Result<Measurement, String>) {
        self.passed &= outcome.is_ok();
        self.cases.push(match outcome {
            Ok(Measurement { description, route, seconds, bytes, operations }) => Record {
                name: name.into(),
                result: route.route().name(),
                message: if let RouteTaken::Fallback(reason) = route { Some(reason) } else { None },
                description: Some(description),
                seconds: Some(seconds),
                bytes: Some(bytes),
                share_of_copy: Some(bytes as f64 / seconds / self.copy_bytes_per_second),
                flops: operations.map(|operations| operations as f64 / seconds),
            },
            Err(message) => Record { name: name.into(), result: "failed", message: Some(message), ..Record::default() },
        });
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let copy_gigabytes = self.copy_bytes_per_second / 1e9;
        let mut table = Table::new(&["case", "size", "result", ">microseconds", ">gb/s", ">of copy", ">gflops"]);
        for Record { name, result, description, seconds, share_of_copy, flops, .. } in &self.cases {
            // A barrier moves no bytes.
            let share = share_of_copy.filter(|&share| share > 0.0);
            let time = seconds.map_or("-".into(), |seconds| format!("{:.1}", seconds * 1e6));
            let bandwidth = share.map_or("-".into(), |share| format!("{:.2}", share * copy_gigabytes));
            let percent = share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
            let gigaflops = flops.map_or("-".into(), |flops| format!("{:.1}", flops / 1e9));
            let description = description.as_deref().unwrap_or_default();
            table.row(&[name, &description, result, &time, &bandwidth, &percent, &gigaflops]);
        }
        write!(formatter, "{} copies at {copy_gigabytes:.1} GB/s, read plus written.\n\n{table}", self.device.name)?;
        for Record { name, message, .. } in self.cases.iter().filter(|record| record.seconds.is_none()) {
            writeln!(formatter, "\nFAILED {name}\n  {}", message.as_deref().unwrap_or_default())?;
        }
        Ok(())
    }
}

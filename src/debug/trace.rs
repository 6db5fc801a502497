//! Writes calls in Chrome's trace-event format, which Perfetto opens.
//!
//! Each event is written at once, over the closing bracket and with a new one. So the file is whole JSON even if the
//! process is killed, and a call that never returned shows as an open slice.

use super::files;
use crate::dispatch::{Route, ValidCall};
use crate::runtime::log::log;
use crate::schema;
use opdock_sdk::abi::*;
use opdock_sdk::{Result, fork};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const CLOSING: &str = "\n]\n";

/// By path, which changes with the folder and in a forked child. `None` once writing has failed.
static FILES: fork::Mutex<BTreeMap<PathBuf, Option<TraceFile>>> = fork::Mutex::new(BTreeMap::new());

struct TraceFile {
    file: File,
    /// Where `CLOSING` starts.
    end: u64,
}

impl TraceFile {
    /// A failure leaves no file.
    fn create(path: &Path) -> io::Result<Self> {
        let name = json!({ "name": format!("rank {}", files::rank()) });
        let first = json!({ "ph": "M", "name": "process_name", "pid": std::process::id(), "args": name });
        let opening = format!("[\n{first}");
        let file = File::create(path)?;
        if let Err(cause) = file.write_all_at(format!("{opening}{CLOSING}").as_bytes(), 0) {
            let _ = std::fs::remove_file(path);
            return Err(cause);
        }
        Ok(Self { file, end: opening.len() as u64 })
    }

    /// A failure leaves the file as it was.
    fn append(&mut self, event: &Value) -> io::Result<()> {
        let text = format!(",\n{event}{CLOSING}");
        if let Err(cause) = self.file.write_all_at(text.as_bytes(), self.end) {
            // Neither step needs more of the disk than the file had.
            self.file.set_len(self.end + CLOSING.len() as u64)?;
            self.file.write_all_at(CLOSING.as_bytes(), self.end)?;
            return Err(cause);
        }
        self.end += (text.len() - CLOSING.len()) as u64;
        Ok(())
    }
}

/// Whether any call has been traced.
pub fn has_begun() -> bool {
    !FILES.lock().is_empty()
}

pub fn begin(call: ValidCall) {
    let mut details = Map::new();
    details.insert("device".into(), call.context.device.name.as_str().into());
    for (index, argument) in call.op.schema.arguments.iter().enumerate() {
        let tensors = Vec::from_iter(call.args.tensors_at(index).iter().map(ToString::to_string));
        if !tensors.is_empty() {
            details.insert(argument.name.clone(), tensors.join(", ").into());
        }
        if let schema::Value::Program(program) = call.args.value(index) {
            details.insert(argument.name.clone(), program.to_string().into());
        }
    }
    record(json!({ "ph": "B", "cat": "opdock", "name": call.op.name(), "args": details }));
}

pub fn end(outcome: &Result<Route>) {
    let details = match outcome {
        Ok(route) => json!({ "route": route.name() }),
        Err(error) => json!({ "error": error.message() }),
    };
    record(json!({ "ph": "E", "args": details }));
}

fn record(mut event: Value) {
    // All ranks of a host share this clock, so their traces line up.
    let now = clock_gettime(ClockId::Monotonic);
    event["ts"] = (now.tv_sec as f64 * 1e6 + now.tv_nsec as f64 / 1e3).into();
    event["pid"] = std::process::id().into();
    event["tid"] = rustix::thread::gettid().as_raw_pid().into();

    let path = files::path_for("opdock-trace", "json");
    if let Err(cause) = append_to(&path, &event) {
        log(OPDOCK_LOG_ERROR, &format!("tracing stops, since {} cannot be written: {cause}", path.display()));
    }
}

/// After a failure, events for that path are dropped.
fn append_to(path: &Path, event: &Value) -> io::Result<()> {
    let mut files = FILES.lock();
    let is_first = !files.contains_key(path);
    let slot = files.entry(path.into()).or_default();
    let mut trace = match slot.take() {
        Some(trace) => trace,
        None if is_first => TraceFile::create(path)?,
        None => return Ok(()),
    };
    trace.append(event)?;
    *slot = Some(trace);
    Ok(())
}

//! Runs a captured call on a device, and compares it with the host's stored results.

use super::format::{self, Capture, damaged};
use super::rebuild::{Allocation, Rebuilt, owner};
use crate::debug::difference::{self, Noise};
use crate::debug::snapshot::Snapshot;
use crate::dispatch::redirect::with_output_allocator;
use crate::dispatch::{self, Route, ValidCall};
use crate::registry::{self, Op};
use crate::runtime::{Context, Device};
use crate::schema::Schema;
use opdock_sdk::{Address, DType, Error, Result, View};
use std::cell::RefCell;
use std::path::Path;

pub struct Replay {
    pub op: &'static Op,
    pub device: &'static Device,
    pub route: Route,
    /// `None` if the results now agree.
    pub difference: Option<String>,
}

/// Runs the capture at `path` on `device`, or else on the device that it was captured on.
pub fn replay(path: &Path, device: Option<&'static Device>) -> Result<Replay> {
    let capture = format::read(path)?;
    let schema = Schema::parse(&capture.call.schema).map_err(damaged)?;
    let op = registry::read().op(&schema.name).map_err(|error| error.context("load the adapter that defines it"))?;
    if !op.schema.covers(&schema) {
        return Err(Error::unsupported(format!(
            "it was captured as {:?}, which is now {:?}",
            schema.text, op.schema.text
        )));
    }
    if capture.call.arguments.len() != schema.arguments.len() {
        return Err(damaged("its arguments do not fit its schema"));
    }
    let device = device.map_or_else(|| registry::read().device(&capture.call.device), Ok)?;
    let rebuilt = Rebuilt::new(op, device, &capture)?;
    let (route, actual) =
        rebuilt.args().check(Context::plain(device), run).map_err(|error| error.context(op.name()))?;

    let in_schema_order =
        |input: &Snapshot| schema.arguments.iter().position(|it| input.name.split('.').next() == Some(&it.name));
    let Capture { mut inputs, expected, .. } = capture;
    inputs.sort_by_key(in_schema_order);
    Ok(Replay { op, device, route, difference: difference::describe(op, &expected, &actual, Noise::of(&inputs)) })
}

/// Gives the route that the call took, and its results.
fn run(call: ValidCall) -> Result<(Route, Vec<Snapshot>)> {
    dispatch::run_validators(call)?;
    let outputs = RefCell::new(Vec::new());
    let allocate = |index: usize, dtype: DType, shape: &[i64]| {
        let device = owner(&call.op.schema.arguments[index], call.context.device);
        let allocation = Allocation::new(device, shape.iter().product::<i64>() as u64 * dtype.size() as u64)?;
        // SAFETY: the allocation has the tensor's size, and lives until the results are read.
        let view = unsafe { View::new(device.location, Address::of(allocation.base), dtype, shape, None) };
        outputs.borrow_mut().push(allocation);
        Ok(view)
    };
    let (route, made) = with_output_allocator(call, &call.context, allocate, dispatch::run)?;
    Ok((route, Snapshot::of_results(call, &made)?))
}

//! How an operator runs on a device, and which route some calls really took.

use super::device::Device;
use super::ffi::{Result, output_struct, text};
use super::group::Group;
use super::op::Op;
use opdock::capi::*;
use opdock_sdk::Error;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Native,
    Composite,
    Fallback,
    None,
}

impl Route {
    pub(super) fn from_raw(raw: i64) -> Result<Self> {
        match raw {
            OPDOCK_ROUTE_NATIVE => Ok(Self::Native),
            OPDOCK_ROUTE_COMPOSITE => Ok(Self::Composite),
            OPDOCK_ROUTE_FALLBACK => Ok(Self::Fallback),
            OPDOCK_ROUTE_NONE => Ok(Self::None),
            unknown => Err(Error::invalid(format!("the library gave the unknown route {unknown}"))),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Composite => "composite",
            Self::Fallback => "fallback",
            Self::None => "none",
        }
    }
}

/// As `opdock_route_info`.
pub struct RouteInfo {
    pub route: Route,
    pub reason: String,
    pub adapter: String,
    pub declined_calls: u64,
    pub composite_calls: u64,
    pub fallback_calls: u64,
}

impl Op {
    pub fn route_info(&self, device: &Device) -> Result<RouteInfo> {
        // SAFETY: both handles are permanent, and the call fills in the struct, with C text.
        unsafe {
            let opdock_route_info { route, reason, adapter, declined_calls, composite_calls, fallback_calls, .. } =
                output_struct(|out| opdock_op_route_describe(self.handle, device.handle, out))?;
            Ok(RouteInfo {
                route: Route::from_raw(route)?,
                reason: text(reason),
                adapter: text(adapter),
                declined_calls,
                composite_calls,
                fallback_calls,
            })
        }
    }
}

pub const PRIMITIVES: [&str; 5] = ["map", "map_reduce", "matmul", "gather", "scatter"];

impl Device {
    /// Those of `PRIMITIVES` that run on kernels of its own.
    pub fn primitives(&self) -> Result<Vec<&'static str>> {
        let mut own = Vec::new();
        for name in PRIMITIVES {
            if Op::find(name)?.route_info(self)?.route == Route::Native {
                own.push(name);
            }
        }
        Ok(own)
    }
}

/// The slowest route that any of some calls, or any piece of one, took.
pub enum RouteTaken {
    Native,
    Composite,
    /// With the reason.
    Fallback(String),
}

impl RouteTaken {
    pub fn route(&self) -> Route {
        match self {
            Self::Native => Route::Native,
            Self::Composite => Route::Composite,
            Self::Fallback(_) => Route::Fallback,
        }
    }
}

/// Compares the library's counters for a device with what they were at the start.
pub struct RouteCounter {
    device: Device,
    at_start: Vec<(Op, RouteInfo)>,
}

impl RouteCounter {
    pub fn start(device: &Device) -> Result<Self> {
        let mut at_start = Vec::new();
        for op in Op::all()? {
            let info = op.route_info(device)?;
            at_start.push((op, info));
        }
        Ok(Self { device: device.clone(), at_start })
    }

    /// Counts from now.
    pub fn restart(&mut self) -> Result {
        for (op, info) in &mut self.at_start {
            *info = op.route_info(&self.device)?;
        }
        Ok(())
    }

    /// For the calls since the start, whose collectives used `group`. A device's own transport counts as native.
    pub fn route_taken(&self, group: Option<&Group>) -> Result<RouteTaken> {
        let is_staged = group.is_some_and(|group| group.is_staged);
        let mut taken = RouteTaken::Native;
        for (op, before) in &self.at_start {
            let after = op.route_info(&self.device)?;
            let fell_back = after.fallback_calls > before.fallback_calls;
            let used_composite = after.composite_calls > before.composite_calls;
            let fallback = |reason: &str| Ok(RouteTaken::Fallback(format!("{}: {reason}", op.name)));
            if op.is_collective() {
                if is_staged && (fell_back || used_composite) {
                    return fallback("the device has no transport");
                }
                if fell_back {
                    return fallback("the transport declined");
                }
            } else if fell_back {
                return fallback(&after.reason);
            } else if used_composite {
                taken = RouteTaken::Composite;
            }
        }
        Ok(taken)
    }
}

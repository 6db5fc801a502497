//! `opdock info`: what is loaded, and how each operator runs on each kind of device.

use crate::client::{self, Adapter, Device, Feature, Identity, Op, PRIMITIVES, Route, unless_empty};
use crate::output::{Outcome, Printer};
use crate::table::Table;
use indicatif::BinaryBytes;
use opdock_sdk::abi::*;
use serde::Serialize;
use std::ffi::OsString;
use std::fmt;
use std::process::ExitCode;

/// Shows the adapters, the devices, and how each operator runs on them
///
/// An operator runs natively (the device's own kernel), as a composite of other operators, or by fallback (the host's
/// kernel, on copies of the tensors). A kernel may still decline a call; `opdock check` counts those. A device
/// with kernels for all five primitives runs the other operators as composites of them.
///
/// Adapters come from the files and folders in OPDOCK_ADAPTER_PATH, and from the installed opdock-adapters folder.
#[derive(clap::Args)]
pub struct Arguments {
    /// Show only this kind of device, such as `sim`, or that of the adapter at this path
    #[arg(value_name = "DEVICE_OR_ADAPTER_PATH")]
    target: Option<OsString>,

    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Info {
    abi: String,
    adapters: Vec<AdapterInfo>,
    devices: Vec<DeviceInfo>,
    operators: Vec<OperatorInfo>,
}

#[derive(Serialize)]
struct AdapterInfo {
    name: String,
    loaded: bool,
    /// `None` if it was skipped.
    abi: Option<String>,
    path: Option<String>,
    note: Option<String>,
}

#[derive(Serialize)]
struct DeviceInfo {
    #[serde(flatten)]
    identity: Identity,
    features: Vec<&'static str>,
    /// Those of the five that it has kernels for.
    primitives: Vec<&'static str>,
    free_bytes: Option<u64>,
    total_bytes: Option<u64>,
}

#[derive(Serialize)]
struct OperatorInfo {
    device_kind: String,
    name: String,
    schema: String,
    route: &'static str,
    adapter: Option<String>,
    reason: String,
}

pub fn main(arguments: Arguments) -> Outcome {
    let printer = Printer::new(arguments.json)?;
    client::silence_warnings()?;
    let only = arguments.target.as_deref().map(Device::open).transpose()?;
    if only.is_none() {
        Adapter::load_on_demand()?;
    }
    let mut devices = Device::all()?;
    devices.retain(|device| only.as_ref().is_none_or(|only| only.kind == device.kind));
    let mut adapters = Adapter::all()?;
    adapters.retain(|adapter| only.as_ref().is_none_or(|only| only.adapter == adapter.name));
    let mut operators = Vec::new();
    for device in devices.iter().filter(|device| device.location.device_id == 0) {
        for op in Op::all()? {
            operators.push(describe_operator(op, device)?);
        }
    }
    let info = Info {
        abi: format!("{OPDOCK_ABI_MAJOR}.{OPDOCK_ABI_MINOR}"),
        adapters: adapters.into_iter().map(describe_adapter).collect(),
        devices: devices.into_iter().map(describe_device).collect::<client::Result<_>>()?,
        operators,
    };
    printer.print(&info, || info.to_string())?;
    Ok(ExitCode::SUCCESS)
}

fn describe_adapter(Adapter { name, path, note, status, abi_minor }: Adapter) -> AdapterInfo {
    let loaded = status == OPDOCK_OK;
    let abi = loaded.then(|| format!("{OPDOCK_ABI_MAJOR}.{abi_minor}"));
    AdapterInfo { name, loaded, abi, path: unless_empty(path), note: unless_empty(note) }
}

fn describe_device(device: Device) -> client::Result<DeviceInfo> {
    let memory = device.memory_info().ok();
    Ok(DeviceInfo {
        primitives: device.primitives()?,
        identity: device.identity(),
        features: Feature::ALL.into_iter().filter(|&feature| device.has(feature)).map(Feature::name).collect(),
        free_bytes: memory.map(|memory| memory.free),
        total_bytes: memory.map(|memory| memory.total),
    })
}

fn describe_operator(op: Op, device: &Device) -> client::Result<OperatorInfo> {
    let info = op.route_info(device)?;
    let reason = if op.is_collective() && info.route == Route::Composite {
        "the group's transport runs it, through the host if the device has none".into()
    } else {
        info.reason
    };
    Ok(OperatorInfo {
        device_kind: device.kind.clone(),
        name: op.name,
        schema: op.schema,
        route: info.route.name(),
        adapter: unless_empty(info.adapter),
        reason,
    })
}

impl fmt::Display for Info {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut adapters = Table::new(&["adapter", "state", "file", "note"]);
        for AdapterInfo { name, loaded, path, note, .. } in &self.adapters {
            let state = if *loaded { "loaded" } else { "skipped" };
            adapters.row(&[name, &state, &path.as_deref().unwrap_or("built in"), &note.as_deref().unwrap_or_default()]);
        }
        let mut devices =
            Table::new(&["device", "adapter", ">free", ">total", "primitives", "description", "features"]);
        for device in &self.devices {
            let [free, total] = [device.free_bytes, device.total_bytes]
                .map(|bytes| bytes.map_or("-".into(), |bytes| BinaryBytes(bytes).to_string()));
            let Identity { name, adapter, description, .. } = &device.identity;
            let description = description.as_deref().unwrap_or_default();
            let primitives = match device.primitives.len() {
                0 => "none".into(),
                count if count == PRIMITIVES.len() => "all five".into(),
                _ => device.primitives.join(", "),
            };
            devices.row(&[name, adapter, &free, &total, &primitives, &description, &device.features.join(", ")]);
        }
        write!(formatter, "opdock {}, ABI {}\n\n{adapters}\n{devices}", env!("CARGO_PKG_VERSION"), self.abi)?;
        for operators in self.operators.chunk_by(|first, second| first.device_kind == second.device_kind) {
            let mut table = Table::new(&["device", "operator", "route", "from", "why"]);
            for OperatorInfo { device_kind, name, route, adapter, reason, .. } in operators {
                table.row(&[device_kind, name, route, &adapter.as_deref().unwrap_or_default(), reason]);
            }
            write!(formatter, "\n{table}")?;
        }
        Ok(())
    }
}

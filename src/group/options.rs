//! A caller's `opdock_group_desc`, checked and completed from the environment.

use super::Transport;
use super::launch::{Place, variable};
use super::meeting::Store;
use crate::capi::boundary::{Handle, read_struct, text};
use crate::capi::{OPDOCK_GROUP_CHECK_COLLECTIVES, OPDOCK_MAX_RANKS, opdock_group_desc};
use crate::device::Device;
use crate::{loader, registry};
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, ensure};
use std::sync::Arc;
use std::time::Duration;

const DEFAULT_TIMEOUT_SECONDS: f64 = 600.0;
/// About three years, which keeps every deadline in range.
const LONGEST_SECONDS: f64 = 1e8;

/// The transport between hosts.
#[derive(Clone)]
pub enum Engine {
    Registered(&'static Transport),
    Supplied(Arc<Transport>),
}

impl std::ops::Deref for Engine {
    type Target = Transport;

    fn deref(&self) -> &Transport {
        match self {
            Self::Registered(transport) => transport,
            Self::Supplied(transport) => transport,
        }
    }
}

/// What a group passes on to those made from it.
#[derive(Clone)]
pub struct Settings {
    pub timeout: Duration,
    pub checking: bool,
    pub store: Option<Arc<Store>>,
    pub engine: Option<Engine>,
}

pub struct Options {
    pub settings: Settings,
    pub device: Option<&'static Device>,
    pub place: Place,
    pub name: String,
    /// Whether the caller gave the rank, the size and a name.
    pub self_placed: bool,
    /// Whether the engine was chosen by name.
    pub engine_named: bool,
}

impl Options {
    /// # Safety
    /// `desc` is NULL or as the header describes it.
    pub unsafe fn read(desc: *const opdock_group_desc) -> Result<Self> {
        // SAFETY: the caller's promise, and zeros are the defaults.
        let desc = unsafe { if desc.is_null() { std::mem::zeroed() } else { read_struct(desc, "desc")? } };
        // Both tables are taken before either is refused, so that both are released.
        // SAFETY: the caller's promise.
        let (store, supplied) = unsafe {
            (
                (!desc.store.is_null()).then(|| Store::read(desc.store)),
                (!desc.engine.is_null()).then(|| Transport::read(desc.engine).map_err(|it| it.context("desc.engine"))),
            )
        };
        let (store, supplied) = (store.transpose()?.map(Arc::new), supplied.transpose()?);
        // SAFETY: the caller's promise.
        let (device, name, engine_name) = unsafe {
            let optional_text = |it: *const std::ffi::c_char, name| (!it.is_null()).then(|| text(it, name)).transpose();
            (
                (!desc.device.is_null()).then(|| Device::from_handle(desc.device, "desc.device")).transpose()?,
                optional_text(desc.name, "desc.name")?.unwrap_or_default(),
                optional_text(desc.engine_name, "desc.engine_name")?,
            )
        };
        let unknown = desc.flags & !OPDOCK_GROUP_CHECK_COLLECTIVES;
        ensure!(unknown == 0, "desc.flags has the unknown flags {unknown:#x}");
        ensure!(supplied.is_none() || engine_name.is_none(), "give desc.engine or desc.engine_name, not both");
        loader::initialize()?;
        let engine_name = engine_name.map(String::from).or_else(|| variable("OPDOCK_ENGINE"));
        let engine_named = supplied.is_none() && engine_name.is_some();
        let settings = Settings {
            timeout: timeout(desc.timeout_seconds)?,
            checking: switch("OPDOCK_CHECK_COLLECTIVES")? || desc.flags != 0,
            store,
            engine: engine(supplied, engine_name.as_deref())?,
        };
        let self_placed = desc.size != 0 && !name.is_empty();
        Ok(Self { settings, device, place: place(&desc)?, name: name.into(), self_placed, engine_named })
    }
}

fn place(desc: &opdock_group_desc) -> Result<Place> {
    let opdock_group_desc { rank, size, .. } = *desc;
    if size == 0 {
        ensure!(rank == 0, "desc.rank is {rank}, but desc.size is 0, which takes both from the environment");
        return Place::from_environment();
    }
    ensure!((1..=OPDOCK_MAX_RANKS).contains(&size), "desc.size must be from 0 to {OPDOCK_MAX_RANKS}, got {size}");
    ensure!((0..size).contains(&rank), "desc.rank must be from 0 to {}, got {rank}", size - 1);
    Ok(Place { rank: rank as usize, size: size as usize, spread: None })
}

pub fn duration(name: &str, seconds: f64) -> Result<Duration> {
    ensure!(seconds > 0.0, "{name} must be a positive number of seconds, got {seconds}");
    Ok(Duration::from_secs_f64(seconds.min(LONGEST_SECONDS)))
}

fn timeout(seconds: f64) -> Result<Duration> {
    const NAME: &str = "OPDOCK_TIMEOUT_SECONDS";
    if seconds != 0.0 {
        return duration("desc.timeout_seconds", seconds);
    }
    let parse =
        |text: String| text.parse().map_err(|_| Error::invalid(format!("{NAME} must be a number, got {text:?}")));
    duration(NAME, variable(NAME).map_or(Ok(DEFAULT_TIMEOUT_SECONDS), parse)?)
}

fn switch(name: &str) -> Result<bool> {
    match variable(name).as_deref() {
        None | Some("0") => Ok(false),
        Some("1") => Ok(true),
        Some(other) => Err(Error::invalid(format!("{name} must be 0 or 1, got {other:?}"))),
    }
}

fn engine(supplied: Option<Transport>, name: Option<&str>) -> Result<Option<Engine>> {
    if let Some(engine) = supplied {
        ensure!(engine.device_kind == "cpu", "desc.engine must move cpu memory, not that of {}", engine.device_kind);
        return Ok(Some(Engine::Supplied(Arc::new(engine))));
    }
    let registry = registry::read();
    let engines = || registry.transports.iter().copied().filter(|it| it.device_kind == "cpu" && it.is_multi_host());
    let Some(name) = name else { return Ok(engines().next().map(Engine::Registered)) };
    let missing = || {
        let known: Vec<_> = engines().map(|engine| &engine.name).collect();
        Error::new(OPDOCK_NOT_FOUND, format!("no engine is named {name:?}; the loaded adapters offer {known:?}"))
    };
    engines().find(|engine| engine.name == name).map(|engine| Some(Engine::Registered(engine))).ok_or_else(missing)
}

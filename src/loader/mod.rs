//! Finds adapters and runs their entry points. Nothing is ever unloaded.

mod elf;
mod lock;
mod search;

use crate::ffi::c_text;
use crate::host::HOST;
use crate::registry::{self, Adapter, Registrar};
use crate::runtime::Device;
use crate::runtime::environment::secure_variable;
use crate::runtime::log::log;
use crate::{debug, dispatch, ops};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use lock::LoadLock;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, run_entry};
use search::{adapters_in, installed_folders, name_of, on_demand_adapters};
use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const ENTRY_SYMBOL: &str = "opdock_adapter_init";

type EntryPoint = unsafe extern "C" fn(*const opdock_host, *mut opdock_registrar) -> opdock_status;

/// Registers what is built in and loads the adapters on the search path, the first time it is called.
pub fn initialize() -> Result {
    static OUTCOME: OnceLock<Result> = OnceLock::new();
    if let Some(outcome) = OUTCOME.get() {
        return outcome.clone();
    }
    // An adapter has logged a line, and the framework's logger is calling back. What is built in is there by now.
    if LoadLock::is_held_by_this_thread() {
        return Ok(());
    }
    let lock = LoadLock::take()?;
    let mut warnings = Vec::new();
    let outcome = OUTCOME.get_or_init(|| {
        embed(registry::BUILT_IN, ops::register)?;
        dispatch::fallback::set_own_fallbacks(ops::OWN_FALLBACKS);
        embed("cpu", opdock_cpu::register)?;
        warnings = debug::read_environment()?;
        warnings.extend(load_search_path(&lock).iter().map(|error| format!("skipped {error}")));
        Ok(())
    });
    // The framework's logger may call back.
    drop(lock);
    for warning in warnings {
        log(OPDOCK_LOG_WARNING, &warning);
    }
    outcome.clone()
}

/// The registry, once the library is initialised.
pub fn registry() -> Result<registry::ReadGuard> {
    initialize().map(|()| registry::read())
}

/// A device by its name. If its kind is unknown, the on-demand adapter of that name is loaded first.
pub fn find_device(name: &str) -> Result<&'static Device> {
    let kind = name.split(':').next().unwrap_or(name);
    let is_known = registry()?.kind(kind).is_some();
    if !is_known && !LoadLock::is_held_by_this_thread() {
        load_on_demand(|adapter| adapter == kind)?;
    }
    registry::read().device(name)
}

/// Loads the on-demand adapters whose names are wanted. One that fails is listed as skipped, with its reason.
pub fn load_on_demand(is_wanted: impl Fn(&str) -> bool) -> Result {
    initialize()?;
    for file in on_demand_adapters().iter().filter(|file| is_wanted(&name_of(file))) {
        let lock = LoadLock::take()?;
        let name = c_text(&name_of(file));
        // It has been tried already, or another adapter of its name takes its place.
        if !registry::read().adapters.iter().any(|adapter| adapter.name == name) {
            _ = load_in(&lock, file);
        }
    }
    Ok(())
}

fn embed(name: &str, register: fn(&mut opdock_sdk::Registrar) -> Result) -> Result {
    // SAFETY: both arguments are the library's own.
    Registrar::run(&HOST, "".as_ref(), |registrar| unsafe { run_entry(&HOST, registrar, name, register) }).map(drop)
}

/// Loads the adapter at `path`, unless that file is loaded already.
pub fn load(path: &Path) -> Result<&'static Adapter> {
    load_in(&LoadLock::take()?, path)
}

fn load_in(_: &LoadLock, path: &Path) -> Result<&'static Adapter> {
    // An absolute path also keeps `dlopen` from searching.
    let file = path.canonicalize().map_err(|cause| Error::new(OPDOCK_NOT_FOUND, cause.to_string()));
    let outcome = file.and_then(|file| {
        if let Some(&adapter) = registry::read().adapters.iter().find(|adapter| adapter.file == file) {
            return Ok(adapter);
        }
        let entry = open(&file)?;
        // SAFETY: the user chose to trust this file, and the symbol's signature is the same in every version.
        Registrar::run(&HOST, &file, |registrar| unsafe { entry(&HOST, registrar) })
    });
    outcome.map_err(|error| record_skipped(path, error))
}

fn open(file: &Path) -> Result<EntryPoint> {
    let failed = |message: String| Error::new(OPDOCK_LOAD_FAILED, message);
    if !file.is_file() {
        return Err(failed("it is not a regular file".into()));
    }
    if elf::is_cut_short(file).map_err(|cause| failed(cause.to_string()))? {
        return Err(failed("the file is cut short".into()));
    }
    // SAFETY: loading runs the file's initialisers, which the user chose to trust.
    let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) }
        .map_err(|error| failed(error.source().map_or(error.to_string(), ToString::to_string)))?;
    // Its initialisers may have started threads, so even a file that is no adapter stays mapped.
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: this is the symbol's type in the header.
    let entry = unsafe { library.get::<EntryPoint>(ENTRY_SYMBOL) };
    entry.map(|entry| *entry).map_err(|_| failed(format!("it does not export {ENTRY_SYMBOL}, so it is not an adapter")))
}

fn record_skipped(path: &Path, error: Error) -> Error {
    let adapter = Adapter {
        name: c_text(&name_of(path)),
        file: PathBuf::new(),
        path: c_text(&path.to_string_lossy()),
        status: error.status(),
        note: error.c_message(),
        abi_minor: 0,
    };
    let mut registry = registry::write();
    if !registry.adapters.iter().any(|other| other.path == adapter.path && other.note == adapter.note) {
        registry.adapters.push(Box::leak(Box::new(adapter)));
    }
    error.context(format_args!("adapter {}", path.display()))
}

/// Gives the reasons for which files were skipped.
fn load_search_path(lock: &LoadLock) -> Vec<Error> {
    let mut errors = Vec::new();
    let mut files = Vec::new();
    let variable = secure_variable(c"OPDOCK_ADAPTER_PATH").unwrap_or_default();
    for entry in std::env::split_paths(&variable).filter(|entry| !entry.as_os_str().is_empty()) {
        if entry.is_relative() {
            errors.push(record_skipped(&entry, Error::invalid("entries of OPDOCK_ADAPTER_PATH must be absolute")));
        } else if entry.is_dir() {
            files.extend(adapters_in(&entry));
        } else {
            files.push(entry);
        }
    }
    errors.extend(files.iter().filter_map(|file| load_in(lock, file).err()));
    let folders = installed_folders().unwrap_or_else(|error| {
        errors.push(error);
        Vec::new()
    });
    let installed = folders.iter().flat_map(|folder| adapters_in(folder)).filter_map(|file| load_in(lock, &file).err());
    // An adapter on the search path takes the place of an installed one of the same name.
    errors.extend(installed.filter(|error| error.status() != OPDOCK_ALREADY_EXISTS));
    errors
}

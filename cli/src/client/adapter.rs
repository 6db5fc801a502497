//! The adapters that the library has loaded or skipped.

use super::ffi::{Result, output, output_struct, text, to_result};
use opdock::capi::*;
use opdock_sdk::abi::{OPDOCK_OK, opdock_status};
use opdock_sdk::{Error, ensure};
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const SEARCH_PATH: &str = "OPDOCK_ADAPTER_PATH";

pub struct Adapter {
    pub name: String,
    /// For people, so bytes that are not UTF-8 are replaced. Empty unless it came from a file.
    pub path: String,
    /// Why it was skipped, or its own remarks.
    pub note: String,
    /// `OPDOCK_OK` if it is loaded.
    pub status: opdock_status,
    pub abi_minor: u32,
}

impl Adapter {
    pub fn all() -> Result<Vec<Self>> {
        // SAFETY: the call writes the count.
        let count = unsafe { output(|out| opdock_adapter_count(out)) }?;
        (0..count).map(Self::at).collect()
    }

    /// Loads the installed adapters that wait until they are asked for.
    pub fn load_on_demand() -> Result {
        to_result(opdock_adapter_load_on_demand())
    }

    /// Loads a file. As a process's first call to the library, it replaces an installed adapter of the same name.
    pub fn load(path: &Path) -> Result<Self> {
        if let Ok(file) = path.canonicalize() {
            put_first_on_search_path(&file);
            // If the search skipped it, the installed one is loaded by now, and a second try would only blame the name.
            let is_this_file_skipped = |it: &Self| it.status != OPDOCK_OK && it.path == file.to_string_lossy();
            if let Some(skipped) = Self::all()?.into_iter().find(is_this_file_skipped) {
                return Err(Error::new(skipped.status, format!("adapter {}: {}", path.display(), skipped.note)));
            }
        }
        let c_path = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
        ensure!(!c_path.is_empty(), "{path:?} is not a path");
        // SAFETY: the path is C text, and the call writes the index.
        Self::at(unsafe { output(|out| opdock_adapter_load(c_path.as_ptr(), out)) }?)
    }

    fn at(index: i64) -> Result<Self> {
        // SAFETY: the call fills in the struct, with C text.
        unsafe {
            let opdock_adapter_info { name, path, note, status, abi_minor, .. } =
                output_struct(|out| opdock_adapter_describe(index, out))?;
            Ok(Self { name: text(name), path: text(path), note: text(note), status, abi_minor })
        }
    }
}

fn put_first_on_search_path(file: &Path) {
    let is_only_thread = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    if !is_only_thread || !file.is_file() {
        return;
    }
    let others = std::env::var_os(SEARCH_PATH).unwrap_or_default();
    if let Ok(all) = std::env::join_paths([file.into()].into_iter().chain(std::env::split_paths(&others))) {
        // SAFETY: there is no other thread to read the environment.
        unsafe { std::env::set_var(SEARCH_PATH, all) };
    }
}

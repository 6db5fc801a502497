//! The adapters that the library has loaded or skipped.

use super::{Error, Result, described, output, text};
use opdock::capi::*;
use opdock_sdk::abi::{OPDOCK_OK, opdock_status};
use opdock_sdk::ensure;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const SEARCH_PATH: &str = "OPDOCK_ADAPTER_PATH";

pub struct Adapter {
    pub name: String,
    /// Empty unless it came from a file.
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
        (0..unsafe { output(|out| opdock_adapter_count(out)) }?).map(Self::at).collect()
    }

    /// As a process's first call to the library, this takes the place of an installed adapter of the same name.
    pub fn load(path: &Path) -> Result<Self> {
        search_first(path);
        // If the search skipped it, the installed one is loaded by now, and a second try would only blame the name.
        let file = path.canonicalize().unwrap_or_else(|_| path.into());
        if let Some(skipped) = Self::all()?.iter().find(|it| it.status != OPDOCK_OK && Path::new(&it.path) == file) {
            return Err(Error::new(skipped.status, format!("adapter {}: {}", path.display(), skipped.note)));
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
                described(|out| opdock_adapter_describe(index, out))?;
            Ok(Self { name: text(name), path: text(path), note: text(note), status, abi_minor })
        }
    }
}

fn search_first(path: &Path) {
    let is_only_thread = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    let Some(file) = path.canonicalize().ok().filter(|file| file.is_file() && is_only_thread) else { return };
    let others = std::env::var_os(SEARCH_PATH).unwrap_or_default();
    if let Ok(all) = std::env::join_paths([file].into_iter().chain(std::env::split_paths(&others))) {
        // SAFETY: there is no other thread to read the environment.
        unsafe { std::env::set_var(SEARCH_PATH, all) };
    }
}

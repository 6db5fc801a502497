//! Where adapters are looked for.

use opdock_sdk::{Error, Result};
use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const INSTALLED_FOLDER: &str = "opdock-adapters";
const ON_DEMAND_FOLDER: &str = "on-demand";

pub fn adapters_in(folder: &Path) -> Vec<PathBuf> {
    let is_adapter = |name: &[u8]| name.starts_with(b"libopdock_") && name.ends_with(b".so");
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.filter(|it| is_adapter(it.file_name().as_bytes())).map(|it| it.path()).collect();
    files.sort();
    files
}

/// The name that a file such as `libopdock_sim.so` gives its adapter.
pub fn name_of(file: &Path) -> String {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    stem.strip_prefix("libopdock_").unwrap_or(&stem).into()
}

/// The installed adapters that wait until they are asked for, since finding their devices starts a driver.
pub fn on_demand_adapters() -> Vec<PathBuf> {
    let folders = installed_folders().unwrap_or_default();
    folders.iter().flat_map(|folder| adapters_in(&folder.join(ON_DEMAND_FOLDER))).collect()
}

/// The folder beside the library. The `opdock` tool has the library inside it, so it also looks in `../lib`.
pub fn installed_folders() -> Result<Vec<PathBuf>> {
    let file = own_file().map_err(|cause| {
        Error::system("the installed adapters, which OPDOCK_ADAPTER_PATH can name instead: /proc/self/maps", cause)
    })?;
    let Some(folder) = file.parent() else { return Ok(Vec::new()) };
    let mut folders = vec![folder.join(INSTALLED_FOLDER)];
    if folder.ends_with("bin") {
        folders.push(folder.with_file_name("lib").join(INSTALLED_FOLDER));
    }
    Ok(folders)
}

/// The file this code is mapped from. `dladdr` would give a path relative to a working directory that may have changed.
fn own_file() -> io::Result<PathBuf> {
    let address = own_file as fn() -> _ as usize;
    let maps = std::fs::read("/proc/self/maps")?;
    let mut mappings = maps.split(|&byte| byte == b'\n').filter_map(parse_mapping);
    let (_, file) = mappings.find(|(range, _)| range.contains(&address)).ok_or(io::ErrorKind::NotFound)?;
    Ok(file.into())
}

/// The addresses and the file of a line such as `7f00-7f80 r-xp 0 08:01 42 /lib/a.so`.
fn parse_mapping(line: &[u8]) -> Option<(Range<usize>, &Path)> {
    let first_word = line.split(|&byte| byte == b' ').next()?;
    let (start, end) = str::from_utf8(first_word).ok()?.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    let file = &line[line.iter().position(|&byte| byte == b'/')?..];
    Some((range, OsStr::from_bytes(file).as_ref()))
}

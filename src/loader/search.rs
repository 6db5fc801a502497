//! Where adapters are looked for.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const INSTALLED_FOLDER: &str = "opdock-adapters";

pub fn adapters_in(folder: &Path) -> Vec<PathBuf> {
    let is_adapter = |name: &[u8]| name.starts_with(b"libopdock_") && name.ends_with(b".so");
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.filter(|it| is_adapter(it.file_name().as_bytes())).map(|it| it.path()).collect();
    files.sort();
    files
}

/// The folder beside the library. The `opdock` tool has the library inside it, so it also looks in `../lib`.
pub fn installed_folders() -> impl Iterator<Item = PathBuf> {
    let folder = own_file().and_then(|file| Some(file.parent()?.to_owned()));
    let candidates = folder.into_iter().flat_map(|folder| {
        let library_folder = folder.ends_with("bin").then(|| folder.with_file_name("lib"));
        [Some(folder), library_folder]
    });
    candidates.flatten().map(|folder| folder.join(INSTALLED_FOLDER))
}

/// The file this code is mapped from. `dladdr` would give a path relative to a working directory that may have changed.
fn own_file() -> Option<PathBuf> {
    let address = own_file as fn() -> _ as usize;
    let maps = std::fs::read("/proc/self/maps").ok()?;
    maps.split(|&byte| byte == b'\n').find_map(|line| {
        let range = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
        let range = usize::from_str_radix(range.0, 16).ok()?..usize::from_str_radix(range.1, 16).ok()?;
        let path = &line[line.iter().position(|&byte| byte == b'/')?..];
        range.contains(&address).then(|| OsStr::from_bytes(path).into())
    })
}

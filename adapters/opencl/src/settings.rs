//! The `OPDOCK_OPENCL_*` variables, read once as the adapter loads.

use opdock_sdk::{Error, Result, ensure};
use std::ffi::OsString;
use std::path::PathBuf;

const DEFAULT_CACHE_MIB: u64 = 1024;
/// Enough for the scratch memory of most calls.
const DEFAULT_KEEP_MIB: u64 = 64;

/// Drivers read these themselves, and make another program of the same source and options.
const DRIVER_VARIABLES: [&str; 4] =
    ["AMD_OCL_BUILD_OPTIONS", "AMD_OCL_BUILD_OPTIONS_APPEND", "POCL_EXTRA_BUILD_FLAGS", "POCL_LLVM_CPU_NAME"];

/// The kind of device that launches are shaped for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// A few work items, each of which runs long loops of wide vectors.
    Cpu,
    /// Many work items, of which neighbours read neighbouring elements.
    Gpu,
}

#[derive(Debug)]
pub struct Settings {
    /// `None` keeps compiled programs in memory only.
    pub cache_folder: Option<PathBuf>,
    pub cache_bytes: u64,
    /// The most freed memory that is kept through a wait.
    pub keep_bytes: u64,
    /// `None` follows the device's type.
    pub style: Option<Style>,
    pub allows_f64: bool,
    /// For the driver's compiler.
    pub build_options: String,
    /// Those of `DRIVER_VARIABLES` that are set, with their values.
    pub driver_variables: String,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        // SAFETY: it only reads the process's auxiliary vector.
        let has_raised_privileges = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        // The variables choose code to run and files to write.
        Self::read(|name| if has_raised_privileges { None } else { std::env::var_os(name) })
    }

    fn read(environment: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variable = |name: &str| environment(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().into_owned());
        let mib_as_bytes = |name: &str, default: u64| -> Result<u64> {
            let parse = |value: String| value.parse().map_err(|_| refusal(name, "a whole number", &value));
            Ok(text(name).map_or(Ok(default), parse)?.saturating_mul(1 << 20))
        };
        let assignment = |name: &&str| text(name).map(|value| format!("{name}={value}\n"));
        let style = match text("OPDOCK_OPENCL_STYLE").as_deref() {
            None => None,
            Some("cpu") => Some(Style::Cpu),
            Some("gpu") => Some(Style::Gpu),
            Some(other) => return Err(refusal("OPDOCK_OPENCL_STYLE", "cpu or gpu", other)),
        };
        let allows_f64 = match text("OPDOCK_OPENCL_F64").as_deref() {
            None | Some("on" | "1") => true,
            Some("off" | "0") => false,
            Some(other) => return Err(refusal("OPDOCK_OPENCL_F64", "on or off", other)),
        };
        Ok(Self {
            cache_folder: cache_folder(variable)?,
            cache_bytes: mib_as_bytes("OPDOCK_OPENCL_CACHE_MIB", DEFAULT_CACHE_MIB)?,
            keep_bytes: mib_as_bytes("OPDOCK_OPENCL_KEEP_MIB", DEFAULT_KEEP_MIB)?,
            style,
            allows_f64,
            build_options: text("OPDOCK_OPENCL_OPTIONS").unwrap_or_default(),
            driver_variables: DRIVER_VARIABLES.iter().filter_map(assignment).collect(),
        })
    }
}

fn refusal(name: &str, expected: &str, value: &str) -> Error {
    Error::invalid(format!("{name} must be {expected}, got {value:?}"))
}

fn cache_folder(variable: impl Fn(&str) -> Option<OsString>) -> Result<Option<PathBuf>> {
    let absolute = |name| variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let Some(chosen) = variable("OPDOCK_OPENCL_CACHE").map(PathBuf::from) else {
        let caches = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
        return Ok(caches.map(|folder| folder.join("opdock/opencl")));
    };
    if chosen.as_os_str() == "off" || chosen.as_os_str() == "0" {
        return Ok(None);
    }
    ensure!(chosen.is_absolute(), "OPDOCK_OPENCL_CACHE must be an absolute path or off, got {chosen:?}");
    Ok(Some(chosen))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Settings> {
        Settings::read(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()))
    }

    #[test]
    fn the_cache_follows_the_most_specific_variable() {
        let folder = |variables| read(variables).unwrap().cache_folder;
        let home = ("HOME", "/home/me");
        assert_eq!(folder(&[]), None);
        assert_eq!(folder(&[("HOME", "/home/me")]), Some("/home/me/.cache/opdock/opencl".into()));
        let chosen = |name, value| read(&[home, (name, value)]).unwrap().cache_folder;
        assert_eq!(chosen("XDG_CACHE_HOME", "/fast"), Some("/fast/opdock/opencl".into()));
        assert_eq!(chosen("XDG_CACHE_HOME", "relative"), Some("/home/me/.cache/opdock/opencl".into()));
        assert_eq!(chosen("OPDOCK_OPENCL_CACHE", "/mine"), Some("/mine".into()));
        assert_eq!(chosen("OPDOCK_OPENCL_CACHE", "off"), None);
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for name in ["CACHE", "CACHE_MIB", "KEEP_MIB", "STYLE", "F64"].map(|end| format!("OPDOCK_OPENCL_{end}")) {
            let error = read(&[(&name, "maybe")]).unwrap_err();
            assert!(error.message().starts_with(&format!("{name} must be")), "{error}");
        }
    }
}

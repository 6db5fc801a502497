//! Lists the GPUs without starting CUDA, if possible.
//!
//! `cuInit` is slow, fixes `CUDA_VISIBLE_DEVICES`, and makes CUDA unusable in any child forked later. Every process
//! loads this adapter, so it asks the management library, NVML, which does none of that.

use crate::driver::{self, CUresult, cu};
use libloading::Library;
use opdock_sdk::{Error, Result};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;

const OLDEST_DRIVER: i32 = 12_000;
const NAME_BYTES: usize = 96;

/// The model of each GPU, in CUDA's order. The error says why there is none.
pub fn visible_models() -> Result<Vec<String>> {
    // SAFETY: these only load the driver and look at it. cudarc would panic on a missing file or function.
    unsafe {
        // cudarc prefers `libcuda.so`. If that is the toolkit's stub and is loaded first, it takes the driver's name,
        // and the framework gets it too.
        _ = Library::new("libcuda.so.1").map(ManuallyDrop::new);
        if !driver::is_culib_present() {
            return Err(Error::unsupported("NVIDIA's driver (libcuda.so.1) is not installed"));
        }
        if driver::culib().get::<unsafe extern "C" fn()>("cuDriverGetVersion").is_err() {
            return Err(Error::unsupported("the libcuda.so on the library path is not NVIDIA's driver"));
        }
    }
    let mut version = 0;
    // SAFETY: the output is writable. Every other function that the adapter calls comes with the version.
    match unsafe { driver::cuDriverGetVersion(&mut version) } {
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            return Err(Error::unsupported(
                "the libcuda.so on the library path is the CUDA toolkit's stub; take its folder off LD_LIBRARY_PATH",
            ));
        }
        result => driver::check("cuDriverGetVersion", result)?,
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::unsupported(format!("the driver is for CUDA {major}.{minor}, and 12.0 or later is needed")));
    }
    // SAFETY: the output is writable, and the call does not start CUDA.
    let started = unsafe { driver::cuDeviceGetCount(&mut 0) } == CUresult::CUDA_SUCCESS;
    let selection = std::env::var_os("CUDA_VISIBLE_DEVICES").map(|text| text.to_string_lossy().into_owned());
    let installed = if started { None } else { installed_models() };
    let models = match installed {
        Some(installed) => select(&installed, selection.as_deref()),
        None => ask_driver()?,
    };
    match selection {
        _ if !models.is_empty() => Ok(models),
        Some(selection) => Err(Error::unsupported(format!("CUDA_VISIBLE_DEVICES={selection:?} selects no GPU"))),
        None => Err(Error::unsupported("the driver finds no GPU")),
    }
}

fn ask_driver() -> Result<Vec<String>> {
    let mut count = 0;
    // SAFETY: every output is writable, and the name's length is right.
    unsafe {
        match driver::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(Vec::new()),
            result => driver::check("cuInit", result)?,
        }
        cu!(cuDeviceGetCount(&mut count))?;
        let model = |ordinal| {
            let (mut device, mut name) = (0, [0; NAME_BYTES]);
            cu!(cuDeviceGet(&mut device, ordinal))?;
            cu!(cuDeviceGetName(name.as_mut_ptr().cast(), NAME_BYTES as c_int, device))?;
            Ok(text(&name))
        };
        (0..count).map(model).collect()
    }
}

/// `None` if NVML is missing or fails.
fn installed_models() -> Option<Vec<String>> {
    type Plain = unsafe extern "C" fn() -> c_int;
    type Count = unsafe extern "C" fn(*mut c_uint) -> c_int;
    type Find = unsafe extern "C" fn(c_uint, *mut *mut c_void) -> c_int;
    type Name = unsafe extern "C" fn(*mut c_void, *mut c_char, c_uint) -> c_int;
    let succeeded = |code: c_int| (code == 0).then_some(());
    // SAFETY: the library is the driver's own, the types are those of nvml.h, and every output is writable.
    unsafe {
        let nvml = ManuallyDrop::new(Library::new("libnvidia-ml.so.1").ok()?);
        let (start, stop) = (nvml.get::<Plain>("nvmlInit_v2").ok()?, nvml.get::<Plain>("nvmlShutdown").ok()?);
        let count_devices = nvml.get::<Count>("nvmlDeviceGetCount_v2").ok()?;
        let find = nvml.get::<Find>("nvmlDeviceGetHandleByIndex_v2").ok()?;
        let name_of = nvml.get::<Name>("nvmlDeviceGetName").ok()?;
        let model = |index| {
            let (mut device, mut name) = (std::ptr::null_mut(), [0; NAME_BYTES]);
            succeeded(find(index, &mut device))?;
            succeeded(name_of(device, name.as_mut_ptr().cast(), NAME_BYTES as c_uint))?;
            Some(text(&name))
        };
        succeeded(start())?;
        let mut count = 0;
        let models = succeeded(count_devices(&mut count)).and_then(|()| (0..count).map(model).collect());
        stop();
        models
    }
}

fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

fn select(installed: &[String], selection: Option<&str>) -> Vec<String> {
    // CUDA and NVML order different models differently, so only a model that all share is certain.
    let shared = installed.first().filter(|&first| installed.iter().all(|model| model == first));
    let count = selection.map_or(installed.len(), |selection| count_selected(selection, installed.len()));
    vec![shared.map_or("NVIDIA GPU", String::as_str).to_owned(); count]
}

/// CUDA reads indices or UUIDs up to the first that is invalid, and finds no GPU at all if one repeats.
/// A UUID is taken on trust: a wrong one is an error at the device's first use.
fn count_selected(selection: &str, installed: usize) -> usize {
    let is_valid = |entry: &&str| {
        entry.starts_with("GPU-") || entry.starts_with("MIG-") || entry.parse().is_ok_and(|at: usize| at < installed)
    };
    let entries: Vec<_> = selection.split(',').map(str::trim).take_while(is_valid).collect();
    let repeats = entries.iter().enumerate().any(|(index, entry)| entries[..index].contains(entry));
    if repeats { 0 } else { entries.len().min(installed) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_selection_is_read_as_cuda_reads_it() {
        let cases =
            [("", 0), ("-1", 0), ("2", 1), ("3, 0", 2), ("0,2,-1,1", 2), ("1,4,2", 1), ("1,1", 0), ("GPU-a,GPU-b", 2)];
        for (selection, count) in cases {
            assert_eq!(count_selected(selection, 4), count, "{selection:?}");
        }
    }

    #[test]
    fn mixed_models_are_not_guessed() {
        assert_eq!(select(&["A".into(), "B".into()], Some("1")), ["NVIDIA GPU"]);
        assert_eq!(select(&["A".into(), "A".into()], None), ["A", "A"]);
    }
}

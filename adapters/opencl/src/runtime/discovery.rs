//! The devices of every installed driver, and what each can do.

use crate::driver::{self, Handle, cl, cl_info};
use crate::settings::{Settings, Style};
use opdock_sdk::{Error, Result};
use opencl_sys::*;
use std::ptr::null_mut;

/// Enough to fill any GPU's compute unit, and few enough for the registers of all.
const PREFERRED_GROUP: usize = 256;

#[derive(Clone)]
pub struct Properties {
    pub platform: Handle,
    pub device: Handle,
    pub description: String,
    /// All that a compiled program depends on, besides its source and options.
    pub identity: String,
    pub is_cpu: bool,
    pub style: Style,
    pub has_f64: bool,
    /// It can round a division and a square root of f32 correctly, if it is asked to.
    pub has_exact_division: bool,
    pub compute_units: usize,
    /// The most work items of a group: a power of two, and 1 in the CPU's style. A kernel may allow fewer.
    pub group_size: usize,
    /// Of a work group.
    pub local_bytes: u64,
    /// The size of a CPU's vector register.
    pub vector_bytes: usize,
    pub memory_bytes: u64,
    pub largest_buffer: u64,
    /// The most bytes that a kernel's arguments may have together.
    pub argument_bytes: usize,
}

impl Properties {
    /// Its allocations and its work may fail late. A CPU in the GPU's style is treated alike, for tests.
    pub fn acts_as_gpu(&self) -> bool {
        !self.is_cpu || self.style == Style::Gpu
    }
}

pub struct Found {
    /// GPUs and other accelerators come before CPUs.
    pub devices: Vec<Properties>,
    /// Why each of the others cannot be used.
    pub left_out: Vec<String>,
}

/// Loads OpenCL, and lists its devices. The error says why there is no driver.
pub fn discover(settings: &Settings) -> Result<Found> {
    driver::load()?;
    // SAFETY: `list` gives room for as many as it says.
    let platforms = list(|room, items, count| unsafe { cl!(clGetPlatformIDs(room, items, count)) });
    let platforms = platforms.ok().filter(|platforms| !platforms.is_empty());
    let platforms = platforms.ok_or_else(|| Error::unsupported("OpenCL's loader finds no driver"))?;
    let mut found = Found { devices: Vec::new(), left_out: Vec::new() };
    for platform in platforms {
        // SAFETY: the loader gave the platform, and `list` gives room for as many as it says.
        let devices =
            list(|room, items, count| unsafe { cl!(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, room, items, count)) });
        // SAFETY: the loader gave the platform, and the answer is text.
        let name = unsafe { cl_info!(text, clGetPlatformInfo(platform, CL_PLATFORM_NAME)) }.unwrap_or_default();
        let devices = devices.unwrap_or_else(|error| {
            found.left_out.push(format!("{name} lists no device: {error}"));
            Vec::new()
        });
        for device in devices {
            // SAFETY: the driver gave both handles.
            match unsafe { describe(platform, &name, device, settings) } {
                Ok(properties) => found.devices.push(properties),
                Err(reason) => found.left_out.push(format!("a device of {name} is left out: {reason}")),
            }
        }
    }
    found.devices.sort_by_key(|properties| properties.is_cpu);
    Ok(found)
}

/// Asks for the number of handles, and then for the handles.
fn list(ask: impl Fn(cl_uint, *mut cl_device_id, *mut cl_uint) -> Result) -> Result<Vec<cl_device_id>> {
    let mut count = 0;
    ask(0, null_mut(), &mut count)?;
    let mut items = vec![null_mut(); count as usize];
    ask(count, items.as_mut_ptr(), null_mut())?;
    Ok(items)
}

/// Asks the driver what a device can do. The error says why it cannot be used.
///
/// # Safety
/// `device` is one of `platform`'s.
unsafe fn describe(
    platform: cl_platform_id,
    platform_name: &str,
    device: cl_device_id,
    settings: &Settings,
) -> Result<Properties> {
    macro_rules! info {
        ($type:tt, $name:ident) => {
            // SAFETY: each answer has the type that the specification gives it.
            unsafe { cl_info!($type, clGetDeviceInfo(device, $name)) }?
        };
    }
    let name = info!(text, CL_DEVICE_NAME);
    let version = info!(text, CL_DEVICE_VERSION);
    let driver = info!(text, CL_DRIVER_VERSION);
    let extensions = info!(text, CL_DEVICE_EXTENSIONS);
    let has = |extension| extensions.split(' ').any(|it| it == extension);
    let floats = info!(cl_device_fp_config, CL_DEVICE_SINGLE_FP_CONFIG);
    let needs = [
        (!version.starts_with("OpenCL 1.0") && !version.starts_with("OpenCL 1.1"), "has no OpenCL 1.2"),
        (info!(cl_bool, CL_DEVICE_AVAILABLE) != 0, "is not available"),
        (info!(cl_bool, CL_DEVICE_COMPILER_AVAILABLE) != 0, "has no compiler"),
        (info!(cl_bool, CL_DEVICE_ENDIAN_LITTLE) != 0, "is big-endian"),
        (info!(text, CL_DEVICE_PROFILE) == "FULL_PROFILE" || has("cles_khr_int64"), "has no 64-bit integers"),
        (floats & CL_FP_INF_NAN != 0, "has no infinity or NaN"),
        (floats & CL_FP_ROUND_TO_NEAREST != 0, "does not round to nearest"),
    ];
    if let Some((_, lack)) = needs.iter().find(|(is_met, _)| !is_met) {
        return Err(Error::unsupported(format!("{name} {lack}")));
    }
    // SAFETY: the answer is text.
    let platform_version = unsafe { cl_info!(text, clGetPlatformInfo(platform, CL_PLATFORM_VERSION)) }?;
    let is_cpu =
        info!(cl_device_type, CL_DEVICE_TYPE) & (CL_DEVICE_TYPE_CPU | CL_DEVICE_TYPE_GPU) == CL_DEVICE_TYPE_CPU;
    let style = settings.style.unwrap_or(if is_cpu { Style::Cpu } else { Style::Gpu });
    let widest_group =
        info!(bytes, CL_DEVICE_MAX_WORK_ITEM_SIZES).first_chunk().map_or(1, |it| usize::from_ne_bytes(*it));
    let largest_group = info!(usize, CL_DEVICE_MAX_WORK_GROUP_SIZE).min(widest_group);
    let vector_bytes = info!(cl_uint, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT) as usize * size_of::<f32>();
    // Different chips can have one name, above all in virtual machines.
    let model = [info!(cl_uint, CL_DEVICE_VENDOR_ID), info!(cl_uint, CL_DEVICE_ADDRESS_BITS), vector_bytes as u32];
    Ok(Properties {
        platform: Handle(platform),
        device: Handle(device),
        description: format!("{name} ({platform_name} {driver})"),
        identity: format!("{platform_name}\n{platform_version}\n{name}\n{model:?}\n{version}\n{driver}\n{extensions}"),
        is_cpu,
        style,
        has_f64: settings.allows_f64 && has("cl_khr_fp64"),
        has_exact_division: floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0,
        compute_units: info!(cl_uint, CL_DEVICE_MAX_COMPUTE_UNITS).max(1) as usize,
        group_size: if style == Style::Cpu { 1 } else { 1 << largest_group.clamp(1, PREFERRED_GROUP).ilog2() },
        local_bytes: info!(u64, CL_DEVICE_LOCAL_MEM_SIZE),
        vector_bytes,
        memory_bytes: info!(u64, CL_DEVICE_GLOBAL_MEM_SIZE),
        largest_buffer: info!(u64, CL_DEVICE_MAX_MEM_ALLOC_SIZE),
        argument_bytes: info!(usize, CL_DEVICE_MAX_PARAMETER_SIZE),
    })
}

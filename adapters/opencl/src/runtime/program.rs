//! Turns source into the driver's kernel: from the disk's cache if it is there, and else with the compiler.

use super::discovery::Properties;
use crate::cache::Cache;
use crate::driver::{Context, Handle, KernelObject, ProgramObject, cl, cl_create, cl_info};
use crate::settings::Settings;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result, c_text, log};
use opencl_sys::*;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

pub struct Compiler {
    context: &'static Context,
    device: Handle,
    options: CString,
    /// The start of every key in the cache.
    identity: String,
    cache: Option<Arc<Cache>>,
}

pub struct Compiled {
    pub kernel: KernelObject,
    /// The most work items that the driver allows it in a group, rounded down to a power of two.
    pub largest_group: usize,
    pub program: BuiltProgram,
}

pub struct BuiltProgram {
    object: ProgramObject,
    /// The cache that lacks it, and its key there.
    unsaved: Option<(Arc<Cache>, String)>,
}

impl BuiltProgram {
    pub fn save(self) {
        if let Some((cache, key)) = self.unsaved
            && let Ok(binary) = binary_of(&self.object)
        {
            cache.write(&key, &binary);
        }
    }
}

impl Compiler {
    pub fn new(context: &'static Context, properties: &Properties, settings: &Settings) -> Self {
        // A GPU's division is otherwise approximate, so that even `x / x` need not be 1.
        let division = if properties.has_exact_division { "-cl-fp32-correctly-rounded-divide-sqrt " } else { "" };
        // Without `-w`, some drivers print their count of warnings to the user's terminal.
        let options = format!("-w {division}{}", settings.build_options);
        Self {
            context,
            device: properties.device,
            options: c_text(options.trim_end()),
            identity: format!("{}\n{}{options}\n", properties.identity, settings.driver_variables),
            cache: settings.cache_folder.clone().map(|folder| Arc::new(Cache::new(folder, settings.cache_bytes))),
        }
    }

    /// Builds `source`, and gives its `__kernel` function of that name.
    pub fn kernel(&self, name: &str, source: &str) -> Result<Compiled> {
        let start = Instant::now();
        let note = |action| log(OPDOCK_LOG_DEBUG, &format!("opencl: {action} {name} in {:.0?}", start.elapsed()));
        let key = format!("{}{source}", self.identity);
        let binary = self.cache.as_ref().and_then(|cache| cache.read(&key));
        // A driver may refuse its own binary, for example after an update that kept its version.
        if let Some(binary) = binary
            && let Ok(compiled) =
                self.load(&binary).and_then(|object| self.find(name, BuiltProgram { object, unsaved: None }))
        {
            note("loaded");
            return Ok(compiled);
        }
        let object = self.compile(source).map_err(|error| error.context(format_args!("compiling {name}")))?;
        note("compiled");
        self.find(name, BuiltProgram { object, unsaved: self.cache.clone().map(|cache| (cache, key)) })
    }

    fn find(&self, name: &str, program: BuiltProgram) -> Result<Compiled> {
        // SAFETY: the name is C text, success gives one reference, and the answer is a size.
        unsafe {
            let kernel =
                KernelObject::from_raw(cl_create!(clCreateKernel(program.object.raw(), c_text(name).as_ptr()))?);
            let most =
                cl_info!(usize, clGetKernelWorkGroupInfo(kernel.raw(), self.device.0, CL_KERNEL_WORK_GROUP_SIZE))?;
            Ok(Compiled { kernel, largest_group: 1 << most.max(1).ilog2(), program })
        }
    }

    fn compile(&self, source: &str) -> Result<ProgramObject> {
        let (mut text, length) = (source.as_ptr().cast(), source.len());
        // SAFETY: there is one text, with its length, and success gives one reference.
        self.build(unsafe {
            ProgramObject::from_raw(cl_create!(clCreateProgramWithSource(self.context.raw(), 1, &mut text, &length))?)
        })
    }

    fn load(&self, binary: &[u8]) -> Result<ProgramObject> {
        let context = self.context.raw();
        let (mut bytes, length) = (binary.as_ptr(), binary.len());
        // SAFETY: there is one device and one binary, with its length, and success gives one reference.
        self.build(unsafe {
            let raw =
                cl_create!(clCreateProgramWithBinary(context, 1, &self.device.0, &length, &mut bytes, null_mut()))?;
            ProgramObject::from_raw(raw)
        })
    }

    fn build(&self, program: ProgramObject) -> Result<ProgramObject> {
        let (raw, device) = (program.raw(), self.device.0);
        // SAFETY: there is one device, the options are C text, and so is the log.
        unsafe {
            cl!(clBuildProgram(raw, 1, &device, self.options.as_ptr(), None, null_mut())).map_err(|error| {
                let log = cl_info!(text, clGetProgramBuildInfo(raw, device, CL_PROGRAM_BUILD_LOG)).unwrap_or_default();
                Error::new(error.status(), format!("{error}; the driver's log:\n{log}"))
            })?;
        }
        Ok(program)
    }
}

fn binary_of(program: &ProgramObject) -> Result<Vec<u8>> {
    // SAFETY: the program has one device, so each answer is a list of one, and the binary has the size that it says.
    unsafe {
        let mut binary = vec![0u8; cl_info!(usize, clGetProgramInfo(program.raw(), CL_PROGRAM_BINARY_SIZES))?];
        let mut places = [binary.as_mut_ptr()];
        let (size, list) = (size_of_val(&places), places.as_mut_ptr().cast());
        cl!(clGetProgramInfo(program.raw(), CL_PROGRAM_BINARIES, size, list, null_mut()))?;
        Ok(binary)
    }
}

//! One device, opened at its first use.

use super::discovery::Properties;
use super::faults::Faults;
use super::kernel::Kernels;
use super::mapper::Mapper;
use super::pinned::Pinned;
use super::pool::Pool;
use super::program::Compiler;
use crate::driver::{self, Context, Queue, QueueObject, cl_create};
use crate::settings::Settings;
use crate::sync::lock;
use opdock_sdk::{Result, StreamHandle};
use opencl_sys::CL_CONTEXT_PLATFORM;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

pub const KIND: &str = "opencl";

/// What is registered as the device. Until it is used, it has no context and takes no memory.
pub struct LazyChip {
    pub properties: Properties,
    settings: Arc<Settings>,
    chip: OnceLock<Chip>,
    opening: Mutex<()>,
}

impl LazyChip {
    pub fn new(properties: Properties, settings: Arc<Settings>) -> Self {
        Self { properties, settings, chip: OnceLock::new(), opening: Mutex::new(()) }
    }

    /// Gives the chip, and opens it the first time.
    /// Every use of the driver starts here, so a forked child reaches neither it nor any lock of ours.
    #[inline]
    pub fn open(&self) -> Result<&Chip> {
        driver::check_process()?;
        self.chip.get().map_or_else(|| self.open_first(), Ok)
    }

    pub fn if_open(&self) -> Result<Option<&Chip>> {
        driver::check_process().map(|()| self.chip.get())
    }

    /// A failure is not remembered: the device may only be out of memory for now.
    #[cold]
    fn open_first(&self) -> Result<&Chip> {
        let _alone = lock(&self.opening);
        if let Some(chip) = self.chip.get() {
            return Ok(chip);
        }
        let chip = Chip::open(&self.properties, &self.settings)
            .map_err(|error| error.context(format_args!("opening {}", self.properties.description)))?;
        Ok(self.chip.get_or_init(|| chip))
    }
}

pub struct Chip {
    pub properties: Properties,
    pub context: &'static Context,
    default_queue: QueueObject,
    pub pool: Pool,
    pub pinned: Pinned,
    pub kernels: Kernels,
    pub faults: Faults,
}

impl Chip {
    fn open(properties: &Properties, settings: &Settings) -> Result<Self> {
        let list = [CL_CONTEXT_PLATFORM, properties.platform.0 as isize, 0];
        // SAFETY: the list ends with 0, the device is the platform's, and success gives one reference.
        let context = unsafe {
            Context::from_raw(cl_create!(clCreateContext(list.as_ptr(), 1, &properties.device.0, None, null_mut()))?)
        };
        let default_queue = QueueObject::new(&context, properties.device)?;
        let mapper = &*Box::leak(Box::new(Mapper::new(QueueObject::new(&context, properties.device)?)));
        let context = &*Box::leak(Box::new(context));
        Ok(Self {
            properties: properties.clone(),
            context,
            default_queue,
            pool: Pool::new(context, properties, mapper, settings.keep_bytes),
            pinned: Pinned::new(context, mapper),
            kernels: Kernels::new(Compiler::new(context, properties, settings), properties.is_cpu),
            faults: Faults::new(context),
        })
    }

    /// A stream is a `cl_command_queue`.
    #[inline]
    pub fn queue<'a>(&'a self, stream: StreamHandle<'a>) -> Queue<'a> {
        if stream.raw().is_null() {
            return self.default_queue.queue();
        }
        // SAFETY: the handle is live, and is one of this device's streams.
        unsafe { Queue::from_raw(stream.raw()) }
    }

    /// Waits for the queue, and reports what went wrong on it.
    pub fn synchronize(&self, queue: Queue) -> Result {
        let freed_so_far = self.pool.clock();
        let fault = self.faults.take(queue);
        // Nothing resets a CPU, so there the check is not worth its time.
        if self.properties.acts_as_gpu() {
            queue.finish_and_check()?;
        } else {
            queue.finish()?;
        }
        self.pool.note_finished(queue, freed_so_far);
        fault
    }
}

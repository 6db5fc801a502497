//! Compiled kernels, which are kept for the life of the process, and their launches.

use super::program::{BuiltProgram, Compiled, Compiler};
use crate::driver::{KernelObject, Queue, cl};
use crate::sync::lock;
use opdock_sdk::Result;
use opencl_sys::cl_mem;
use std::collections::BTreeMap;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

/// Names a kernel. It must hold all that the source depends on, besides the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Such as a program's id and some flags.
    pub variant: [u64; 2],
    /// The `__kernel` function.
    pub name: &'static str,
}

#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// `__global T *`. It may be NULL.
    Buffer(cl_mem),
    /// A struct of `long`s, by value.
    Words(&'a [i64]),
}

/// The shape of a launch. Keep `group` the same for each kernel: a CPU's driver compiles again for each.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// How many work groups, in each dimension.
    pub groups: [u64; 2],
    /// How many work items in each, all in the first dimension.
    pub group: usize,
}

impl Grid {
    pub fn line(groups: u64, group: usize) -> Self {
        Self { groups: [groups, 1], group }
    }
}

pub struct Kernel {
    /// OpenCL keeps the arguments in the kernel, so the lock is held from the first of them to the launch.
    state: Mutex<State>,
    /// A CPU's driver generates code on one of its own threads, as the kernel first runs.
    compiles_at_launch: bool,
    largest_group: usize,
}

struct State {
    object: KernelObject,
    /// Until the first launch.
    new_program: Option<BuiltProgram>,
}

impl Kernel {
    /// The most work items, up to `wanted`, that it can have in a group. On a GPU that depends on its registers.
    #[inline]
    pub fn allowed_group(&self, wanted: usize) -> usize {
        wanted.min(self.largest_group)
    }

    /// Caches a kernel that will not be launched, so that the next process learns its limit without compiling it.
    #[cold]
    pub fn save_unused(&self) {
        let new_program = lock(&self.state).new_program.take();
        if let Some(program) = new_program {
            program.save();
        }
    }

    /// # Safety
    /// The buffers are live, and with these arguments and this grid the kernel stays inside them.
    pub unsafe fn launch<'a>(
        &self,
        queue: Queue,
        arguments: impl IntoIterator<Item = Argument<'a>>,
        grid: Grid,
    ) -> Result {
        let global = [grid.groups[0] as usize * grid.group, grid.groups[1] as usize, 1];
        let local = [grid.group, 1, 1];
        let mut state = lock(&self.state);
        let kernel = state.object.raw();
        let (global, local) = (global.as_ptr(), local.as_ptr());
        // SAFETY: the driver copies each value, whose size is its own, and the caller vouches for what the kernel does.
        unsafe {
            for (index, argument) in (0..).zip(arguments) {
                let (size, value) = match &argument {
                    Argument::Buffer(buffer) => (size_of::<cl_mem>(), std::ptr::from_ref(buffer).cast()),
                    Argument::Words(words) => (size_of_val(*words), words.as_ptr().cast()),
                };
                cl!(clSetKernelArg(kernel, index, size, value))?;
            }
            cl!(clEnqueueNDRangeKernel(queue.raw(), kernel, 3, null(), global, local, 0, null(), null_mut()))?;
        }
        let new_program = state.new_program.take();
        drop(state);
        queue.flush()?;
        new_program.map_or(Ok(()), |program| self.after_first_launch(queue, program))
    }

    #[cold]
    fn after_first_launch(&self, queue: Queue, program: BuiltProgram) -> Result {
        // Only then does the binary hold that code. And a process that ended meanwhile would crash in the compiler.
        if self.compiles_at_launch {
            queue.finish()?;
        }
        program.save();
        Ok(())
    }
}

pub struct Kernels {
    compiled: Mutex<BTreeMap<Key, &'static Kernel>>,
    /// Its own lock, so that a compilation holds up no launch of another kernel.
    compiler: Mutex<Compiler>,
    is_cpu: bool,
}

impl Kernels {
    pub fn new(compiler: Compiler, is_cpu: bool) -> Self {
        Self { compiled: Mutex::default(), compiler: Mutex::new(compiler), is_cpu }
    }

    /// The kernel of that key. `source` is asked for only the first time.
    #[inline]
    pub fn get(&self, key: Key, source: impl FnOnce() -> Result<String>) -> Result<&'static Kernel> {
        match self.find(key) {
            Some(kernel) => Ok(kernel),
            None => self.compile(key, &source()?),
        }
    }

    fn find(&self, key: Key) -> Option<&'static Kernel> {
        lock(&self.compiled).get(&key).copied()
    }

    #[cold]
    fn compile(&self, key: Key, source: &str) -> Result<&'static Kernel> {
        let compiler = lock(&self.compiler);
        if let Some(kernel) = self.find(key) {
            return Ok(kernel);
        }
        let Compiled { kernel: object, largest_group, program } = compiler.kernel(key.name, source)?;
        let state = Mutex::new(State { object, new_program: Some(program) });
        let kernel = Box::leak(Box::new(Kernel { state, compiles_at_launch: self.is_cpu, largest_group }));
        lock(&self.compiled).insert(key, kernel);
        Ok(kernel)
    }
}

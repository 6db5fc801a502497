//! Device memory. Freed buffers are kept, since composites and frameworks ask for the same sizes again and again.
//!
//! Queued work may still use a freed buffer. So it goes only to the queue that freed it, until that has been waited
//! for. Giving it back to the driver is always safe: OpenCL delays that until the work is done.
//!
//! A wait gives most of them back, as in CUDA's pools. That is how a framework's emptied cache reaches the driver.

use super::discovery::Properties;
use super::mapper::Mapper;
use crate::driver::{Buffer, Context, Handle, Queue, QueueObject};
use crate::sync::lock;
use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};
use opencl_sys::CL_MEM_READ_WRITE;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

const SMALLEST_BUFFER: u64 = 512;
const LARGEST_ROUNDING: u64 = 2 << 20;
const LEAST_FOR_HUGE_PAGES: u64 = 4 << 20;
/// The most that is kept between waits, unless a quarter of the device's memory is less.
const MOST_KEPT: u64 = 2 << 30;

pub struct Pool {
    context: &'static Context,
    total_bytes: u64,
    largest_buffer: u64,
    kept_through_a_wait: u64,
    allocates_lazily: bool,
    is_host_memory: bool,
    mapper: &'static Mapper,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By size, and the oldest first.
    kept: BTreeMap<u64, VecDeque<Kept>>,
    kept_bytes: u64,
    used_bytes: u64,
    /// Counts the buffers ever freed.
    clock: u64,
    queues: Vec<KnownQueue>,
}

struct Kept {
    buffer: Buffer,
    freed_on: Handle,
    freed_at: u64,
}

struct KnownQueue {
    object: QueueObject,
    /// What it freed up to this time is no longer in use.
    finished_at: u64,
}

/// Eight sizes for each power of two, so that similar requests share buffers and little is wasted.
fn rounded(bytes: u64) -> u64 {
    bytes.next_multiple_of((bytes.next_power_of_two() / 16).clamp(SMALLEST_BUFFER, LARGEST_ROUNDING))
}

impl Pool {
    pub fn new(context: &'static Context, properties: &Properties, mapper: &'static Mapper, keep_bytes: u64) -> Self {
        Self {
            context,
            total_bytes: properties.memory_bytes,
            largest_buffer: properties.largest_buffer,
            kept_through_a_wait: keep_bytes,
            allocates_lazily: properties.acts_as_gpu(),
            is_host_memory: properties.is_cpu,
            mapper,
            state: Mutex::default(),
        }
    }

    pub fn allocate(&self, bytes: u64, queue: Queue) -> Result<Buffer> {
        if bytes > self.largest_buffer {
            return Err(refusal(bytes, format_args!("the driver's largest buffer has {}", self.largest_buffer)));
        }
        let size = rounded(bytes).min(self.largest_buffer);
        let mut state = lock(&self.state);
        let Some(spare) = self.total_bytes.checked_sub(state.used_bytes + size) else {
            return Err(refusal(bytes, format_args!("{} of {} are in use", state.used_bytes, self.total_bytes)));
        };
        state.used_bytes += size;
        if let Some(buffer) = state.take(size, queue) {
            return Ok(buffer);
        }
        state.keep_at_most(spare);
        // The driver may wait for the device, and other threads must not.
        drop(state);
        self.with_room(bytes, queue, || self.create(size)).inspect_err(|_| lock(&self.state).used_bytes -= size)
    }

    /// Runs `allocate`, and if it fails, runs it again after the driver has got back all that was freed.
    pub fn with_room<T>(&self, bytes: u64, queue: Queue, allocate: impl Fn() -> Result<T>) -> Result<T> {
        allocate().or_else(|_| {
            // A device that is lost fails here. Otherwise memory is what is wanting, whatever the driver's code.
            self.release_and_wait(queue)?;
            allocate().map_err(|cause| refusal(bytes, cause))
        })
    }

    fn release_and_wait(&self, queue: Queue) -> Result {
        let mut state = lock(&self.state);
        state.keep_at_most(0);
        let freeing_queues: Result<Vec<_>> = state.queues.iter().map(|known| known.object.queue().retain()).collect();
        drop(state);
        queue.finish_and_check()?;
        freeing_queues?.iter().try_for_each(|object| object.queue().finish_and_check())
    }

    fn create(&self, size: u64) -> Result<Buffer> {
        let buffer = Buffer::new(self.context, CL_MEM_READ_WRITE, size)?;
        if self.is_host_memory && size >= LEAST_FOR_HUGE_PAGES {
            self.mapper.ask_for_huge_pages(&buffer)?;
        }
        if self.allocates_lazily {
            self.mapper.put_on_device(&buffer)?;
        }
        Ok(buffer)
    }

    /// Keeps a buffer from `allocate` for reuse.
    pub fn free(&self, buffer: Buffer, queue: Queue) -> Result {
        let size = buffer.bytes()?;
        let mut state = lock(&self.state);
        state.used_bytes -= size;
        if state.known(queue.id()).is_none() {
            state.queues.push(KnownQueue { object: queue.retain()?, finished_at: 0 });
        }
        state.clock += 1;
        let kept = Kept { buffer, freed_on: queue.id(), freed_at: state.clock };
        state.kept.entry(size).or_default().push_back(kept);
        state.kept_bytes += size;
        state.keep_at_most(MOST_KEPT.min(self.total_bytes / 4));
        Ok(())
    }

    pub fn used_bytes(&self) -> u64 {
        lock(&self.state).used_bytes
    }

    /// How many buffers have been freed. Read it before a wait, and give it to `note_finished` afterwards.
    pub fn clock(&self) -> u64 {
        lock(&self.state).clock
    }

    pub fn note_finished(&self, queue: Queue, clock: u64) {
        let mut state = lock(&self.state);
        if let Some(known) = state.queues.iter_mut().find(|known| known.object.raw() == queue.raw()) {
            known.finished_at = known.finished_at.max(clock);
        }
        state.keep_at_most(self.kept_through_a_wait);
    }

    /// Gives the driver what a queue that is being destroyed has freed.
    pub fn forget(&self, queue: Queue) {
        let State { kept, kept_bytes, queues, .. } = &mut *lock(&self.state);
        kept.values_mut().for_each(|buffers| buffers.retain(|kept| kept.freed_on != queue.id()));
        *kept_bytes = kept.iter().map(|(size, buffers)| size * buffers.len() as u64).sum();
        queues.retain(|known| known.object.raw() != queue.raw());
    }
}

fn refusal(bytes: u64, reason: impl std::fmt::Display) -> Error {
    Error::new(OPDOCK_OUT_OF_MEMORY, format!("{bytes} bytes: {reason}"))
}

impl State {
    fn known(&self, queue: Handle) -> Option<&KnownQueue> {
        self.queues.iter().find(|known| known.object.raw() == queue.0)
    }

    /// Takes the latest buffer of this size that `queue` may use, since that is the likeliest to be in a cache.
    fn take(&mut self, size: u64, queue: Queue) -> Option<Buffer> {
        let is_idle = |kept: &Kept| self.known(kept.freed_on).is_some_and(|known| kept.freed_at <= known.finished_at);
        let position = self.kept.get(&size)?.iter().rposition(|kept| kept.freed_on == queue.id() || is_idle(kept))?;
        self.kept_bytes -= size;
        Some(self.kept.get_mut(&size)?.remove(position)?.buffer)
    }

    /// Releases the oldest buffers.
    fn keep_at_most(&mut self, bytes: u64) {
        while self.kept_bytes > bytes {
            self.kept.retain(|_, buffers| !buffers.is_empty());
            let oldest = self.kept.iter_mut().min_by_key(|(_, buffers)| buffers[0].freed_at);
            let (size, buffers) = oldest.expect("`kept_bytes` counts what is kept");
            buffers.pop_front();
            self.kept_bytes -= size;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_wastes_little_and_keeps_its_own_sizes() {
        for bytes in (0..40).flat_map(|power| [1 << power, (1 << power) + 1, 3 << power]) {
            let size = rounded(bytes);
            assert!(size >= bytes && size - bytes < (bytes / 8).clamp(SMALLEST_BUFFER, LARGEST_ROUNDING), "{bytes}");
            assert_eq!(rounded(size), size);
        }
    }
}

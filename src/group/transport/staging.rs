//! Runs a call on a connection that cannot reach its memory: copy to a staging buffer, run, copy back.
//!
//! A call is staged whole. In pieces, ranks that disagree on its size would agree on the first piece.

use crate::runtime::log::log;
use crate::runtime::{Context, DEFAULT_ALIGNMENT, Device, lock};
use opdock_sdk::abi::OPDOCK_LOG_ERROR;
use opdock_sdk::{Address, Collective, CollectiveKind, Connection, Counts, DType, Direction, Error, MemoryKind};
use opdock_sdk::{Message, MessageDirection, Native, Operation, Result, StreamHandle, Transfer};
use opdock_sdk::{try_collect, try_reserve};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A buffer up to this size is kept for the next call, since pinning memory costs more than copying it.
const KEPT_BYTES: usize = 64 << 20;
/// Each region starts at a multiple of this in the buffer.
const REGION_ALIGNMENT: usize = 64;

/// Memory that the connection can reach.
struct Buffer {
    device: &'static Device,
    memory: MemoryKind,
    base: Native,
    bytes: usize,
}

// SAFETY: the buffer owns its memory, which any thread may use and free.
unsafe impl Send for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the memory came from `allocate`, and every call waits for its copies.
        if let Err(error) = unsafe { self.device.free(self.base, self.memory, std::ptr::null_mut()) } {
            log(OPDOCK_LOG_ERROR, &format!("freeing a staging buffer: {error}"));
        }
    }
}

/// Some of the caller's memory, and where it lies in the buffer.
#[derive(Clone, Copy)]
struct Region {
    in_caller: Address,
    offset: usize,
    bytes: usize,
}

impl Region {
    fn in_buffer(self, buffer: &Buffer) -> Address {
        Address::new(buffer.base, self.offset as u64)
    }

    fn end(self) -> usize {
        self.offset + self.bytes
    }

    fn copy_in(self, buffer: &Buffer) -> Transfer {
        let direction = match buffer.memory {
            MemoryKind::Pinned => Direction::ToHost,
            MemoryKind::Device => Direction::ToDevice,
        };
        Transfer { to: self.in_buffer(buffer), from: self.in_caller, bytes: self.bytes as u64, direction }
    }

    fn copy_out(self, buffer: &Buffer) -> Transfer {
        let direction = match buffer.memory {
            MemoryKind::Pinned => Direction::ToDevice,
            MemoryKind::Device => Direction::ToHost,
        };
        Transfer { to: self.in_caller, from: self.in_buffer(buffer), bytes: self.bytes as u64, direction }
    }
}

/// Stages one group's calls, and keeps a buffer between them.
pub struct Stager {
    /// Pinned, to take a device's calls to a host connection. Device, to take the host's calls to a device's.
    memory: MemoryKind,
    kept: Mutex<Option<Buffer>>,
}

impl Stager {
    pub fn new(memory: MemoryKind) -> Self {
        Self { memory, kept: Mutex::new(None) }
    }

    /// Runs `call` on `connection`, which joins the call's ranks and reaches this stager's kind of memory.
    pub fn collective(&self, context: &Context, connection: &dyn Connection, call: Collective) -> Result {
        let input = Region { in_caller: call.send(), offset: 0, bytes: call.bytes_read() };
        let offset = if call.kind().may_share_buffer() { 0 } else { input.end().next_multiple_of(REGION_ALIGNMENT) };
        let output = Region { in_caller: call.receive(), offset, bytes: call.bytes_written() };
        let lacks_output = matches!(call.operation(), Operation::Reduce { root, .. } if root != call.rank());
        self.stage(context, &[input], &[output], |buffer, stream| {
            let receive = if lacks_output { Address::NULL } else { output.in_buffer(buffer) };
            let staged = call.operation().to_raw(call.dtype().raw(), input.in_buffer(buffer), receive);
            // SAFETY: this is the same call, on regions of the same sizes in memory that the connection reaches.
            connection.collective(unsafe { Collective::new(&staged, call.rank(), call.size()) }, stream)
        })
    }

    /// As `collective`, for a batch.
    pub fn send_receive(&self, context: &Context, connection: &dyn Connection, messages: &[&Message]) -> Result {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for (message, region) in lay_out(messages) {
            let regions = match message.direction() {
                MessageDirection::Send => &mut inputs,
                MessageDirection::Receive => &mut outputs,
            };
            try_reserve(regions, 1)?;
            regions.push(region);
        }
        self.stage(context, &inputs, &outputs, |buffer, stream| {
            // SAFETY: each message has a region of its own and of its size, in memory that the connection reaches.
            let moved =
                lay_out(messages).map(|(message, region)| unsafe { message.moved_to(region.in_buffer(buffer)) });
            let staged = try_collect(moved)?;
            connection.send_receive(&try_collect(&staged)?, stream)
        })
    }

    /// Copies `inputs` to a buffer, calls `run`, and copies `outputs` back. The regions are those of a checked call.
    fn stage(
        &self,
        context: &Context,
        inputs: &[Region],
        outputs: &[Region],
        run: impl FnOnce(&Buffer, StreamHandle) -> Result,
    ) -> Result {
        let bytes = inputs.iter().chain(outputs).map(|region| region.end()).max().unwrap_or(0);
        let buffer = self.take_buffer(context, bytes)?;
        let stream = match self.memory {
            MemoryKind::Pinned => StreamHandle::DEFAULT,
            MemoryKind::Device => context.stream_handle(),
        };

        // SAFETY: the call's memory is live, and the buffer has room for every region.
        unsafe { context.copy_and_wait(inputs.iter().map(|region| region.copy_in(&buffer))) }?;
        if let Err(error) = run(&buffer, stream) {
            // A device's connection may have queued work on the buffer.
            _ = context.synchronize();
            return Err(error);
        }
        // SAFETY: the call's memory is still live, and the buffer has room for every region.
        unsafe { context.copy_and_wait(outputs.iter().map(|region| region.copy_out(&buffer))) }?;

        if buffer.bytes <= KEPT_BYTES {
            *lock(&self.kept) = Some(buffer);
        }
        Ok(())
    }

    /// The kept buffer if it will do, or else a new one.
    fn take_buffer(&self, context: &Context, bytes: usize) -> Result<Buffer> {
        let device = context.device;
        if let Some(kept) = lock(&self.kept).take()
            && kept.bytes >= bytes
            && std::ptr::eq(kept.device, device)
        {
            return Ok(kept);
        }
        // Rounded up, so that growing calls seldom need a new one.
        let bytes = if bytes < KEPT_BYTES { bytes.next_power_of_two() } else { bytes };
        let base = device.allocate(bytes as u64, DEFAULT_ALIGNMENT, self.memory, context.stream)?;
        Ok(Buffer { device, memory: self.memory, base, bytes })
    }
}

/// Gives each message a region, one after the other.
fn lay_out<'a, 'b>(messages: &[&'a Message<'b>]) -> impl Iterator<Item = (&'a Message<'b>, Region)> {
    let mut offset = 0;
    messages.iter().map(move |&message| {
        let region = Region { in_caller: message.data(), offset, bytes: message.bytes() };
        offset = region.end().next_multiple_of(REGION_ALIGNMENT);
        (message, region)
    })
}

/// The host connection of ranks on several hosts that only their devices connect.
pub struct ThroughDevice {
    stager: Stager,
    device: &'static Device,
    connection: Arc<dyn Connection>,
}

impl ThroughDevice {
    /// `connection` moves the memory of `device`.
    pub fn new(device: &'static Device, connection: Arc<dyn Connection>) -> Self {
        Self { stager: Stager::new(MemoryKind::Device), device, connection }
    }

    /// Collective libraries for devices have no barrier, and gathering a byte from every rank is one.
    fn barrier(&self, call: Collective) -> Result {
        let own = 0u8;
        let mut all = vec![0u8; call.size()];
        let gather = Operation::AllGather { counts: Counts::Even(1) };
        let gather = gather.to_raw(DType::U8.raw(), Address::of(&own), Address::of(all.as_mut_ptr()));
        // SAFETY: `all` has a byte for each rank, and the gather takes the barrier's place on this connection.
        self.collective(unsafe { Collective::new(&gather, call.rank(), call.size()) }, StreamHandle::DEFAULT)
    }
}

impl Connection for ThroughDevice {
    fn collective(&self, call: Collective, _: StreamHandle) -> Result {
        if call.kind() == CollectiveKind::Barrier {
            return self.barrier(call);
        }
        self.stager.collective(&Context::plain(self.device), &*self.connection, call)?;
        self.check()
    }

    fn send_receive(&self, messages: &[&Message], _: StreamHandle) -> Result {
        self.stager.send_receive(&Context::plain(self.device), &*self.connection, messages)?;
        self.check()
    }

    /// The group aborts the device's connection itself.
    fn abort(&self, _: Error) {}

    fn check(&self) -> Result {
        self.connection.check()
    }

    fn set_timeout(&self, timeout: Duration) -> Result {
        self.connection.set_timeout(timeout)
    }
}

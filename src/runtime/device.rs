//! A registered device: checked calls to its adapter's memory functions.

use super::fault_note::{FaultNote, NOTE_WORDS};
use crate::ffi::{Handle, Tag, User, c_text, callback_result, text};
use opdock_sdk::abi::*;
use opdock_sdk::{Address, Direction, Error, MemoryKind, Native, Result, Transfer, ensure};
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const MAX_KINDS: usize = 32;
const MAX_ALIGNMENT: u64 = 4096;
pub const DEFAULT_ALIGNMENT: u64 = 256;

static CPU: OnceLock<&Device> = OnceLock::new();

/// The embedded adapter's device, which the library registers before anything else can run.
pub fn cpu() -> &'static Device {
    CPU.get().expect("the library has started")
}

/// A kind of device, such as `sim`, by its place in the registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(u8);

impl Kind {
    /// The registry starts with this kind.
    pub const CPU: Self = Self(0);

    pub const fn at(index: usize) -> Self {
        assert!(index < MAX_KINDS);
        Self(index as u8)
    }

    #[inline]
    pub fn index(self) -> usize {
        let index = usize::from(self.0);
        // SAFETY: `at` makes no other kind. Knowing so saves every call a bounds check.
        unsafe { std::hint::assert_unchecked(index < MAX_KINDS) };
        index
    }

    pub fn check_name(name: &str) -> Result {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        ensure!(
            (1..=32).contains(&name.len()) && name.chars().all(allowed),
            "a device kind is 1 to 32 lower-case letters, digits and underscores, got {name:?}"
        );
        Ok(())
    }
}

#[repr(C)]
pub struct Device {
    tag: Tag,
    pub kind: Kind,
    pub location: opdock_location,
    /// Its text pointers are stale; use the fields below.
    pub desc: opdock_device_desc,
    pub user: User,
    pub kind_name: String,
    pub name: String,
    pub c_name: CString,
    pub c_kind: CString,
    pub description: CString,
    pub adapter: CString,
    pub plain_context: opdock_context,
    pub fault_note: FaultNote,
    /// 0 until `memory_info` has given it.
    total_bytes: AtomicU64,
}

crate::ffi::handle_type!(Device: opdock_device);

// SAFETY: the ABI requires every device callback to be callable from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// A device that `publish` has yet to name.
    ///
    /// # Safety
    /// The text fields of `desc` are NULL or C text.
    pub unsafe fn new(desc: opdock_device_desc, user: User, adapter: &str) -> Result<Self> {
        let description = if desc.description.is_null() { c"".as_ptr() } else { desc.description };
        // SAFETY: both are NULL or C text.
        let (kind_name, description) = unsafe { (text(desc.kind, "kind")?, text(description, "description")?) };
        Kind::check_name(kind_name)?;
        check_callbacks(&desc)?;
        let known_flags = OPDOCK_DEVICE_FLAT_ADDRESSES | OPDOCK_DEVICE_PINNED_MEMORY;
        ensure!(desc.flags & !known_flags == 0, "unknown flags {:#x}", desc.flags & !known_flags);
        let device_type = match i32::try_from(desc.location_type) {
            Ok(0) => OPDOCK_LOCATION_EXTENSION,
            Ok(known @ 1..) => known,
            _ => return Err(Error::invalid(format!("location_type {} is no DLPack device type", desc.location_type))),
        };
        Ok(Self {
            tag: Tag::Device,
            kind: Kind::CPU,
            location: opdock_location { device_type, device_id: 0 },
            desc,
            user,
            kind_name: kind_name.into(),
            name: String::new(),
            c_name: CString::default(),
            c_kind: c_text(kind_name),
            description: c_text(description),
            adapter: c_text(adapter),
            plain_context: opdock_context { struct_size: size_of::<opdock_context>() as u64, ..Default::default() },
            fault_note: FaultNote::default(),
            total_bytes: AtomicU64::new(0),
        })
    }

    /// Names the device and makes it permanent.
    pub fn publish(self, kind: Kind, index: usize) -> &'static Self {
        let device = Box::leak(Box::new(self));
        device.kind = kind;
        device.location.device_id = index as i32;
        device.name = format!("{}:{index}", device.kind_name);
        device.c_name = c_text(&device.name);
        device.plain_context.device = device.handle();
        let device = &*device;
        if device.is_cpu() {
            CPU.get_or_init(|| device);
        }
        device
    }

    #[inline]
    pub fn is_cpu(&self) -> bool {
        self.kind == Kind::CPU
    }

    #[inline]
    pub fn has_flat_addresses(&self) -> bool {
        self.desc.flags & OPDOCK_DEVICE_FLAT_ADDRESSES != 0
    }

    /// The result of one of the device's callbacks.
    pub fn result(&self, action: &str, status: opdock_status) -> Result {
        if status == OPDOCK_OUT_OF_RANGE {
            self.fault_note.expire();
        }
        callback_result(status).map_err(|error| error.context(format_args!("{} {action}", self.name)))
    }

    /// Whether the adapter provides this kind of memory. Otherwise plain host memory stands in for pinned memory.
    fn provides(&self, memory: MemoryKind) -> bool {
        match memory {
            MemoryKind::Device => true,
            MemoryKind::Pinned => self.desc.flags & OPDOCK_DEVICE_PINNED_MEMORY != 0,
        }
    }

    /// NULL for 0 bytes.
    pub fn allocate(&self, bytes: u64, alignment: u64, memory: MemoryKind, stream: Native) -> Result<Native> {
        ensure!(
            alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT,
            "alignment must be a power of two up to {MAX_ALIGNMENT}, got {alignment}"
        );
        if !self.provides(memory) {
            return cpu().allocate(bytes, alignment, MemoryKind::Device, null_mut());
        }
        if bytes > i64::MAX as u64 {
            return Err(Error::new(OPDOCK_OUT_OF_MEMORY, format!("cannot allocate {bytes} bytes on {}", self.name)));
        }
        let mut base = null_mut();
        if bytes == 0 {
            return Ok(base);
        }
        let allocate = self.desc.allocate.expect("`new` requires it");
        // SAFETY: the arguments are checked above.
        let status = unsafe { allocate(self.user.get(), bytes, alignment, memory as i32, stream, &mut base) };
        self.result("allocate", status)?;
        if base.is_null() {
            return Err(Error::new(OPDOCK_INTERNAL, format!("{} allocate succeeded but gave NULL", self.name)));
        }
        Ok(base)
    }

    /// # Safety
    /// `base` is NULL or came from `allocate` with this `memory`, and is not used again.
    pub unsafe fn free(&self, base: Native, memory: MemoryKind, stream: Native) -> Result {
        if !self.provides(memory) {
            // The host's allocator knows nothing of the stream, which may still be copying this memory.
            let waited = self.synchronize(stream);
            // SAFETY: `allocate` took this memory from the CPU adapter.
            return unsafe { cpu().free(base, MemoryKind::Device, null_mut()) }.and(waited);
        }
        if base.is_null() {
            return Ok(());
        }
        let free = self.desc.free.expect("`new` requires it");
        // SAFETY: the adapter's `allocate` gave this memory.
        self.result("free", unsafe { free(self.user.get(), base, memory as i32, stream) })
    }

    /// # Safety
    /// Both ranges are valid until the copy completes.
    pub unsafe fn copy(&self, transfer: Transfer, stream: Native) -> Result {
        let Transfer { to, from, bytes, direction } = transfer;
        if bytes == 0 {
            return Ok(());
        }
        check_ranges(to, from, bytes)?;
        let overlap =
            direction == Direction::OnDevice && to.base == from.base && to.offset.abs_diff(from.offset) < bytes;
        ensure!(!overlap, "the ranges of {bytes} bytes at offsets {} and {} overlap", from.offset, to.offset);

        let copy = self.desc.copy.expect("`new` requires it");
        // SAFETY: the ranges are checked above, and outlive the copy.
        let status = unsafe {
            copy(self.user.get(), to.base, to.offset, from.base, from.offset, bytes, direction as i32, stream)
        };
        self.result("copy", status)
    }

    /// Copies to this device from `peer`, or declines if its adapter has no direct way.
    ///
    /// # Safety
    /// Both ranges are valid until the copy completes.
    pub unsafe fn copy_from_peer(&self, to: Address, peer: &Self, from: Address, bytes: u64, stream: Native) -> Result {
        ensure!(!std::ptr::eq(self, peer), "'peer' is the context's own device, {}", self.name);
        let is_related = self.kind == peer.kind && self.adapter == peer.adapter;
        let (Some(copy), true) = (self.desc.copy_from_peer, is_related) else {
            return Err(Error::unsupported(format!("{} has no direct copy from {}", self.name, peer.name)));
        };
        if bytes == 0 {
            return Ok(());
        }
        check_ranges(to, from, bytes)?;
        // SAFETY: the ranges are checked above, and outlive the copy. The peer is of the same kind and adapter.
        let status = unsafe {
            copy(self.user.get(), to.base, to.offset, peer.user.get(), from.base, from.offset, bytes, stream)
        };
        self.result("copy_from_peer", status)
    }

    pub fn synchronize(&self, stream: Native) -> Result {
        let Some(synchronize) = self.desc.stream_synchronize else { return Ok(()) };
        // SAFETY: the stream is one of this device's.
        let wait = || self.result("stream", unsafe { synchronize(self.user.get(), stream) });
        let stamp = self.fault_note.stamp();
        let error = match wait() {
            Err(error) if error.status() == OPDOCK_OUT_OF_RANGE => error,
            outcome => return outcome,
        };
        let explained = self.fault_note.explain(stamp, |from, words| {
            let to = Address::of(words.as_mut_ptr());
            let transfer =
                Transfer { to, from, bytes: size_of::<[i64; NOTE_WORDS]>() as u64, direction: Direction::ToHost };
            // SAFETY: the note is permanent, and the wait ends the use of `words`.
            unsafe { self.copy(transfer, stream) }.and(wait())
        })?;
        Err(explained.map_or(error, |fault| fault.context(format_args!("{} stream", self.name))))
    }

    /// Free and total bytes.
    pub fn memory_info(&self) -> Result<(u64, u64)> {
        let missing = || Error::unsupported(format!("{} reports no memory figures", self.name));
        let memory_info = self.desc.memory_info.ok_or_else(missing)?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outputs are writable.
        self.result("memory_info", unsafe { memory_info(self.user.get(), &mut free, &mut total) })?;
        Ok((free, total))
    }

    /// The size of its memory, if the adapter reports that. Once it has, it is not asked again.
    pub fn total_bytes(&self) -> Option<u64> {
        if self.desc.memory_info.is_some() && self.total_bytes.load(Relaxed) == 0 {
            self.total_bytes.store(self.memory_info().ok()?.1, Relaxed);
        }
        Some(self.total_bytes.load(Relaxed)).filter(|&total| total > 0)
    }
}

fn check_ranges(to: Address, from: Address, bytes: u64) -> Result {
    ensure!(!to.base.is_null(), "cannot copy {bytes} bytes to NULL");
    ensure!(!from.base.is_null(), "cannot copy {bytes} bytes from NULL");
    let offset = to.offset.max(from.offset);
    ensure!(offset.saturating_add(bytes) <= i64::MAX as u64, "{bytes} bytes at offset {offset} overflow");
    Ok(())
}

fn check_callbacks(desc: &opdock_device_desc) -> Result {
    macro_rules! require {
        ($needed:expr, $why:literal: $($field:ident),+) => {
            $(ensure!(!$needed || desc.$field.is_some(), concat!("'", stringify!($field), "' is NULL, but ", $why));)+
        };
    }
    macro_rules! given {
        ($($field:ident),+) => { $(desc.$field.is_some())||+ };
    }
    let streams = given!(stream_create, stream_destroy);
    let events =
        given!(event_create, event_destroy, event_record, event_query, event_synchronize, event_wait, event_elapsed);
    require!(true, "every device needs it": allocate, free, copy);
    require!(streams, "a device with streams needs it": stream_create, stream_destroy, stream_synchronize);
    require!(events, "a device with events needs it":
        event_create, event_destroy, event_record, event_query, event_synchronize, event_wait);
    Ok(())
}

//! The layout of the memory that a group shares: one header, then one block for each rank.

use super::event_count::EventCount;
use super::signature::Signature;
use crate::simd::CACHE_LINE;
use opdock_sdk::{Error, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::cell::UnsafeCell;
use std::fs::File;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};

/// Changes with the layout or the protocol, so that ranks whose releases differ in it refuse each other.
pub const PROTOCOL_VERSION: u32 = 1;
/// Rises with a change that a rank can also do without. A group keeps to the lowest of its ranks'. Release 1.0's is 0.
pub const REVISION: u128 = 1;
/// With more, a lane would be less than a cache line.
pub const MAX_RANKS: usize = ALL_LANES_BYTES / CACHE_LINE;

/// The most that a rank shows all its peers in a step: enough to hide the wait, and little enough to stay in cache.
pub const SLOT_BYTES: usize = 64 << 10;
const ALL_LANES_BYTES: usize = 256 << 10;
pub const INLINE_BYTES: usize = 32;
/// One for each bit of an inbox's masks.
pub const CELLS: usize = 64;
pub const CELL_BYTES: usize = 16 << 10;
pub const REPORT_BYTES: usize = 2048;

/// Keeps its contents off the pair of cache lines that the processor fetches with a neighbour.
#[repr(C, align(128))]
pub struct CachePadded<T>(pub T);

/// Gives its contents a cache line of their own.
#[repr(C, align(64))]
pub struct CacheLine<T>(pub T);

#[repr(C, align(4096))]
pub struct Header {
    /// One more than the rank whose report ended the group; 0 while it works.
    pub failed: CachePadded<AtomicU32>,
    pub wakeups: CachePadded<EventCount>,
}

#[repr(C, align(4096))]
pub struct Block {
    pub status: CachePadded<Status>,
    pub report: UnsafeCell<Report>,
    /// Used in turn, so that a rank fills one while its peers read the other.
    pub slots: [Slot; 2],
    /// Divided into a lane for each rank, for data that only one peer reads.
    pub lanes: UnsafeCell<[u8; ALL_LANES_BYTES]>,
    pub inbox: Inbox,
}

/// How each block's lanes are divided.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub bytes: usize,
    /// From one rank's lane to the next rank's.
    pub stride: usize,
    /// Whether a rank claims the cache lines that it reads and does not overwrite. See `relay::claim`.
    pub are_claimed: bool,
}

impl Lanes {
    pub fn new(ranks: usize, revision: u128) -> Self {
        if ranks == 2 && revision >= 1 {
            // A rank has no lane to itself, so its only peer can have them all.
            return Self { bytes: ALL_LANES_BYTES, stride: 0, are_claimed: true };
        }
        let bytes = SLOT_BYTES.min(ALL_LANES_BYTES / ranks / CACHE_LINE * CACHE_LINE);
        Self { bytes, stride: bytes, are_claimed: false }
    }
}

/// Written by its rank, and seldom.
#[repr(C)]
pub struct Status {
    /// One more than the processor that the rank last ran on.
    pub processor: AtomicI32,
    /// One more than a rank that it has long been waiting for, or 0.
    pub waits_for: AtomicU32,
    /// The rank has destroyed its group.
    pub left: AtomicBool,
}

/// Why a rank ended the group. Written once, before `Header::failed` points to it.
#[repr(C)]
pub struct Report {
    pub status: i32,
    pub length: u32,
    pub text: [u8; REPORT_BYTES],
}

/// What a rank shows all its peers in one step of a collective. The first three fields share a cache line.
#[repr(C, align(128))]
pub struct Slot {
    /// Stored last: the step that the rest belongs to.
    pub step: AtomicU64,
    pub signature: UnsafeCell<Signature>,
    pub inline: UnsafeCell<[u8; INLINE_BYTES]>,
    pub data: CachePadded<UnsafeCell<[u8; SLOT_BYTES]>>,
}

const _: () = assert!(std::mem::offset_of!(Slot, inline) + INLINE_BYTES == CACHE_LINE);

/// Where any rank leaves fragments of messages for this one. Cells are claimed one by one and have no order, so a
/// sender that stops half-way holds up no other.
#[repr(C)]
pub struct Inbox {
    /// The cells that a sender has taken and the receiver has not yet emptied.
    pub claimed: CachePadded<AtomicU64>,
    /// The cells that are ready to read.
    pub filled: CachePadded<AtomicU64>,
    pub fragments: [CacheLine<UnsafeCell<Fragment>>; CELLS],
    pub cells: [UnsafeCell<[u8; CELL_BYTES]>; CELLS],
}

/// What a cell holds.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Fragment {
    /// Grows with each fragment that `source` sends.
    pub sequence: u64,
    pub source: usize,
    pub tag: i64,
    pub dtype: opdock_sdk::abi::opdock_dtype,
    /// 0. As padding, it would show other ranks whatever the stack held.
    pub reserved: u32,
    /// Of the whole message.
    pub bytes: usize,
    pub offset: usize,
}

/// This process's mapping. All-zero memory is a group on which nothing has happened.
pub struct Segment {
    header: NonNull<Header>,
    ranks: usize,
}

// SAFETY: the memory is made to be shared; atomics order every access to the cells in it.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    fn bytes(ranks: usize) -> usize {
        size_of::<Header>() + ranks * size_of::<Block>()
    }

    /// Memory that has no name in any file system, and goes with its last user.
    pub fn create_file(ranks: usize) -> Result<File> {
        let failed = |cause| Error::system(format_args!("cannot create shared memory for {ranks} ranks"), cause);
        let file = File::from(memfd_create(c"opdock", MemfdFlags::CLOEXEC).map_err(|errno| failed(errno.into()))?);
        file.set_len(Self::bytes(ranks) as u64).map_err(failed)?;
        Ok(file)
    }

    /// Maps what `create_file` made for as many ranks.
    pub fn map(file: &File, ranks: usize) -> Result<Self> {
        let bytes = Self::bytes(ranks);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice, disturbs nothing.
        let address = unsafe { mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0) }
            .map_err(|errno| Error::system(format_args!("cannot map {bytes} bytes of shared memory"), errno.into()))?;
        Ok(Self { header: NonNull::new(address.cast()).expect("the kernel never picks address 0"), ranks })
    }

    #[inline]
    pub fn header(&self) -> &Header {
        // SAFETY: the mapping starts with the header, and lives as long as `self`.
        unsafe { self.header.as_ref() }
    }

    #[inline]
    pub fn blocks(&self) -> &[Block] {
        // SAFETY: the blocks follow the header, and whatever changes in them is an atomic or in an `UnsafeCell`.
        unsafe { std::slice::from_raw_parts(self.header.as_ptr().add(1).cast(), self.ranks) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no borrow of it outlives `self`.
        _ = unsafe { munmap(self.header.as_ptr().cast(), Self::bytes(self.ranks)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::mem::offset_of;

    /// Ranks of any two releases with the same `PROTOCOL_VERSION` map the same memory.
    #[test]
    fn the_layout_is_that_of_protocol_1() {
        assert_eq!((PROTOCOL_VERSION, size_of::<Header>(), offset_of!(Header, wakeups)), (1, 4096, 128));
        let block =
            [offset_of!(Block, report), offset_of!(Block, slots), offset_of!(Block, lanes), offset_of!(Block, inbox)];
        assert_eq!((block, size_of::<Block>()), ([128, 2304, 133_632, 395_776], 1_449_984));
        assert_eq!([offset_of!(Slot, signature), offset_of!(Slot, inline), offset_of!(Slot, data)], [8, 32, 128]);
        assert_eq!(
            [offset_of!(Inbox, filled), offset_of!(Inbox, fragments), offset_of!(Inbox, cells)],
            [128, 256, 4352]
        );
        assert_eq!([offset_of!(Fragment, dtype), offset_of!(Fragment, bytes), size_of::<Fragment>()], [24, 32, 48]);
    }

    #[test]
    fn lanes_are_whole_cache_lines_and_fit_their_block() {
        for ranks in 2..=MAX_RANKS {
            for revision in 0..=REVISION {
                let Lanes { bytes, stride, .. } = Lanes::new(ranks, revision);
                assert!(bytes >= CACHE_LINE && bytes.is_multiple_of(CACHE_LINE));
                assert!((ranks == 2 || stride == bytes) && stride * (ranks - 1) + bytes <= ALL_LANES_BYTES);
            }
        }
    }
}

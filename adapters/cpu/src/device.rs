//! Host memory as a device.

use crate::simd::Isa;
use opdock_sdk::abi::*;
use opdock_sdk::{Device, DeviceInfo, Error, MemoryKind, Native, Registrar, Result, StreamHandle, Transfer};
use rustix::mm::{Advice, madvise};

const HUGE_PAGE: usize = 2 << 20;

struct HostMemory;

pub fn register(registrar: &mut Registrar) -> Result {
    let description = format!("host processor ({})", Isa::chosen()?.name());
    let info = DeviceInfo {
        kind: "cpu",
        description: &description,
        location_type: OPDOCK_LOCATION_HOST,
        flags: OPDOCK_DEVICE_FLAT_ADDRESSES,
    };
    registrar.device(info, HostMemory)
}

/// For those that lie wholly in a large block. With small pages, each random row of a table costs a page walk.
fn ask_for_huge_pages(base: Native, bytes: usize) {
    if bytes < 2 * HUGE_PAGE {
        return;
    }
    let first = base.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
    let end = (base.addr() + bytes) / HUGE_PAGE * HUGE_PAGE;
    // SAFETY: the advice changes no contents. A refusal only costs speed.
    _ = unsafe { madvise(first, end - first.addr(), Advice::LinuxHugepage) };
}

// SAFETY: each allocation is a block of its own from `posix_memalign`.
unsafe impl Device for HostMemory {
    fn allocate(&self, bytes: u64, alignment: u64, _memory: MemoryKind, _stream: StreamHandle) -> Result<Native> {
        let mut base = std::ptr::null_mut();
        // SAFETY: `base` is writable, and the alignment is a power of two no smaller than a pointer.
        if unsafe { libc::posix_memalign(&mut base, alignment.max(64) as usize, bytes as usize) } != 0 {
            return Err(Error::new(OPDOCK_OUT_OF_MEMORY, format!("cannot allocate {bytes} bytes of host memory")));
        }
        ask_for_huge_pages(base, bytes as usize);
        Ok(base)
    }

    unsafe fn free(&self, base: Native, _memory: MemoryKind, _stream: StreamHandle) -> Result {
        // SAFETY: `base` came from `posix_memalign`.
        unsafe { libc::free(base) };
        Ok(())
    }

    unsafe fn copy(&self, transfer: Transfer, _stream: StreamHandle) -> Result {
        let Transfer { to, from, bytes, .. } = transfer;
        // SAFETY: the caller vouches for both ranges.
        unsafe { libc::memmove(to.flat(), from.flat(), bytes as usize) };
        Ok(())
    }

    fn memory_info(&self) -> Result<(u64, u64)> {
        // SAFETY: `sysconf` only reads system figures.
        let figure = |name| unsafe { libc::sysconf(name) }.max(0) as u64;
        let page = figure(libc::_SC_PAGESIZE);
        Ok((figure(libc::_SC_AVPHYS_PAGES) * page, figure(libc::_SC_PHYS_PAGES) * page))
    }
}

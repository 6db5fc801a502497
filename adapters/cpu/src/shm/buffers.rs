//! The caller's side of a collective.

use super::copy::Stores::{self, Cached};
use opdock_sdk::Collective;

/// The memory of a `Collective`.
#[derive(Clone, Copy)]
pub struct Buffers {
    pub send: *const u8,
    pub receive: *mut u8,
}

impl Buffers {
    #[inline(always)]
    pub fn of(call: Collective) -> Self {
        Self { send: call.send().flat(), receive: call.receive().flat() }
    }

    #[inline(always)]
    pub fn input(self, offset: usize) -> *const u8 {
        self.send.wrapping_add(offset)
    }

    #[inline(always)]
    pub fn output(self, offset: usize) -> *mut u8 {
        self.receive.wrapping_add(offset)
    }

    /// How to write the `bytes` of a reduction's result. They are cached already if they replace the input at `offset`.
    #[inline(always)]
    pub fn stores_for_result(self, offset: usize, bytes: usize) -> Stores {
        if self.input(offset) == self.receive { Cached } else { Stores::for_output(bytes) }
    }
}

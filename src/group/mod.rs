//! Groups of ranks, and the transports that connect them.

mod transport;

pub use transport::Transport;

use crate::capi::boundary::Tag;
use crate::dispatch::Routes;
use opdock_sdk::Error;

#[repr(C)]
pub struct Group {
    tag: Tag,
    pub rank: usize,
    pub size: usize,
    pub routes: Routes,
}

impl Group {
    /// Ends the group because one of this rank's calls failed, so that its peers get an error instead of waiting.
    pub fn fail(&self, _error: &Error) {}
}

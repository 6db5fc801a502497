//! Lets a composite name bad data that it finds on an asynchronous device, without waiting for the device.
//!
//! The composite queues work that, only if the data is bad, writes a few words to the device's note and gives `gather`
//! an index out of range. The wait that reports that index then reads the note, and gives its error instead.

use opdock_sdk::{Address, Error, Native, Result};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, AtomicPtr, Ordering::Relaxed};

/// A note is this many i64. The first is its stamp.
pub const NOTE_WORDS: usize = 12;
/// A number that memory which was never written is unlikely to hold.
const FIRST_STAMP: i64 = 0x2d35_8dcc_aa6c_78a5;

type Decode = fn(&[i64; NOTE_WORDS]) -> Option<Error>;

#[derive(Default)]
pub struct FaultNote {
    /// The device's memory for it, which is permanent, and what reads it.
    place: OnceLock<(AtomicPtr<std::ffi::c_void>, Decode)>,
    reported_faults: AtomicI64,
}

impl FaultNote {
    /// Where the note is. The first call allocates it; threads that race to be the first leave a spare one unused.
    pub fn address(&self, allocate: impl FnOnce(u64) -> Result<Native>, decode: Decode) -> Result<Address> {
        let (base, _) = match self.place.get() {
            Some(place) => place,
            None => {
                let base = allocate(size_of::<[i64; NOTE_WORDS]>() as u64)?;
                self.place.get_or_init(|| (base.into(), decode))
            }
        };
        Ok(Address::of(base.load(Relaxed)))
    }

    /// What a note that is queued now must start with.
    pub fn stamp(&self) -> i64 {
        FIRST_STAMP.wrapping_add(self.reported_faults.load(Relaxed))
    }

    /// The device has reported a fault, so no note queued before now may be taken to explain a later one.
    pub fn expire(&self) {
        self.reported_faults.fetch_add(1, Relaxed);
    }

    /// The error in the note, if that has this `stamp`. `read` copies it to the host.
    pub fn explain(
        &self,
        stamp: i64,
        read: impl FnOnce(Address, &mut [i64; NOTE_WORDS]) -> Result,
    ) -> Result<Option<Error>> {
        let Some((base, decode)) = self.place.get() else { return Ok(None) };
        let mut words = [0; NOTE_WORDS];
        read(Address::of(base.load(Relaxed)), &mut words)?;
        Ok(if words[0] == stamp { decode(&words) } else { None })
    }
}

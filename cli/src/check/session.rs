//! What a case is given in its worker process.

use super::requirement::{Failure, Requirement};
use crate::client::{Buffer, Context, Error, Group, Op, Place, Result, Value};
use fastrand::Rng;
use indicatif::BinaryBytes;
use opdock::capi::OPDOCK_FEATURE_ASYNCHRONOUS;
use opdock_sdk::abi::OPDOCK_OUT_OF_MEMORY;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::time::Instant;

/// For a group: the process that starts the workers keeps the time.
pub const NO_TIMEOUT: f64 = crate::options::MAX_SECONDS;

pub struct Session {
    /// The device's default stream.
    pub context: Context,
    pub host: Context,
    pub group: Option<Group>,
    pub place: Place,
    /// The same on every rank, so that each can work out what the others hold.
    pub random: Rng,
    /// Results that must have the same bits on every rank: what they are, and their hash.
    pub agreed: Vec<(String, u64)>,
}

/// Why a case did not pass.
pub enum Stop {
    Failed(Failure),
    Skipped(String),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error.into())
    }
}

impl Session {
    /// Skips the case on a device without an `OPDOCK_FEATURE_*`.
    pub fn needs(&self, feature: u64, without_it: &str) -> Result<(), Stop> {
        if self.context.device().has(feature) { Ok(()) } else { Err(Stop::Skipped(without_it.into())) }
    }

    /// Skips the case on a device that has too little. A host would promise the memory, and then kill the process.
    pub fn needs_memory(&self, bytes: usize) -> Result<(), Stop> {
        let fits = self.context.device().memory().map_or(true, |(_, total)| bytes as u64 <= total / 4 * 3);
        if fits { Ok(()) } else { Err(Stop::Skipped(format!("it cannot spare {:.0}", BinaryBytes(bytes as u64)))) }
    }

    /// Skips the case if the device is out of memory.
    pub fn huge_buffer(&self, bytes: usize) -> Result<Buffer, Stop> {
        match Buffer::new(&self.context, bytes) {
            Err(error) if error.status() == OPDOCK_OUT_OF_MEMORY => Err(Stop::Skipped(error.to_string())),
            buffer => Ok(buffer?),
        }
    }

    pub fn group_argument(&self) -> Option<(&'static str, Value)> {
        self.group.clone().map(|group| ("group", Value::Group(group)))
    }

    pub fn barrier(&self, context: &Context) -> Result {
        Op::find("barrier")?.dispatch(context, self.group_argument().as_slice()).map(drop)
    }

    /// The greatest of all ranks' values.
    pub fn group_maximum(&self, value: f64) -> Result<f64> {
        self.group.as_ref().map_or(Ok(value), |group| group.maximum(value))
    }

    pub fn on_every_rank(&self, holds: bool) -> Result<bool> {
        self.group_maximum((!holds).into()).map(|fails| fails == 0.0)
    }

    pub fn must_agree(&mut self, what: &str, values: &[f64]) {
        let mut hasher = DefaultHasher::new();
        values.iter().for_each(|value| if value.is_nan() { f64::NAN } else { *value }.to_bits().hash(&mut hasher));
        self.agreed.push((what.into(), hasher.finish()));
    }
}

/// Copies that keep a stream busy for a few milliseconds, long enough for work in the wrong order to overtake them.
pub struct Backlog(#[expect(dead_code, reason = "a free may wait for the stream, so it comes last")] Option<Buffer>);

impl Backlog {
    const COPY_BYTES: usize = 4 << 20;
    const SECONDS: f64 = 3e-3;

    pub fn queue(stream: &Context) -> Result<Self> {
        static COPIES: OnceLock<usize> = OnceLock::new();
        if !stream.device().has(OPDOCK_FEATURE_ASYNCHRONOUS) {
            return Ok(Self(None));
        }
        let buffer = Buffer::new(stream, 2 * Self::COPY_BYTES)?;
        let queue = |copies: usize| {
            (0..copies).try_for_each(|_| buffer.queue_copy(stream, Self::COPY_BYTES, &buffer, 0..Self::COPY_BYTES))
        };
        if COPIES.get().is_none() {
            queue(1).and(stream.synchronize())?;
            let start = Instant::now();
            queue(4).and(stream.synchronize())?;
            COPIES.get_or_init(|| ((4.0 * Self::SECONDS / start.elapsed().as_secs_f64()) as usize).clamp(4, 500));
        }
        queue(COPIES.get().copied().unwrap_or_default())?;
        Ok(Self(Some(buffer)))
    }
}

pub fn same_bytes(requirement: Requirement, what: &str, result: &[u8], expected: &[u8]) -> Result<(), Failure> {
    requirement.unless(result == expected, || {
        let wrong: Vec<_> = (0..expected.len()).filter(|&at| result[at] != expected[at]).collect();
        format!("{} of {} bytes are wrong, starting at byte {}, in {what}", wrong.len(), expected.len(), wrong[0])
    })
}

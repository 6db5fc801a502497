//! What a case is given in its worker process.

use super::requirement::Failure;
use crate::client::{Buffer, Context, Device, Error, Feature, Group, Member, Result, Route, RouteCounter, RouteTaken};
use fastrand::Rng;
use indicatif::BinaryBytes;
use opdock_sdk::abi::OPDOCK_OUT_OF_MEMORY;
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

/// For a group: the process that starts the workers keeps the time.
pub const NO_TIMEOUT: f64 = crate::options::MAX_SECONDS;

pub struct Session {
    /// The device's default stream.
    pub context: Context,
    /// All the workers, unless this is the only one.
    pub group: Option<Group>,
    pub member: Member,
    /// The same on every rank, so that each can work out what the others hold.
    pub random: Rng,
    /// Results that must have the same bits on every rank.
    pub digests: Vec<Digest>,
    routes: RouteCounter,
    /// Of one case.
    timeout: Duration,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub what: String,
    hash: u64,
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
    /// Returns once every member has called it.
    pub fn join(device: &Device, member: Member, timeout: Duration) -> Result<Self> {
        let group = if member.ranks > 1 { Some(Group::join(device, member, "cases", NO_TIMEOUT)?) } else { None };
        Ok(Self {
            context: Context::new(device),
            group,
            member,
            random: Rng::with_seed(0),
            digests: Vec::new(),
            routes: RouteCounter::start(device)?,
            timeout,
        })
    }

    pub fn device(&self) -> &Device {
        self.context.device()
    }

    /// The group, in a case that was added on ranks.
    pub fn ranks(&self) -> &Group {
        self.group.as_ref().expect("the case runs on several ranks")
    }

    pub fn noise(&mut self, bytes: usize) -> Vec<u8> {
        let mut noise = vec![0; bytes];
        self.random.fill(&mut noise);
        noise
    }

    /// Leaves the calls so far out of `route_taken`.
    pub fn forget_routes(&mut self) -> Result {
        self.routes.restart()
    }

    pub fn route_taken(&self) -> Result<RouteTaken> {
        self.routes.route_taken(self.group.as_ref())
    }

    /// Whether the host has done part of this case, on any rank. The rest of it would then test only the host.
    pub fn has_fallen_back(&self) -> Result<bool> {
        self.on_any_rank(self.route_taken()?.route() == Route::Fallback)
    }

    /// Skips the case on a device without the feature.
    pub fn needs(&self, feature: Feature) -> Result<(), Stop> {
        let reason = match feature {
            Feature::Asynchronous => "it is synchronous",
            Feature::Streams => "it has no streams",
            Feature::Events => "it has no events",
            Feature::PinnedMemory => "it has no pinned memory",
            Feature::FlatAddresses => "its allocations are handles",
        };
        if self.device().has(feature) { Ok(()) } else { Err(Stop::Skipped(reason.into())) }
    }

    /// Gives the default stream of each other device of this kind, and skips the case if there is none.
    pub fn other_devices(&self) -> Result<Vec<Context>, Stop> {
        let others = Vec::from_iter(self.device().all_of_its_kind()?[1..].iter().map(Context::new));
        if others.is_empty() { Err(Stop::Skipped("it is the only device of its kind".into())) } else { Ok(others) }
    }

    /// Skips the case unless every rank can allocate buffers of these sizes together.
    pub fn needs_memory(&self, sizes: &[usize]) -> Result<(), Stop> {
        let bytes = sizes.iter().sum::<usize>() as u64;
        // A host would promise more than it has, and then kill the process.
        let mut fits = self.device().memory_info().ok().is_none_or(|memory| bytes <= memory.total / 4 * 3);
        if fits {
            let buffers: Result<Vec<_>> = sizes.iter().map(|&size| Buffer::new(&self.context, size)).collect();
            fits = !buffers.is_err_and(|error| error.status() == OPDOCK_OUT_OF_MEMORY);
            self.context.synchronize()?;
        }
        if self.on_every_rank(fits)? {
            return Ok(());
        }
        Err(Stop::Skipped(format!("it cannot spare {:.0}", BinaryBytes(bytes))))
    }

    /// Runs `work` at a sixteenth of `size`, and then at `size`. If the first shows that the second might pass for a
    /// hang, as it may on an emulated chip, the case is skipped instead.
    pub fn scale_up_to(
        &mut self,
        size: usize,
        mut work: impl FnMut(&mut Self, usize) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        const FACTOR: usize = 16;
        let start = Instant::now();
        work(self, size.div_ceil(FACTOR))?;
        let estimate = self.group_maximum(start.elapsed().as_secs_f64() * FACTOR as f64)?;
        if 3.0 * estimate > self.timeout.as_secs_f64() {
            return Err(Stop::Skipped(format!("its full size needs a --timeout of {:.0}", 4.0 * estimate)));
        }
        work(self, size)
    }

    /// Waits for every rank, on the host.
    pub fn barrier(&self) -> Result {
        self.group.as_ref().map_or(Ok(()), |group| group.barrier(&Context::host()?))
    }

    /// The greatest of all ranks' values.
    pub fn group_maximum(&self, value: f64) -> Result<f64> {
        self.group.as_ref().map_or(Ok(value), |group| group.maximum(value))
    }

    pub fn on_any_rank(&self, holds: bool) -> Result<bool> {
        Ok(self.group_maximum(holds.into())? != 0.0)
    }

    pub fn on_every_rank(&self, holds: bool) -> Result<bool> {
        Ok(!self.on_any_rank(!holds)?)
    }

    /// Has the case fail unless every rank gives the same values here. All NaNs count as the same.
    pub fn must_agree(&mut self, what: &str, values: &[f64]) {
        let mut hasher = DefaultHasher::new();
        for &value in values {
            let canonical = if value.is_nan() { f64::NAN } else { value };
            canonical.to_bits().hash(&mut hasher);
        }
        self.digests.push(Digest { what: what.into(), hash: hasher.finish() });
    }
}

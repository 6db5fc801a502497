//! Tells from the library's counters which route some calls really took.

use super::{Device, Group, Op, Result, Route};

/// The slowest route that any of the calls, or any piece of one, took.
pub enum Taken {
    Native,
    Composite,
    /// With the reason.
    Fallback(String),
}

impl Taken {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Composite => "composite",
            Self::Fallback(_) => "fallback",
        }
    }
}

pub struct Tally {
    device: Device,
    before: Vec<(Op, Route)>,
}

impl Tally {
    pub fn start(device: &Device) -> Result<Self> {
        let before = Op::all()?.into_iter().map(|op| op.route(device).map(|route| (op, route)));
        Ok(Self { device: device.clone(), before: before.collect::<Result<_>>()? })
    }

    /// For the calls since the start, whose collectives used `group`. A device's own transport counts as native.
    pub fn route(&self, group: Option<&Group>) -> Result<Taken> {
        let (mut taken, is_staged) = (Taken::Native, group.is_some_and(|group| group.is_staged));
        for (op, before) in &self.before {
            let after = op.route(&self.device)?;
            let fell_back = after.fallback_calls > before.fallback_calls;
            let composed = after.composite_calls > before.composite_calls;
            if op.is_collective() {
                if fell_back || composed && is_staged {
                    let reason = if is_staged { "the device has no transport" } else { "the transport declined" };
                    return Ok(Taken::Fallback(format!("{}: {reason}", op.name)));
                }
            } else if fell_back {
                let declined = after.declined_calls > before.declined_calls;
                let reason = if declined { "the kernel declined" } else { &after.reason };
                return Ok(Taken::Fallback(format!("{}: {reason}", op.name)));
            } else if composed {
                taken = Taken::Composite;
            }
        }
        Ok(taken)
    }
}

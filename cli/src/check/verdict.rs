//! How a case ended.

use super::requirement::Failure;
use crate::client::Taken;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Verdict {
    /// The results are right, and only the adapter's code made them.
    Native,
    /// The results are right, from a composite of other operators that all ran on the device.
    Composite,
    /// The results are right, but the host made them, for this reason.
    Fallback(String),
    Skipped(String),
    Failed(Failure),
}

impl Verdict {
    pub const NAMES: [&str; 5] = ["native", "composite", "fallback", "skipped", "failed"];

    /// An index of `NAMES`. When ranks differ, the highest stands.
    pub fn severity(&self) -> usize {
        match self {
            Self::Native => 0,
            Self::Composite => 1,
            Self::Fallback(_) => 2,
            Self::Skipped(_) => 3,
            Self::Failed(_) => 4,
        }
    }
}

impl From<Taken> for Verdict {
    fn from(route: Taken) -> Self {
        match route {
            Taken::Native => Self::Native,
            Taken::Composite => Self::Composite,
            Taken::Fallback(reason) => Self::Fallback(reason),
        }
    }
}

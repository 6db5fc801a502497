//! What the cases of `check` and `bench` are written with. It knows no operator.

mod backlog;
mod budget;
mod preemption;
mod race;
mod requirement;
mod sample;
mod session;
mod suite;
mod trial;
mod usage;
mod workload;

pub use backlog::Backlog;
pub use budget::Budget;
pub use race::{Calls, race};
pub use requirement::{Failure, Requirement, same_bytes};
pub use sample::Sample;
pub use session::{Digest, NO_TIMEOUT, Session, Stop};
pub use suite::{Case, Suite, topic};
pub use trial::{Allowed, Array, Expected, Operand, Placement, Precision, RawArray, Sum, Trial, TrialCalls};
pub use trial::{bits_of, round, spacing};
pub use usage::{error_then_valid_call, on_new_thread, poll};
pub use workload::{Setup, Work, Workload};

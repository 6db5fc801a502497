//! The numbered requirements that failures cite. `docs/requirements.md` explains each; a number never changes.

use crate::client::{Error, status_name};
use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! requirements {
    ($($name:ident = $number:literal, $title:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Requirement {
            $($name = $number,)*
        }

        impl Requirement {
            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn title(self) -> &'static str {
                match self {
                    $(Self::$name => $title,)*
                }
            }
        }
    };
}

requirements! {
    Loads = 1, "The adapter loads and offers a device";
    NoCrash = 2, "Nothing crashes";
    NoHang = 3, "Nothing hangs";
    Succeeds = 4, "A valid call succeeds or declines";
    Threads = 5, "Callbacks work from any thread";
    Alignment = 6, "Memory has the alignment that was asked for";
    Distinct = 7, "Allocations share no memory";
    OutOfMemory = 8, "Running out of memory is an error";
    Copies = 9, "A copy moves exactly its bytes";
    Figures = 10, "Memory and time figures are plausible";
    StreamOrder = 11, "A stream runs its work in order, and to the end";
    FreeOrder = 12, "Memory is freed in stream order";
    Events = 13, "An event completes only after its work";
    EventWait = 14, "A stream that waits for an event runs after it";
    Values = 15, "Results match the operator's definition";
    Bounds = 16, "Nothing is written outside the outputs";
    Written = 17, "Outputs are written whole and never read";
    Inputs = 18, "Inputs stay unchanged";
    Decline = 19, "A kernel that declines has written nothing";
    Strides = 20, "Each tensor's strides are honoured";
    ByteOffset = 21, "Each tensor's byte offset is honoured";
    ElementAlignment = 22, "Tensors need only the alignment of one element";
    Aliasing = 23, "An output may be the input that it aliases";
    KernelOrder = 24, "Kernels and collectives run in the order of their stream";
    Empty = 25, "Empty tensors are valid";
    Variance = 26, "Variance survives a large mean, and is never negative";
    Running = 27, "Running statistics take the unbiased variance, once";
    NanChannel = 28, "A NaN stays in its channel";
    BadIndex = 29, "A bad index or offset is an error that changes no weight";
    OneUpdate = 30, "Each row gets one update, the same in every run";
    Collectives = 31, "A collective delivers the right elements to every rank";
    Guarantees = 32, "A transport keeps the guarantees that it declares";
    Training = 33, "A training run follows the reference";
    Native = 34, "The cases named by --require-native do not fall back";
    Huge = 35, "Sizes and offsets have 64 bits";
    OtherDevices = 36, "Every device works, whichever was used last";
    Leaks = 37, "Freed memory can be used again";
    Large = 38, "A large call is done whole";
    StreamsApart = 39, "Calls on different streams do not disturb each other";
    EarlierCalls = 40, "A call does not depend on earlier calls";
    Scratch = 41, "Scratch memory is used only as it was given";
    ReportedOnce = 42, "A failure in queued work is reported exactly once";
    Reads = 43, "Nothing is read outside the tensors";
    Instructions = 44, "Each instruction computes what its opcode says";
    Rounding = 45, "Each instruction rounds its own result";
    Counters = 46, "A counter follows its start and its steps";
    Accumulation = 47, "Sums are wide, and long ones are split";
    Extremes = 48, "A minimum or maximum keeps NaN, and its position is the first";
    Repeatable = 49, "The same call gives the same bits";
    IndexRange = 50, "An index out of range touches no memory, and is reported";
    ScatterOrder = 51, "Elements that meet in a scatter are applied in order";
    RunningExtremes = 52, "A running minimum or maximum keeps NaN, and its position is the last";
    Stable = 53, "A sort is stable, and NaN is its greatest value";
    PeerCopies = 54, "A copy from another device moves exactly its bytes, in stream order";
}

impl Requirement {
    /// Such as `R16`.
    pub fn id(self) -> String {
        format!("R{}", self as u8)
    }

    pub fn fail(self, message: impl Into<String>) -> Failure {
        Failure { requirement: self, message: message.into() }
    }

    /// Takes the blame for a failure, where the same work has passed without the `circumstance`.
    pub fn blame(self, circumstance: &str, failure: impl Into<Failure>) -> Failure {
        self.fail(format!("{circumstance}, {}", failure.into().message))
    }

    pub fn unless(self, holds: bool, message: impl FnOnce() -> String) -> Result<(), Failure> {
        if holds { Ok(()) } else { Err(self.fail(message())) }
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}. {}", self.id(), self.title())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub requirement: Requirement,
    pub message: String,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Requirement::Succeeds.fail(format!("{}: {error}", status_name(error.status())))
    }
}

/// Fails unless `result` is `expected`. `what` names the bytes in the message.
pub fn same_bytes(requirement: Requirement, what: &str, result: &[u8], expected: &[u8]) -> Result<(), Failure> {
    requirement.unless(result == expected, || {
        let wrong: Vec<_> = (0..expected.len()).filter(|&at| result[at] != expected[at]).collect();
        format!("{} of {} bytes are wrong, starting at byte {}, in {what}", wrong.len(), expected.len(), wrong[0])
    })
}

#[test]
fn the_manual_lists_exactly_these_requirements() {
    let manual = include_str!("../../../docs/requirements.md");
    let headings: Vec<_> = manual.lines().filter_map(|line| line.strip_prefix("### ")).collect();
    assert_eq!(headings, Requirement::ALL.iter().map(ToString::to_string).collect::<Vec<_>>());
}

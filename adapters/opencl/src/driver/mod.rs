//! OpenCL's functions, loaded at run time, and owners for its objects.

mod api;
mod objects;

pub use api::{check_process, load};
pub(crate) use api::{cl, cl_create, cl_info};
pub use objects::{Buffer, Context, Event, Handle, KernelObject, ProgramObject, Queue, QueueObject};

/// What the macros above expand to.
pub mod expansion {
    pub use super::api::{api, check, query};
}

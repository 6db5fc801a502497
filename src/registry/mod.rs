//! What adapters and frameworks have registered: devices, operators, kernels and transports.

mod op;
mod pinned;
mod registrar;
mod switches;
mod table;
mod transport;

pub use op::{Kernel, Op, Primitive, has_primitives};
pub use pinned::PinnedKernels;
pub use registrar::{BUILT_IN, Registrar};
pub use switches::Switch;
pub use table::{Adapter, ReadGuard, read, write};
pub use transport::{GUARANTEES, Transport};

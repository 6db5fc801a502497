//! Registers one layer's operator.

use opdock_sdk::{Call, Operator, Registrar, Result};

type Function<O> = for<'a> fn(&Call, &<O as Operator>::Args<'a>) -> Result;

/// The composite is also the host's kernel, which a device without the primitives falls back to.
pub fn layer<O: Operator>(registrar: &mut Registrar, validate: Function<O>, composite: Function<O>) -> Result {
    registrar.define::<O>(validate)?;
    registrar.composite_of_primitives::<O>(composite)?;
    registrar.kernel::<O>("cpu", composite)
}

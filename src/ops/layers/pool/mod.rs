//! Maximum and average pools, and their gradients.

mod validate;

use opdock_sdk::{Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<ops::MaxPool>(|_, args| validate::max(args).map(drop))?;
    registrar.define::<ops::MaxPoolBackward>(|_, args| validate::max_backward(args).map(drop))?;
    registrar.define::<ops::AveragePool>(|_, args| validate::average(args).map(drop))?;
    registrar.define::<ops::AveragePoolBackward>(|_, args| validate::average_backward(args).map(drop))
}

//! Attention and its gradients.

mod validate;

use opdock_sdk::{Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<ops::Attention>(|_, args| validate::forward(args))?;
    registrar.define::<ops::AttentionBackward>(|_, args| validate::backward(args))
}

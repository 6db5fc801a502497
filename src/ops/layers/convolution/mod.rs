//! Convolution and its gradients.

mod validate;

use opdock_sdk::{Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.define::<ops::Convolution>(|_, args| validate::forward(args).map(drop))?;
    registrar.define::<ops::ConvolutionBackwardInput>(|_, args| validate::backward_input(args).map(drop))?;
    registrar.define::<ops::ConvolutionBackwardWeight>(|_, args| validate::backward_weight(args).map(drop))
}

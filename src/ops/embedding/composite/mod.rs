//! The embedding operators, made of the five primitives, `scan` and `sort`.

mod backward;
mod bags;
mod chunks;
mod forward;
mod lookups;
mod noise;
mod optimizer;
mod row_sums;
mod verdict;

use opdock_sdk::{Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    registrar.composite_of_primitives::<ops::EmbeddingBagsForward>(forward::run)?;
    registrar.composite_of_primitives::<ops::EmbeddingBagsBackward>(backward::sparse_gradients)?;
    registrar.composite_of_primitives::<ops::EmbeddingBagsApply>(backward::apply)?;
    registrar.composite_of_primitives::<ops::EmbeddingBagsBackwardApply>(backward::backward_apply)
}

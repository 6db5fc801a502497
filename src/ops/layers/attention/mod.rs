//! Attention and its gradients, in blocks of queries and keys, so that the whole matrix of scores never exists.
//!
//! The composites give every array the dimensions `[B, G, heads, rows, columns]`, where the heads are those that share
//! the keys and values of group `G`.

mod backward;
mod blocks;
mod forward;
mod scores;
mod validate;

use super::register::layer;
use opdock_sdk::{Registrar, Result, ops};

pub fn register(registrar: &mut Registrar) -> Result {
    layer::<ops::Attention>(registrar, |_, args| validate::forward(args), forward::run)?;
    layer::<ops::AttentionBackward>(registrar, |_, args| validate::backward(args), backward::run)
}

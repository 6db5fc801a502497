//! What the operators compute, in plain f64 with error bounds. It shares no code with any adapter.

pub mod batch_norm;
pub mod embedding;

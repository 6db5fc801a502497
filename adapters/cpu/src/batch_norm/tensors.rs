//! The large tensors of a call, by their parts in a pass.

use opdock_sdk::{Output, Tensor};

/// Validated arguments. All but the mask have one shape and dtype.
#[derive(Clone, Copy)]
pub struct Tensors<'a> {
    pub input: &'a Tensor,
    /// The residual going forward, and the output's gradient going backward.
    pub second_input: Option<&'a Tensor>,
    /// The output going forward. Going backward, the gradients of the input and of the residual.
    pub outputs: [Option<&'a Output>; 2],
    /// Written going forward, and read going backward.
    pub mask: Option<&'a Tensor>,
    pub is_backward: bool,
    /// Whether an addition and ReLU follow the norm.
    pub is_fused: bool,
}

impl<'a> Tensors<'a> {
    pub fn forward(input: &'a Tensor, output: Option<&'a Output>) -> Self {
        Self { input, second_input: None, outputs: [output, None], mask: None, is_backward: false, is_fused: false }
    }

    pub fn backward(input: &'a Tensor, grad_output: &'a Tensor, grad_input: Option<&'a Output>) -> Self {
        Self { second_input: Some(grad_output), is_backward: true, ..Self::forward(input, grad_input) }
    }

    /// Fuses a forward pass.
    pub fn rectified(self, residual: Option<&'a Tensor>, mask: Option<&'a Output>) -> Self {
        Self { second_input: residual, mask: mask.map(Output::as_ref), is_fused: true, ..self }
    }

    /// Fuses a backward pass.
    pub fn masked(self, mask: &'a Tensor, grad_residual: Option<&'a Output>) -> Self {
        Self { outputs: [self.outputs[0], grad_residual], mask: Some(mask), is_fused: true, ..self }
    }
}

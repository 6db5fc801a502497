//! A tensor's elements by way of the host: slow, but right on any device, and safe.

use crate::call::Call;
use crate::ensure;
use crate::error::{Error, Result};
use crate::fallible::try_filled;
use crate::memory::{Address, Direction};
use crate::strided;
use crate::tensor::{HOST, Output, Tensor, View};

impl Call {
    /// Waits for the stream, and gives the elements of a tensor of this call in row-major order.
    pub fn read(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        let dtype = tensor.dtype();
        let mut bytes = buffer_for(tensor)?;
        self.exchange(tensor, &mut bytes, Direction::ToHost)?;
        let mut values = try_filled(0.0, tensor.len())?;
        for (element, value) in bytes.chunks(dtype.size()).zip(&mut values) {
            *value = dtype.decode(element).ok_or_else(|| no_numbers(tensor))?;
        }
        Ok(values)
    }

    /// Rounds `values` into the elements of an output of this call in row-major order, and waits for the stream.
    ///
    /// ```
    /// # use opdock_sdk::{Call, Result, ops::*};
    /// fn kernel(call: &Call, args: &opdock_batch_norm_elemt_args) -> Result {
    ///     call.write(args.output, &call.read(args.input)?)
    /// }
    /// ```
    ///
    /// An input may lie in read-only memory, so writing one does not compile:
    ///
    /// ```compile_fail,E0308
    /// # use opdock_sdk::{Call, Result, ops::*};
    /// fn kernel(call: &Call, args: &opdock_batch_norm_elemt_args) -> Result {
    ///     call.write(args.input, &call.read(args.input)?)
    /// }
    /// ```
    pub fn write(&self, output: &Output, values: &[f64]) -> Result {
        ensure!(values.len() == output.len(), "cannot write {} values to {output}", values.len());
        let dtype = output.dtype();
        let mut bytes = buffer_for(output)?;
        for (element, &value) in bytes.chunks_mut(dtype.size()).zip(values) {
            dtype.encode(value, element).ok_or_else(|| no_numbers(output))?;
        }
        self.exchange(output, &mut bytes, Direction::ToDevice)
    }

    /// Copies between a tensor and `bytes`, which has room for its elements in row-major order.
    fn exchange(&self, tensor: &Tensor, bytes: &mut [u8], direction: Direction) -> Result {
        // SAFETY: `bytes` outlives the view, and `buffer_for` sized it.
        let dense = unsafe { View::new(HOST, Address::of(bytes.as_mut_ptr()), tensor.dtype(), tensor.shape(), None) };
        let dense: &Tensor = &dense;
        let (to, from) = if direction == Direction::ToHost { (dense, tensor) } else { (tensor, dense) };
        if tensor.is_on_host() {
            self.synchronize()?;
            // SAFETY: `dense` is ours alone, and only `write` copies to the tensor, which it has as an `Output`.
            unsafe { strided::copy_on_host(to, from) };
            return Ok(());
        }
        let queued = strided::joined(strided::runs(to, from), 0).try_for_each(|run| {
            // SAFETY: a run lies within both tensors, and the wait below ends the use of `bytes`.
            unsafe { self.copy(run.transfer(to, from, direction)) }
        });
        // A failure of earlier work is reported only once, so it goes before that of a copy.
        self.synchronize().and(queued)
    }
}

fn buffer_for(tensor: &Tensor) -> Result<Vec<u8>> {
    try_filled(0, tensor.len().saturating_mul(tensor.element_size()))
}

fn no_numbers(tensor: &Tensor) -> Error {
    Error::invalid(format!("the elements of {tensor} cannot be taken as f64"))
}

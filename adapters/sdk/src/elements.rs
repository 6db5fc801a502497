//! A tensor's elements by way of the host: slow, but right on any device, and safe.

use crate::abi::*;
use crate::{Call, Error, Result, Tensor, Transfer, ensure, try_filled};
use std::ops::Range;

impl Call {
    /// Waits for the stream, and gives the elements of a tensor of this call in row-major order.
    pub fn read(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        let (dtype, mut bytes) = (tensor.dtype(), buffer_for(tensor)?);
        self.exchange(tensor, &mut bytes, OPDOCK_COPY_TO_HOST)?;
        let mut values = try_filled(0.0, tensor.len())?;
        for (element, value) in bytes.chunks(dtype.size()).zip(&mut values) {
            *value = dtype.decode(element).ok_or_else(|| no_numbers(tensor))?;
        }
        Ok(values)
    }

    /// Rounds `values` into the elements of an output of this call in row-major order, and waits for the stream.
    pub fn write(&self, tensor: &Tensor, values: &[f64]) -> Result {
        ensure!(values.len() == tensor.len(), "cannot write {} values to {tensor}", values.len());
        let (dtype, mut bytes) = (tensor.dtype(), buffer_for(tensor)?);
        for (element, &value) in bytes.chunks_mut(dtype.size()).zip(values) {
            dtype.encode(value, element).ok_or_else(|| no_numbers(tensor))?;
        }
        self.exchange(tensor, &mut bytes, OPDOCK_COPY_TO_DEVICE)
    }

    /// `dense` holds the tensor's elements. The gaps between them are never touched.
    fn exchange(&self, tensor: &Tensor, dense: &mut [u8], direction: i32) -> Result {
        let opdock_tensor { data, byte_offset, device, .. } = *tensor.raw();
        let on_host = device.device_type == OPDOCK_LOCATION_HOST;
        if on_host {
            self.synchronize()?;
        }
        let (size, mut next) = (tensor.dtype().size(), dense.as_mut_ptr());
        let queued = runs(tensor).try_for_each(|run| {
            let (bytes, offset) = (run.len() * size, byte_offset.wrapping_add_signed(run.start as i64 * size as i64));
            let (there, here) = ((data, offset), (next.cast(), 0));
            let (to, from) = if direction == OPDOCK_COPY_TO_HOST { (here, there) } else { (there, here) };
            next = next.wrapping_add(bytes);
            // SAFETY: a tensor's memory is live, the runs add up to `dense`, and the wait below ends its use.
            unsafe {
                if on_host {
                    to.0.wrapping_byte_add(to.1 as usize).copy_from(from.0.wrapping_byte_add(from.1 as usize), bytes);
                    return Ok(());
                }
                let ((to, to_offset), (from, from_offset), bytes) = (to, from, bytes as u64);
                self.copy(Transfer { to, to_offset, from, from_offset, bytes, direction })
            }
        });
        queued.and(self.synchronize())
    }
}

fn buffer_for(tensor: &Tensor) -> Result<Vec<u8>> {
    try_filled(0, tensor.len().saturating_mul(tensor.dtype().size()))
}

fn no_numbers(tensor: &Tensor) -> Error {
    Error::invalid(format!("the elements of {tensor} cannot be taken as f64"))
}

/// The stretches of adjacent elements, in row-major order, as distances from the first element.
fn runs(tensor: &Tensor) -> impl Iterator<Item = Range<isize>> {
    let mut offsets = tensor.offsets().peekable();
    std::iter::from_fn(move || {
        let start = offsets.next()?;
        let mut end = start + 1;
        while offsets.next_if_eq(&end).is_some() {
            end += 1;
        }
        Some(start..end)
    })
}

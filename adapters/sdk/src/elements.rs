//! A tensor's elements by way of the host: slow, but right on any device, and safe.

use crate::abi::*;
use crate::{Call, Error, Result, Tensor, Transfer, ensure};
use std::ops::Range;

impl Call {
    /// Waits for the stream, and gives the elements of a tensor of this call in row-major order.
    pub fn read(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        let (dtype, mut bytes) = (tensor.dtype(), buffer_for(tensor)?);
        self.exchange(tensor, &mut bytes, OPDOCK_COPY_TO_HOST)?;
        bytes.chunks(dtype.size()).map(|element| dtype.decode(element).ok_or_else(|| no_numbers(tensor))).collect()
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
        let queued = runs(tensor).into_iter().try_for_each(|run| {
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
    let (mut buffer, bytes) = (Vec::new(), tensor.len().saturating_mul(tensor.dtype().size()));
    buffer.try_reserve_exact(bytes)?;
    buffer.resize(bytes, 0);
    Ok(buffer)
}

fn no_numbers(tensor: &Tensor) -> Error {
    Error::invalid(format!("the elements of {tensor} cannot be taken as f64"))
}

/// The stretches of adjacent elements, in row-major order, as distances from the first element.
fn runs(tensor: &Tensor) -> Vec<Range<isize>> {
    let mut runs: Vec<Range<isize>> = Vec::new();
    for offset in tensor.offsets() {
        match runs.last_mut() {
            Some(run) if run.end == offset => run.end += 1,
            _ => runs.push(offset..offset + 1),
        }
    }
    runs
}

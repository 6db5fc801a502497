//! Where a call runs.

use crate::driver::Queue;
use crate::runtime::{Chip, LazyChip, Properties};
use opdock_sdk::{Call, Error, Result, StreamHandle, Tensor};

#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub call: &'a Call,
    pub chip: &'static Chip,
    pub properties: &'static Properties,
    pub queue: Queue<'a>,
}

impl<'a> Target<'a> {
    #[inline]
    pub fn of(call: &'a Call) -> Result<Self> {
        // SAFETY: every device of this adapter is a `LazyChip`, and the call's stream outlives the call.
        let (device, stream) = unsafe { (call.device::<LazyChip>(), StreamHandle::new(call.stream())) };
        let chip = device.open()?;
        Ok(Self { call, chip, properties: &chip.properties, queue: chip.queue(stream) })
    }

    /// Declines a call that needs f64 on a device without it.
    pub fn check_f64(&self, is_needed: bool) -> Result {
        if is_needed && !self.properties.has_f64 { Err(Error::unsupported("the device has no f64")) } else { Ok(()) }
    }
}

/// Where a tensor starts in its buffer, in elements.
#[inline]
pub fn first_element(tensor: &Tensor) -> i64 {
    // Sizes are powers of two, and validation refuses an offset that is no multiple of one.
    (tensor.start().offset >> tensor.element_size().trailing_zeros()) as i64
}

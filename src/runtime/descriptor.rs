//! Checks one tensor's descriptor, and finds the bytes that it spans.

use super::device::Device;
use opdock_sdk::abi::*;
use opdock_sdk::{Address, Error, HOST, Result, Tensor, View, ensure, row_major_strides};

/// The memory that a tensor has to be in.
#[derive(Clone, Copy)]
pub enum Space<'a> {
    Host,
    Device(&'a Device),
}

impl<'a> Space<'a> {
    /// For an argument of a call on `device`. `host` says that the schema puts it on the host whatever the device.
    pub fn of(device: &'a Device, host: bool) -> Self {
        if host || device.is_cpu() { Self::Host } else { Self::Device(device) }
    }

    pub fn is_host(self) -> bool {
        matches!(self, Self::Host)
    }

    pub fn has_flat_addresses(self) -> bool {
        match self {
            Self::Host => true,
            Self::Device(device) => device.has_flat_addresses(),
        }
    }

    /// A number that two tensors in this space share if their addresses can be compared.
    pub fn allocation_of(self, tensor: &Tensor) -> u64 {
        self.allocation_at(tensor.start().base)
    }

    pub fn allocation_at(self, data: *mut std::ffi::c_void) -> u64 {
        if self.has_flat_addresses() { 0 } else { data as u64 }
    }

    fn check(self, location: opdock_location) -> Result {
        let (name, expected) = match self {
            Self::Host if location.is_host() => return Ok(()),
            Self::Host => ("the host", HOST),
            Self::Device(device) => (device.name.as_str(), device.location),
        };
        ensure!(
            location == expected,
            "expected a tensor on {name} (device type {}, id {}), got device type {}, id {}",
            expected.device_type,
            expected.device_id,
            location.device_type,
            location.device_id
        );
        Ok(())
    }
}

/// From a tensor's lowest byte to just past its highest, with `data` taken as a number even if it is a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
}

impl Extent {
    pub const EMPTY: Self = Self { start: 0, end: 0 };

    pub fn of(tensor: &Tensor) -> Self {
        Descriptor::from(tensor).extent().unwrap_or(Self::EMPTY)
    }

    #[inline]
    pub fn meets(&self, other: &Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    pub fn bytes(self) -> u64 {
        self.end - self.start
    }
}

/// A caller's tensor whose shape and strides can be read. What they say is not yet checked.
#[derive(Clone, Copy)]
pub struct Descriptor<'a> {
    raw: &'a opdock_tensor,
    shape: &'a [i64],
    /// `None` means row-major.
    strides: Option<&'a [i64]>,
}

impl<'a> From<&'a Tensor> for Descriptor<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { raw: tensor.raw(), shape: tensor.shape(), strides: Some(tensor.strides()) }
    }
}

impl<'a> Descriptor<'a> {
    /// # Safety
    /// The shape and the strides of `raw` are each NULL or hold `ndim` values.
    pub unsafe fn read(raw: &'a opdock_tensor) -> Result<Self> {
        let ndim = raw.ndim;
        ensure!((0..=OPDOCK_MAX_DIMS).contains(&ndim), "expected 0 to {OPDOCK_MAX_DIMS} dimensions, got {ndim}");
        if ndim == 0 {
            return Ok(Self { raw, shape: &[], strides: Some(&[]) });
        }
        // SAFETY: a pointer that is not NULL holds `ndim` values.
        let values =
            |first: *const i64| (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, ndim as usize) });
        let shape = values(raw.shape).ok_or_else(|| Error::invalid("its shape is NULL"))?;
        Ok(Self { raw, shape, strides: values(raw.strides) })
    }

    pub fn has_strides(self) -> bool {
        self.strides.is_some()
    }

    /// Checks all that makes it a [`Tensor`] in `space`, except that its strides may be absent.
    pub fn check(self, space: Space, is_written: bool) -> Result<Extent> {
        let opdock_tensor { dtype, data, byte_offset, device, .. } = *self.raw;
        let shape = self.shape;
        space.check(device)?;
        ensure!(
            dtype.lanes == 1 && dtype.bits >= 8 && dtype.bits.is_power_of_two(),
            "expected a dtype of one lane and 8 to 128 bits, got {dtype}"
        );
        let extent = self.extent()?;
        if extent == Extent::EMPTY {
            return Ok(extent);
        }
        ensure!(!data.is_null(), "its data is NULL, but its shape is {shape:?}");

        let parts = if dtype.code == OPDOCK_DTYPE_COMPLEX { 2 } else { 1 };
        let alignment = (dtype.size() / parts).max(1) as u64;
        let first = if space.has_flat_addresses() { data as u64 + byte_offset } else { byte_offset };
        ensure!(
            first.is_multiple_of(alignment),
            "{dtype} needs {alignment}-byte alignment, got {data:?} + {byte_offset}"
        );
        ensure!(
            space.has_flat_addresses() || extent.start >= data as u64,
            "its negative strides reach before the start of its allocation"
        );
        ensure!(
            !is_written || !self.repeats_elements(extent),
            "it is written, but its strides put several elements of {shape:?} in one place"
        );
        Ok(extent)
    }

    /// Fails if a size is negative, or if the sizes or the addresses overflow.
    pub fn extent(self) -> Result<Extent> {
        let Self { raw, shape, .. } = self;
        ensure!(shape.iter().all(|&size| size >= 0), "its shape {shape:?} has a negative size");
        let element = raw.dtype.size() as i64;
        let bytes = shape.iter().try_fold(element, |product, &size| product.checked_mul(size.max(1)));
        ensure!(bytes.is_some(), "the size of its shape {shape:?} overflows");
        if shape.contains(&0) {
            return Ok(Extent::EMPTY);
        }
        let mut row_major = [0; OPDOCK_MAX_DIMS as usize];
        let strides = self.strides.unwrap_or_else(|| {
            row_major_strides(shape, &mut row_major[..shape.len()]);
            &row_major[..shape.len()]
        });
        let mut start = i128::from(raw.data as u64) + i128::from(raw.byte_offset);
        let mut end = start + i128::from(element);
        for (&size, &stride) in shape.iter().zip(strides) {
            // The sizes times the element fit 63 bits, so these sums fit 127.
            let reach = i128::from((size - 1) * element) * i128::from(stride);
            if reach < 0 {
                start += reach;
            } else {
                end += reach;
            }
        }
        ensure!(
            start >= 0 && end <= i128::from(u64::MAX) && end - start <= i128::from(i64::MAX),
            "its shape {shape:?}, strides {strides:?} and byte offset {} overflow the address space",
            raw.byte_offset
        );
        Ok(Extent { start: start as u64, end: end as u64 })
    }

    /// Whether some elements are sure to share a place.
    fn repeats_elements(self, extent: Extent) -> bool {
        let Some(strides) = self.strides else { return false };
        let is_broadcast = self.shape.iter().zip(strides).any(|(&size, &stride)| size > 1 && stride == 0);
        let bytes = self.shape.iter().product::<i64>() as u64 * self.raw.dtype.size() as u64;
        is_broadcast || extent.bytes() < bytes
    }

    /// A copy of the descriptor whose strides, row-major if it had none, are kept in `strides`.
    pub fn with_strides_in(self, strides: &mut [i64; OPDOCK_MAX_DIMS as usize]) -> opdock_tensor {
        let strides = &mut strides[..self.shape.len()];
        match self.strides {
            Some(own) => strides.copy_from_slice(own),
            None => row_major_strides(self.shape, strides),
        }
        opdock_tensor { strides: strides.as_ptr(), ..*self.raw }
    }

    /// # Safety
    /// It has passed `check`, and its memory outlives the view.
    pub unsafe fn to_view(self) -> View {
        let opdock_tensor { device, data, byte_offset, dtype, .. } = *self.raw;
        // SAFETY: a checked tensor's elements lie in its memory.
        unsafe { View::new(device, Address::new(data, byte_offset), dtype.into(), self.shape, self.strides) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use opdock_sdk::DType;

    /// Checks an f32 tensor on the host whose `data` is 4096.
    fn check(shape: &[i64], strides: Option<&[i64]>, byte_offset: u64, is_written: bool) -> Result<Extent> {
        let (data, dtype) = (std::ptr::without_provenance_mut(4096), DType::F32.raw());
        let (absent, ndim) = (std::ptr::null(), shape.len() as i32);
        let raw = opdock_tensor { data, device: HOST, ndim, dtype, shape: absent, strides: absent, byte_offset };
        Descriptor { raw: &raw, shape, strides }.check(Space::Host, is_written)
    }

    #[test]
    fn an_extent_spans_the_lowest_to_the_highest_element() {
        assert_eq!(check(&[2, 3], None, 8, true).unwrap(), Extent { start: 4104, end: 4128 });
        assert_eq!(check(&[3, 2], Some(&[-2, 1]), 0, true).unwrap(), Extent { start: 4080, end: 4104 });
        assert_eq!(check(&[], None, 0, true).unwrap().bytes(), 4);
        assert_eq!(check(&[5, 0], Some(&[i64::MAX, 0]), 1, true).unwrap(), Extent::EMPTY);
    }

    #[test]
    fn each_flaw_is_named() {
        let cases: [(&[i64], &[i64], u64, &str); 7] = [
            (&[-1], &[1], 0, "negative size"),
            (&[1 << 31, 1 << 31], &[1, 1], 0, "the size of its shape"),
            (&[2], &[i64::MAX], 0, "overflow the address space"),
            (&[2], &[-2000], 0, "overflow the address space"),
            (&[2], &[1], 2, "4-byte alignment"),
            (&[2, 9], &[0, 9], 0, "in one place"),
            (&[3, 3], &[1, 1], 0, "in one place"),
        ];
        for (shape, strides, byte_offset, cause) in cases {
            let error = check(shape, Some(strides), byte_offset, true).unwrap_err();
            assert!(error.message().contains(cause), "{shape:?} {strides:?}: {error}");
        }
    }

    #[test]
    fn an_input_may_repeat_its_elements() {
        assert_eq!(check(&[2, 3], Some(&[0, 1]), 0, false).unwrap().bytes(), 12);
    }
}

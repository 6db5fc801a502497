//! Reads and writes the small tensors of a call: statistics, parameters and counts.

use opdock_sdk::{DType, Error, Result, Tensor, ensure};

/// # Safety
/// An element of the floating-point type `dtype` is readable at `address`.
#[inline]
pub unsafe fn read(dtype: DType, address: *const u8) -> f64 {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F32 => address.cast::<f32>().read().into(),
            _ => dtype.decode(std::slice::from_raw_parts(address, dtype.size())).expect("a validated dtype"),
        }
    }
}

#[inline]
fn address(tensor: &Tensor, index: &[usize]) -> *mut u8 {
    assert!(index.len() == tensor.shape().len());
    let steps = index.iter().zip(tensor.shape()).zip(tensor.strides()).map(|((&index, &size), &stride)| {
        assert!(index < size as usize);
        index as isize * stride as isize
    });
    tensor.address::<u8>().wrapping_offset(steps.sum::<isize>() * tensor.dtype().size() as isize)
}

#[inline]
pub fn get<const N: usize>(tensor: &Tensor, index: [usize; N]) -> f64 {
    // SAFETY: the index is checked.
    unsafe { read(tensor.dtype(), address(tensor, &index)) }
}

/// Rounds `value` into an output, if it is present. Each element belongs to the one thread that has its channel.
#[inline]
pub fn set<'a, const N: usize>(tensor: impl Into<Option<&'a Tensor>>, index: [usize; N], value: f64) {
    if let Some(tensor) = tensor.into() {
        // SAFETY: the index is checked, and validation keeps outputs apart.
        unsafe {
            match (tensor.dtype(), address(tensor, &index)) {
                (DType::F32, address) => address.cast::<f32>().write(value as f32),
                (dtype, address) => dtype
                    .encode(value, std::slice::from_raw_parts_mut(address, dtype.size()))
                    .expect("a validated dtype"),
            }
        }
    }
}

pub fn get_count(counts: &Tensor, rank: usize) -> i64 {
    assert!(counts.dtype() == DType::I64);
    // SAFETY: the index and the type are checked.
    unsafe { address(counts, &[rank]).cast::<i64>().read() }
}

pub fn set_count(count: &Tensor, value: i64) {
    assert!(count.dtype() == DType::I64);
    // SAFETY: the index and the type are checked.
    unsafe { address(count, &[0]).cast::<i64>().write(value) }
}

/// The sum of the argument `name`.
pub fn total_count(name: &str, counts: &Tensor) -> Result<i64> {
    (0..counts.len()).try_fold(0i64, |total, rank| {
        let count = get_count(counts, rank);
        ensure!(count >= 0, "argument '{name}': expected no negative count, got {count} at index {rank}");
        total.checked_add(count).ok_or_else(|| Error::invalid(format!("argument '{name}': the total overflows i64")))
    })
}

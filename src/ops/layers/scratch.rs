//! The sizes and types of a layer's scratch memory.

use crate::runtime::scratch;
use opdock_sdk::compose::Array;
use opdock_sdk::{Call, DType, Result};

/// How many elements of `dtype` a composite may hold at once.
pub fn limit(call: &Call, dtype: DType) -> Result<i64> {
    Ok(scratch::limit(call)? / dtype.size() as i64)
}

/// A count of elements, which stops at the greatest i64.
pub fn product(sizes: impl IntoIterator<Item = i64>) -> i64 {
    sizes.into_iter().fold(1, i64::saturating_mul)
}

/// The dtype in which the array's values are computed.
pub fn wide(array: &Array) -> DType {
    array.number().dtype()
}

/// Whether the array can hold partial results without rounding them.
pub fn is_wide(array: &Array) -> bool {
    array.dtype() == wide(array)
}

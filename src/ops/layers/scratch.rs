//! How much scratch memory a layer's composite may hold at once.

use crate::runtime::environment::{unquoted, variable};
use opdock_sdk::compose::Array;
use opdock_sdk::{DType, Error, Result};
use std::sync::LazyLock;

const VARIABLE: &str = "OPDOCK_LAYER_SCRATCH_BYTES";

/// Small enough for a processor's last cache, and large enough that launches cost little beside their work.
const DEFAULT_BYTES: i64 = 16 << 20;

static SETTING: LazyLock<Option<String>> = LazyLock::new(|| variable(VARIABLE));

/// The limit, in elements of `dtype`.
pub fn limit(dtype: DType) -> Result<i64> {
    let bytes =
        match &*SETTING {
            None => DEFAULT_BYTES,
            Some(text) => unquoted(text).parse().ok().filter(|&bytes| bytes > 0).ok_or_else(|| {
                Error::invalid(format!("{VARIABLE}: expected a number of bytes above 0, got {text:?}"))
            })?,
        };
    Ok(bytes / dtype.size() as i64)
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

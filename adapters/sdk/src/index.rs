//! What `gather` and `scatter` report, in the same words on every device.

use crate::Error;
use crate::abi::OPDOCK_OUT_OF_RANGE;

/// The index tensor `item` holds `value`, which is outside a dimension of `size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfRange {
    pub item: usize,
    pub value: i64,
    pub size: i64,
}

impl From<OutOfRange> for Error {
    #[cold]
    fn from(OutOfRange { item, value, size }: OutOfRange) -> Self {
        let message =
            format!("argument 'indices': item {item} holds {value}, which is out of range for the size {size}");
        Self::new(OPDOCK_OUT_OF_RANGE, message)
    }
}

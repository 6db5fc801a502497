//! Vectors whose length comes from the input. Rust's own abort the process when memory runs out.

use crate::abi::OPDOCK_OUT_OF_MEMORY;
use crate::{Error, Result};

/// Makes room for `more` items.
pub fn try_reserve<T>(items: &mut Vec<T>, more: usize) -> Result {
    items.try_reserve(more).map_err(|_| {
        let bytes = (items.len() as u128 + more as u128) * size_of::<T>() as u128;
        Error::new(OPDOCK_OUT_OF_MEMORY, format!("cannot allocate {bytes} bytes on the host"))
    })
}

/// As `vec![value; len]`.
pub fn try_filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    try_reserve(&mut items, len)?;
    items.resize(len, value);
    Ok(items)
}

/// As `collect`.
pub fn try_collect<T>(source: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let (source, mut items) = (source.into_iter(), Vec::new());
    try_reserve(&mut items, source.size_hint().0)?;
    for item in source {
        try_reserve(&mut items, 1)?;
        items.push(item);
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_much_is_an_error() {
        for error in [try_filled(0u64, 1 << 58).unwrap_err(), try_collect(0..1u64 << 58).unwrap_err()] {
            assert_eq!(error.status(), OPDOCK_OUT_OF_MEMORY);
            assert_eq!(error.message(), format!("cannot allocate {} bytes on the host", 1u64 << 61));
        }
        assert_eq!(try_collect((0..9).filter(|number| number % 4 == 0)).unwrap(), [0, 4, 8]);
    }
}

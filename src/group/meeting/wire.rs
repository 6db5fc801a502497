//! The bytes of a meeting: lists of byte strings, and errors.

use opdock_sdk::abi::*;
use opdock_sdk::{Error, Result};

/// The most that one message may hold.
pub const MAX_BYTES: usize = 1 << 28;

pub fn damaged() -> Error {
    Error::new(OPDOCK_MISMATCH, "a message of the meeting is damaged, or comes from an incompatible opdock")
}

/// Each part follows its length.
pub fn pack(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend((part.as_ref().len() as u32).to_le_bytes());
        bytes.extend(part.as_ref());
    }
    bytes
}

/// The first part and the rest, once `bytes` holds all of it.
pub fn first_part(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
}

pub fn unpack(mut bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let mut parts = Vec::new();
    while !bytes.is_empty() {
        let (part, rest) = first_part(bytes).ok_or_else(damaged)?;
        parts.push(part.to_vec());
        bytes = rest;
    }
    Ok(parts)
}

/// A status, and then the data or the error's message.
pub fn encode(outcome: std::result::Result<&[u8], &Error>) -> Vec<u8> {
    let (status, body) =
        outcome.map_or_else(|error| (error.status(), error.message().as_bytes()), |it| (OPDOCK_OK, it));
    [&status.to_le_bytes(), body].concat()
}

pub fn decode(bytes: &[u8]) -> Result<&[u8]> {
    let (status, body) = bytes.split_first_chunk().ok_or_else(damaged)?;
    match opdock_status::from_le_bytes(*status) {
        OPDOCK_OK => Ok(body),
        status => Err(Error::new(status, String::from_utf8_lossy(body))),
    }
}

/// A short name for any text: FNV-1a, which unlike the standard hasher is the same in every build.
pub fn digest(text: &str) -> String {
    let step = |hash: u128, byte: u8| (hash ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b);
    format!("{:032x}", text.bytes().fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, step))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn parts_survive_packing(parts in vec(vec(any::<u8>(), 0..9), 0..9)) {
            prop_assert_eq!(unpack(&pack(&parts)).unwrap(), parts);
        }

        #[test]
        fn any_bytes_unpack_exactly_or_are_refused(bytes in vec(0..3u8, 0..16)) {
            match unpack(&bytes) {
                Ok(parts) => prop_assert_eq!(pack(parts), bytes),
                Err(error) => prop_assert_eq!(error.status(), OPDOCK_MISMATCH),
            }
        }
    }
}

//! Every reduction of every type, on every instruction set, against one element at a time.

use super::{BLOCK, Reducer};
use crate::shm::copy::{Stores, TURN_BYTES, Transfer};
use crate::shm::relay::Relay;
use crate::simd::{self, CACHE_LINE, finish_streaming};
use half::{bf16, f16};
use opdock_sdk::{DType, Reducible, Reduction};

const TYPES: [DType; 10] = {
    use DType::*;
    [F32, BF16, F16, F64, I64, I32, I16, I8, U8, Bool]
};

/// Any bits, so floats include NaNs, infinities and subnormals; but half of the floats are near 1, where sums round.
fn element(dtype: DType, seed: u64) -> Vec<u8> {
    let bits = (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let mut bytes = bits.to_be_bytes()[..dtype.size()].to_vec();
    if bits >> 20 & 1 == 0 && dtype.is_float() {
        dtype.encode(f64::from((bits >> 32) as i32) / 1e9, &mut bytes).unwrap();
    } else if bits >> 20 & 1 == 0 && dtype == DType::Bool {
        bytes[0] = 0;
    }
    bytes
}

fn expected_float(dtype: DType, reduction: Reduction, elements: &[&[u8]]) -> Vec<u8> {
    // One operation on f32 values, done in f64 and then rounded, gives the f32 result.
    let round = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
    let combine = |total: f64, value: f64| match reduction {
        _ if total.is_nan() || value.is_nan() => f64::NAN,
        Reduction::Sum | Reduction::Average => round(total + value),
        Reduction::Product => round(total * value),
        Reduction::Min => total.min(value),
        Reduction::Max => total.max(value),
        Reduction::And | Reduction::Or | Reduction::Xor => unreachable!(),
    };
    let mut total = elements.iter().map(|bytes| dtype.decode(bytes).unwrap()).reduce(combine).unwrap();
    if reduction == Reduction::Average {
        total = round(total / elements.len() as f64);
    }
    match dtype.size() {
        8 => total.to_ne_bytes().into(),
        4 => (total as f32).to_ne_bytes().into(),
        _ if dtype == DType::F16 => f16::from_f32(total as f32).to_ne_bytes().into(),
        _ => bf16::from_f32(total as f32).to_ne_bytes().into(),
    }
}

fn expected_integer(dtype: DType, reduction: Reduction, elements: &[&[u8]]) -> Vec<u8> {
    let read = |bytes: &&[u8]| match bytes.first_chunk() {
        Some(&wide) => i64::from_ne_bytes(wide),
        None if dtype == DType::Bool => (bytes[0] != 0).into(),
        None => dtype.decode(bytes).unwrap() as i64,
    };
    let combine = |total: i64, value: i64| match reduction {
        Reduction::Sum => total.wrapping_add(value),
        Reduction::Product => total.wrapping_mul(value),
        Reduction::Min => total.min(value),
        Reduction::Max => total.max(value),
        Reduction::And => total & value,
        Reduction::Or => total | value,
        Reduction::Xor => total ^ value,
        Reduction::Average => unreachable!(),
    };
    let total = elements.iter().map(read).reduce(combine).unwrap();
    if dtype == DType::Bool { vec![(total != 0).into()] } else { total.to_le_bytes()[..dtype.size()].into() }
}

fn check(isa: &str, dtype: DType, reduction: Reduction, ranks: usize, count: usize) {
    let size = dtype.size();
    let input = |rank: usize| (0..count).flat_map(|index| element(dtype, (rank * 1000 + index) as u64)).collect();
    let inputs: Vec<Vec<u8>> = (0..ranks).map(input).collect();
    // In place of the last input, as in an all-reduce on the last rank.
    let mut output = inputs[ranks - 1].clone();
    let to = output.as_mut_ptr();
    let mut sources: Vec<*const u8> = inputs.iter().map(Vec::as_ptr).collect();
    sources[ranks - 1] = to;
    assert!(sources.iter().all(|source| source.addr().is_multiple_of(size)));
    // SAFETY: every buffer has `count` aligned elements, and the output is one of the sources.
    unsafe { Reducer::new(dtype, reduction).unwrap().run(to, &sources, count * size) };

    for (index, got) in output.chunks(size).enumerate() {
        let elements: Vec<&[u8]> = inputs.iter().map(|input| &input[index * size..][..size]).collect();
        let reference = if dtype.is_float() { expected_float } else { expected_integer };
        let expected = reference(dtype, reduction, &elements);
        let both_nan = [got, &expected].iter().all(|bytes| dtype.decode(bytes).unwrap().is_nan());
        assert!(
            got == expected || both_nan,
            "{isa}: {reduction} of {dtype} {elements:?} gave {got:?}, not {expected:?}"
        );
    }
}

/// A relay gives the bits of a plain reduction, and leaves the next chunk in the lane, for its whole turns alone.
fn check_relay(isa: &str, dtype: DType, reduction: Reduction, stores: Stores, past_line: usize) {
    let whole = 3 * TURN_BYTES;
    let bytes = whole + 40;
    let input = |seed: u64| (0..bytes / dtype.size()).flat_map(|index| element(dtype, seed + index as u64)).collect();
    let [own, mut lane, next]: [Vec<u8>; 3] = [0, 1000, 2000].map(input);
    let refilled = [&next[..whole], &lane[whole..]].concat();
    let mut output = vec![0xa5; bytes + 2 * CACHE_LINE];
    let mut expected = output.clone();
    let start = output.as_ptr().align_offset(CACHE_LINE) + past_line;

    let reducer = Reducer::new(dtype, reduction).unwrap();
    let relay = Relay { refill: Transfer { from: next.as_ptr(), to: lane.as_mut_ptr() }, stores };
    let sources = [own.as_ptr(), relay.refill.to];
    // SAFETY: the buffers are apart, and each holds `bytes` of aligned elements.
    let done = unsafe {
        reducer.run(expected.as_mut_ptr().add(start), &sources, whole);
        reducer.relay(output.as_mut_ptr().add(start), &sources, bytes, relay)
    };
    finish_streaming();
    assert!(done == whole && output == expected && lane == refilled, "{isa}: {reduction} of {dtype}");
}

#[test]
fn every_instruction_set_gives_the_bits_of_the_reference() {
    for dtype in TYPES {
        for reduction in Reduction::ALL {
            let is_defined = Reducible::new(dtype).is_some_and(|element| reduction.is_defined_for(element));
            assert_eq!(Reducer::new(dtype, reduction).is_some(), is_defined, "{reduction} of {dtype}");
            if is_defined {
                simd::for_each_isa(|isa| {
                    for (ranks, count) in [(2, 1), (2, BLOCK), (3, BLOCK - 1), (7, 9 * BLOCK + 5)] {
                        check(isa, dtype, reduction, ranks, count);
                    }
                    for (stores, past_line) in [(Stores::Cached, 8), (Stores::Streaming, 0), (Stores::Streaming, 16)] {
                        check_relay(isa, dtype, reduction, stores, past_line);
                    }
                });
            }
        }
    }
}

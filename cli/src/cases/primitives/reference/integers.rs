//! Instructions on integers and bool.

use opdock_sdk::program::{Number, Opcode};

/// The result before it wraps to its type. `number` is the type of the operands.
pub fn apply(opcode: Opcode, number: Number, [a, b, c]: [i64; 3]) -> i64 {
    let shift = b & if number == Number::I64 { 63 } else { 31 };
    match opcode {
        Opcode::Add => a.wrapping_add(b),
        Opcode::Subtract => a.wrapping_sub(b),
        Opcode::Multiply => a.wrapping_mul(b),
        Opcode::Divide | Opcode::Remainder if b == 0 => 0,
        Opcode::Divide => a.wrapping_div(b),
        Opcode::Remainder => a.wrapping_rem(b),
        Opcode::Less => (a < b).into(),
        Opcode::LessEqual => (a <= b).into(),
        Opcode::Equal => (a == b).into(),
        Opcode::And => a & b,
        Opcode::Or => a | b,
        Opcode::Xor => a ^ b,
        Opcode::Not if number == Number::Bool => 1 - a,
        Opcode::Not => !a,
        Opcode::ShiftLeft => a << shift,
        Opcode::ShiftRight => a >> shift,
        Opcode::Negate => a.wrapping_neg(),
        Opcode::Abs => a.wrapping_abs(),
        Opcode::Minimum => a.min(b),
        Opcode::Maximum => a.max(b),
        Opcode::Philox => philox(a as u64, b as u64, c as u64) as i64,
        _ => unreachable!("{} takes no integers", opcode.name()),
    }
}

/// Philox4x32-10, of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
pub fn philox(key: u64, counter_low: u64, counter_high: u64) -> u64 {
    let halves = |pair: u64| [pair as u32, (pair >> 32) as u32];
    let mut key = halves(key);
    let mut words = [halves(counter_low), halves(counter_high)].concat();
    for _ in 0..10 {
        let [low_0, high_0] = halves(0xD251_1F53 * u64::from(words[0]));
        let [low_2, high_2] = halves(0xCD9E_8D57 * u64::from(words[2]));
        words = vec![high_2 ^ words[1] ^ key[0], low_2, high_0 ^ words[3] ^ key[1], low_0];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    u64::from(words[0]) | u64::from(words[1]) << 32
}

#[test]
fn philox_gives_the_known_answers_of_random123() {
    assert_eq!(philox(0, 0, 0), 0xe169_c58d_6627_e8d5);
    assert_eq!(philox(u64::MAX, u64::MAX, u64::MAX), 0x41c8_3b0e_408f_276d);
    assert_eq!(philox(0x299f_31d0_a409_3822, 0x85a3_08d3_243f_6a88, 0x0370_7344_1319_8a2e), 0x94fd_cceb_d16c_fe09);
}

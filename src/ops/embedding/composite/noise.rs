//! Stochastic rounding as a program. It follows the SDK's `Noise` step by step, so every device draws the same noise.

use opdock_sdk::DType;
use opdock_sdk::program::{Expr, Number};

/// `value >> count`, as for an unsigned integer.
fn shifted(value: Expr, count: i64) -> Expr {
    let bits = if value.number() == Number::I64 { 64 } else { 32 };
    value >> count & ((1_i64 << (bits - count)) - 1)
}

fn folded(value: Expr, count: i64) -> Expr {
    value ^ shifted(value, count)
}

/// `Noise::at`
pub fn at<'p>(noise: Expr<'p>, index: Expr<'p>) -> Expr<'p> {
    let bits = (noise ^ index) + 0x9e37_79b9_7f4a_7c15_u64 as i64;
    let bits = folded(bits, 30) * 0xbf58_476d_1ce4_e5b9_u64 as i64;
    folded(folded(bits, 27) * 0x94d0_49bb_1331_11eb_u64 as i64, 31)
}

/// 32 random bits for one column of a row.
fn random_bits<'p>(of_row: Expr<'p>, column: Expr<'p>) -> Expr<'p> {
    let [low, high, column] = [of_row, of_row >> 32_i64, column].map(|value| value.cast(Number::I32));
    let bits = (folded(low + column * 0x9e37_79b9_i64, 16) * 0x85eb_ca6b_i64) ^ high;
    folded(bits, 13) * 0xc2b2_ae35_i64
}

/// Adds noise to the low `count` bits of an f32, and then clears them.
fn without_low_bits<'p>(value: Expr<'p>, count: i64, random: Expr<'p>) -> Expr<'p> {
    ((value.bitcast(Number::I32) + shifted(random, 32 - count)) & (-1_i64 << count)).bitcast(Number::F32)
}

/// One of the two values of f16 or bf16 around `value`.
pub fn round<'p>(value: Expr<'p>, dtype: DType, of_row: Expr<'p>, column: Expr<'p>) -> Expr<'p> {
    let random = random_bits(of_row, column);
    if dtype == DType::BF16 {
        return value.is_nan().select(value, without_low_bits(value, 16, random));
    }
    // Subnormals are spaced like the lowest normal numbers, so they are rounded among those.
    let least_normal = value.like(half::f16::MIN_POSITIVE.to_f64());
    let shift = value.abs().less(least_normal).select(least_normal, 0.0);
    let magnitude = without_low_bits(value.abs() + shift, 13, random) - shift;
    let is_negative = value.bitcast(Number::I32).less(0_i64);
    value.is_nan().select(value, is_negative.select(-magnitude, magnitude))
}

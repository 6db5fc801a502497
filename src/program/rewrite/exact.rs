//! The rewrites that give the very bits of the instruction.

use super::float::{clear_sign, copy_sign, fraction_bits};
use opdock_sdk::program::Expr;

pub fn abs(x: Expr) -> Expr {
    if x.number().is_float() { clear_sign(x) } else { x.less(0).select(-x, x) }
}

/// `a` if `prefers_a`, and otherwise `b`; but NaN if either is.
pub fn extreme<'a>(prefers_a: Expr<'a>, a: Expr<'a>, b: Expr<'a>) -> Expr<'a> {
    prefers_a.select(a, if a.number().is_float() { a.equal(a).select(b, a) } else { b })
}

pub fn rint(x: Expr) -> Expr {
    // From this number on there are only integers, so adding it rounds.
    let whole = 2f64.powi(fraction_bits(x));
    x.abs().less(whole).select(copy_sign(x.abs() + whole - whole, x), x)
}

/// Each 32-bit word is the low half of an i64. Only the two that are multiplied need their high halves cleared.
pub fn philox<'a>(key: Expr<'a>, low: Expr<'a>, high: Expr<'a>) -> Expr<'a> {
    const WORD: i64 = 0xFFFF_FFFF;
    let mut keys = [key, key >> 32];
    let mut words = [low & WORD, low >> 32, high & WORD, high >> 32];
    for _ in 0..10 {
        let (first, second) = (words[0] * 0xD251_1F53, words[2] * 0xCD9E_8D57);
        let mix = |product: Expr<'a>, word, key| ((product >> 32) ^ word ^ key) & WORD;
        words = [mix(second, words[1], keys[0]), second, mix(first, words[3], keys[1]), first];
        keys = [keys[0] + 0x9E37_79B9, keys[1] + 0xBB67_AE85];
    }
    (words[1] << 32) | words[0]
}

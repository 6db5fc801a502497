//! The loop for each opcode and type: one row, one instruction.

use super::lanes::Loop;
use super::math;
use crate::primitives::element::{Stored, Wide, with_stored, with_wide};
use opdock_sdk::program::{Instruction, Number, Opcode, Opcode::*};

/// The loop for an instruction with operands, other than a store. `first` is the type of its operand `a`.
pub fn find(instruction: &Instruction, first: Number) -> Loop {
    let opcode = instruction.opcode;
    let found = match (opcode, first) {
        (Cast, _) => Some(with_wide!(first, From => with_stored!(instruction.element, To => cast::<From, To>()))),
        (Select, _) => Some(with_wide!(instruction.number(), T => select::<T>())),
        (_, Number::F32) => vectorised(opcode).or_else(|| of_f32(opcode)),
        (_, Number::F64) => of_f64(opcode),
        (_, Number::I32) => of_i32(opcode),
        (Philox, Number::I64) => Some((|lanes| lanes.ternary(philox)) as Loop),
        (_, Number::I64) => of_i64(opcode),
        (_, Number::Bool) => of_bool(opcode),
    };
    found.expect("the validator allows no other instruction on this type")
}

fn cast<From: Wide, To: Stored>() -> Loop {
    |lanes| lanes.unary(|a: From| To::narrow(a.cast()).widen())
}

fn select<T: Wide>() -> Loop {
    |lanes| lanes.ternary(|a: bool, b: T, c: T| std::hint::select_unpredictable(a, b, c))
}

fn vectorised(opcode: Opcode) -> Option<Loop> {
    Some(match opcode {
        Exp => |lanes| lanes.math::<math::Exp>(),
        Expm1 => |lanes| lanes.math::<math::Expm1>(),
        Log => |lanes| lanes.math::<math::Log>(),
        Log1p => |lanes| lanes.math::<math::Log1p>(),
        Sin => |lanes| lanes.math::<math::Sin>(),
        Cos => |lanes| lanes.math::<math::Cos>(),
        Tanh => |lanes| lanes.math::<math::Tanh>(),
        Erf => |lanes| lanes.math::<math::Erf>(),
        _ => return None,
    })
}

/// What floats and integers share.
fn of_number<T: Wide>(opcode: Opcode) -> Option<Loop> {
    Some(match opcode {
        Add => |lanes| lanes.binary(T::plus),
        Multiply => |lanes| lanes.binary(T::times),
        Minimum => |lanes| lanes.binary(T::least),
        Maximum => |lanes| lanes.binary(T::greatest),
        Less => |lanes| lanes.binary(|a: T, b| a < b),
        LessEqual => |lanes| lanes.binary(|a: T, b| a <= b),
        Equal => |lanes| lanes.binary(|a: T, b| a == b),
        Bitcast => |lanes| lanes.unary(|a: T| a),
        _ => return None,
    })
}

macro_rules! of_float {
    ($name:ident, $type:ty) => {
        fn $name(opcode: Opcode) -> Option<Loop> {
            type T = $type;
            Some(match opcode {
                Subtract => |lanes| lanes.binary(|a: T, b| a - b),
                Divide => |lanes| lanes.binary(|a: T, b| a / b),
                Remainder => |lanes| lanes.binary(|a: T, b| a % b),
                Negate => |lanes| lanes.unary(|a: T| -a),
                Abs => |lanes| lanes.unary(T::abs),
                Floor => |lanes| lanes.unary(T::floor),
                Ceil => |lanes| lanes.unary(T::ceil),
                Trunc => |lanes| lanes.unary(T::trunc),
                Rint => |lanes| lanes.unary(T::round_ties_even),
                Sqrt => |lanes| lanes.unary(T::sqrt),
                Exp => |lanes| lanes.unary(T::exp),
                Expm1 => |lanes| lanes.unary(T::exp_m1),
                Log => |lanes| lanes.unary(T::ln),
                Log1p => |lanes| lanes.unary(T::ln_1p),
                Pow => |lanes| lanes.binary(T::powf),
                Sin => |lanes| lanes.unary(T::sin),
                Cos => |lanes| lanes.unary(T::cos),
                Tan => |lanes| lanes.unary(T::tan),
                Tanh => |lanes| lanes.unary(T::tanh),
                Atan2 => |lanes| lanes.binary(T::atan2),
                Erf => |lanes| lanes.unary(|a: T| erf(a.into()).cast::<T>()),
                Erfc => |lanes| lanes.unary(|a: T| erfc(a.into()).cast::<T>()),
                Lgamma => |lanes| lanes.unary(|a: T| lgamma_r(a.into(), &mut 0).cast::<T>()),
                _ => return of_number::<T>(opcode),
            })
        }
    };
}

of_float!(of_f32, f32);
of_float!(of_f64, f64);

// The C library has these, but Rust's does not.
unsafe extern "C" {
    pub(super) safe fn erf(x: f64) -> f64;
    safe fn erfc(x: f64) -> f64;
    safe fn lgamma_r(x: f64, sign: &mut std::ffi::c_int) -> f64;
}

macro_rules! of_integer {
    ($name:ident, $type:ty) => {
        fn $name(opcode: Opcode) -> Option<Loop> {
            type T = $type;
            Some(match opcode {
                Subtract => |lanes| lanes.binary(T::wrapping_sub),
                Divide => |lanes| lanes.binary(|a: T, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
                Remainder => |lanes| lanes.binary(|a: T, b| a.checked_rem(b).unwrap_or(0)),
                Negate => |lanes| lanes.unary(T::wrapping_neg),
                Abs => |lanes| lanes.unary(T::wrapping_abs),
                And => |lanes| lanes.binary(|a: T, b| a & b),
                Or => |lanes| lanes.binary(|a: T, b| a | b),
                Xor => |lanes| lanes.binary(|a: T, b| a ^ b),
                Not => |lanes| lanes.unary(|a: T| !a),
                ShiftLeft => |lanes| lanes.binary(|a: T, b| a.wrapping_shl(b as u32)),
                ShiftRight => |lanes| lanes.binary(|a: T, b| a.wrapping_shr(b as u32)),
                _ => return of_number::<T>(opcode),
            })
        }
    };
}

of_integer!(of_i32, i32);
of_integer!(of_i64, i64);

fn of_bool(opcode: Opcode) -> Option<Loop> {
    Some(match opcode {
        And => |lanes| lanes.binary(|a: bool, b| a & b),
        Or => |lanes| lanes.binary(|a: bool, b| a | b),
        Xor => |lanes| lanes.binary(|a: bool, b| a ^ b),
        Not => |lanes| lanes.unary(|a: bool| !a),
        Equal => |lanes| lanes.binary(|a: bool, b| a == b),
        _ => return None,
    })
}

/// Philox4x32-10. Each word has a u64 of its own, in which the products vectorise.
#[inline(always)]
fn philox(key: u64, low: u64, high: u64) -> u64 {
    const WORD: u64 = 0xffff_ffff;
    let mut keys = [key, key >> 32];
    let mut words = [low, low >> 32, high, high >> 32];
    for _ in 0..10 {
        let (first, second) = ((words[0] & WORD) * 0xd251_1f53, (words[2] & WORD) * 0xcd9e_8d57);
        words = [second >> 32 ^ words[1] ^ keys[0], second, first >> 32 ^ words[3] ^ keys[1], first];
        keys = [keys[0].wrapping_add(0x9e37_79b9), keys[1].wrapping_add(0xbb67_ae85)];
    }
    words[0] & WORD | words[1] << 32
}

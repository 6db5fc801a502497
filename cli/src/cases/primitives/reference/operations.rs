//! One instruction on values of any type, and reductions.

use super::known::Known;
use super::{floats, integers};
use crate::harness::Precision;
use opdock_sdk::compose::Combine;
use opdock_sdk::program::{Element, Number, Opcode};

/// For an opcode that has operands. `number` is the type of the first, and `result` that of the instruction.
pub fn apply(opcode: Opcode, number: Number, result: Element, operands: &[Known]) -> Known {
    let exact = match (opcode, operands) {
        (Opcode::Cast | Opcode::Store, &[value]) => value,
        (Opcode::Select, &[Known::Integer(0), _, otherwise]) => otherwise,
        (Opcode::Select, &[Known::Integer(_), then, _]) => then,
        (Opcode::Select, &[_, then, otherwise]) => Known::hull([then, otherwise]),
        _ if operands.contains(&Known::Nothing) => Known::Nothing,
        (Opcode::Bitcast, &[value]) => bitcast(value, result),
        _ if number.is_float() => floats::apply(opcode, number, operands[0], *operands.get(1).unwrap_or(&ZERO)),
        _ => {
            let integer = |at| if let Some(&Known::Integer(value)) = operands.get(at) { value } else { 0 };
            Known::Integer(integers::apply(opcode, number, [0, 1, 2].map(integer)))
        }
    };
    exact.cast(result)
}

const ZERO: Known = Known::Between(0.0, 0.0);

fn bitcast(value: Known, to: Element) -> Known {
    match (value, &value.corners()[..]) {
        (Known::Integer(bits), _) => Known::load(to, bits as u64),
        (Known::Between(..), &[real]) if to == Element::I32 => Known::Integer((real as f32).to_bits().into()),
        (Known::Between(..), &[real]) => Known::Integer(real.to_bits() as i64),
        // The bits of a NaN are not defined.
        _ => Known::Nothing,
    }
}

/// One step of a reduction, in `number`.
pub fn combine(how: Combine, number: Number, first: Known, second: Known) -> Known {
    let opcode = match (how, number) {
        (Combine::Sum | Combine::Max, Number::Bool) => Opcode::Or,
        (Combine::Product | Combine::Min, Number::Bool) => Opcode::And,
        (Combine::Sum, _) => Opcode::Add,
        (Combine::Product, _) => Opcode::Multiply,
        (Combine::Min, _) => Opcode::Minimum,
        (Combine::Max, _) => Opcode::Maximum,
    };
    apply(opcode, number, number.into(), &[first, second])
}

/// All of `terms`, combined in any order. Their finite sums and products must not come near overflow or underflow.
pub fn reduce(how: Combine, number: Number, terms: &[Known]) -> Known {
    let wide = if number.is_float() { Number::F64 } else { number };
    let Some(exact) = terms.iter().copied().reduce(|first, second| combine(how, wide, first, second)) else {
        return Known::Integer((how == Combine::Product).into()).cast(number.into());
    };
    let magnitude = |value: &Known| value.corners().into_iter().map(f64::abs).fold(0.0, f64::max);
    let precision = Precision::of(number.dtype());
    let error = match how {
        Combine::Sum => precision.summation(terms.len(), terms.iter().map(magnitude).sum()),
        Combine::Product => terms.len() as f64 * precision.0 * magnitude(&exact),
        Combine::Min | Combine::Max => return exact,
    };
    // The least error admits either zero.
    exact.widened_by(error.max(f64::MIN_POSITIVE))
}

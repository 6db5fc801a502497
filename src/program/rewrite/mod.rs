//! Rewrites the instructions that a kernel lacks in terms of those that it has.
//!
//! A rewrite computes in its operand's own type, so f32 never needs f64. Given basic instructions that are within a
//! unit in the last place, it is within a few, and it treats zeros, infinities and NaN as C does.

mod coefficients;
mod exact;
mod float;
mod functions;
mod power;

use super::canonical::canonical;
use opdock_sdk::program::{Builder, Expr, Instruction, Opcode, Opcodes};

type Rewrite = for<'a> fn([Expr<'a>; 3]) -> Expr<'a>;

/// `None` for a basic instruction. A row may use the rows above it.
fn rewrite_of(opcode: Opcode) -> Option<Rewrite> {
    use Opcode::*;
    Some(match opcode {
        Load | Store | Scalar | Constant | Counter | Cast | Bitcast | Add | Subtract | Multiply | Divide
        | Remainder | Less | Equal | Select | And | Or | Xor | ShiftLeft | ShiftRight | Floor | Sqrt | Exp | Log
        | Sin | Cos => {
            return None;
        }
        Negate => |[a, ..]| a * -1,
        Abs => |[a, ..]| exact::abs(a),
        Minimum => |[a, b, _]| exact::extreme(a.less(b), a, b),
        Maximum => |[a, b, _]| exact::extreme(b.less(a), a, b),
        LessEqual => |[a, b, _]| a.less(b) | a.equal(b),
        Not => |[a, ..]| a ^ -1,
        Ceil => |[a, ..]| -(-a).floor(),
        Trunc => |[a, ..]| a.less(0).select(a.ceil(), a.floor()),
        Rint => |[a, ..]| exact::rint(a),
        Expm1 => |[a, ..]| functions::expm1(a),
        Log1p => |[a, ..]| functions::log1p(a),
        Pow => |[a, b, _]| power::pow(a, b),
        Tan => |[a, ..]| a.sin() / a.cos(),
        Tanh => |[a, ..]| functions::tanh(a),
        Atan2 => |[a, b, _]| functions::atan2(a, b),
        Erfc => |[a, ..]| functions::erfc(a),
        Erf => |[a, ..]| functions::erf(a),
        Lgamma => |[a, ..]| functions::lgamma(a),
        Philox => |[a, b, c]| exact::philox(a, b, c),
    })
}

/// A canonical program of any length, with the same slots, in which only basic instructions are not of `opcodes`.
pub fn rewrite(mut instructions: Vec<Instruction>, opcodes: Opcodes) -> Vec<Instruction> {
    let needed = |opcode| if opcodes.has(opcode) { None } else { rewrite_of(opcode) };
    while instructions.iter().any(|instruction| needed(instruction.opcode).is_some()) {
        instructions = canonical(&rewrite_once(&instructions, needed));
    }
    instructions
}

fn rewrite_once(instructions: &[Instruction], needed: impl Fn(Opcode) -> Option<Rewrite>) -> Vec<Instruction> {
    let builder = Builder::default();
    let mut values: Vec<Expr> = Vec::new();
    for instruction in instructions {
        let arity = instruction.opcode.arity();
        if arity == 0 {
            values.push(builder.push(*instruction));
            continue;
        }
        let operands = instruction.operands.map(|position| values[position]);
        match needed(instruction.opcode) {
            Some(rewrite) => values.push(rewrite(operands)),
            // Stores come last, so no position is needed for them.
            None if instruction.opcode == Opcode::Store => {
                builder.store(instruction.slot, instruction.element, operands[0]);
            }
            None => values.push(builder.apply(instruction.opcode, instruction.element, &operands[..arity])),
        }
    }
    builder.finish().iter().map(|raw| Instruction::decode(raw).expect("a builder writes known opcodes")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::validate::validate;
    use opdock_sdk::program::{Element, Number};

    /// A program with one instruction of that opcode, for each type that it takes.
    fn programs(opcode: Opcode) -> impl Iterator<Item = Vec<Instruction>> {
        [Number::F32, Number::F64, Number::I32, Number::I64, Number::Bool].into_iter().filter_map(move |number| {
            let builder = Builder::default();
            let operands = Vec::from_iter((0..opcode.arity()).map(|slot| builder.load(slot, number)));
            let result = if opcode == Opcode::LessEqual { Number::Bool } else { number };
            builder.store(0, result, builder.apply(opcode, result, &operands));
            validate(&builder.finish()).ok()
        })
    }

    #[test]
    fn every_other_opcode_becomes_a_valid_program_of_basic_ones_and_no_wider_types() {
        let is_wide = |instruction: &Instruction| instruction.element.size() == 8;
        for &opcode in Opcode::ALL.iter().filter(|&&opcode| !Opcodes::BASIC.has(opcode)) {
            assert!(programs(opcode).count() > 0, "{opcode:?}");
            for program in programs(opcode) {
                let rewritten = rewrite(program.clone(), Opcodes::BASIC);
                validate(&Vec::from_iter(rewritten.iter().map(Instruction::raw))).unwrap();
                assert!(rewritten.iter().all(|instruction| Opcodes::BASIC.has(instruction.opcode)), "{opcode:?}");
                assert_eq!(rewritten.iter().any(is_wide), program.iter().any(is_wide), "{opcode:?}");
            }
        }
    }

    #[test]
    fn a_rewrite_uses_the_optional_instructions_that_the_kernel_has() {
        let program = programs(Opcode::Tanh).find(|program| program[0].element == Element::F32).unwrap();
        let rewritten = rewrite(program, Opcodes::ALL.without(Opcode::Tanh));
        let has = |opcode| rewritten.iter().any(|instruction| instruction.opcode == opcode);
        assert!(has(Opcode::Expm1) && !has(Opcode::Exp) && !has(Opcode::Tanh));
    }
}

//! One statement for each instruction. It is made only of our own names and of numbers, never of a caller's text.

use opdock_sdk::c_text;
use opdock_sdk::fork::Mutex;
use opdock_sdk::program::{Element, Instruction, Number, Opcode, Program};
use std::collections::BTreeMap;
use std::ffi::CStr;

/// Permanent, as the program is.
pub fn source(program: &Program) -> &'static CStr {
    static SOURCES: Mutex<BTreeMap<usize, &CStr>> = Mutex::new(BTreeMap::new());
    let write = || &*Box::leak(c_text(&statements(&Vec::from_iter(program.instructions()))).into_boxed_c_str());
    SOURCES.lock().entry(program.id()).or_insert_with(write)
}

fn statements(instructions: &[Instruction]) -> String {
    let statement = |(position, instruction): (usize, &Instruction)| {
        let expression = expression(instruction, instructions);
        match instruction.opcode {
            Opcode::Store => format!("{expression};\n"),
            _ => format!("const OPDOCK_VALUE_{} v{position} = {expression};\n", name(instruction.number())),
        }
    };
    instructions.iter().enumerate().map(statement).collect()
}

fn name(element: impl Into<Element>) -> String {
    element.into().dtype().to_string().to_uppercase()
}

fn expression(instruction: &Instruction, all: &[Instruction]) -> String {
    let Instruction { opcode, element, slot, .. } = *instruction;
    let operands = Vec::from_iter(instruction.used_operands().iter().map(|position| format!("v{position}"))).join(", ");
    let first = all[instruction.operands[0]].number();
    let (action, own) = (opcode.name().to_uppercase(), name(element));
    match opcode {
        Opcode::Load => format!("OPDOCK_LOAD({slot}, {own})"),
        Opcode::Store => format!("OPDOCK_STORE({slot}, {own}, {operands})"),
        Opcode::Scalar if instruction.number().is_float() => format!("OPDOCK_REAL({slot}, {own})"),
        Opcode::Scalar => format!("OPDOCK_INTEGER({slot}, {own})"),
        Opcode::Counter => format!("OPDOCK_COUNTER({slot})"),
        Opcode::Constant => format!("OPDOCK_CONSTANT_{own}({:#x}u)", bits(instruction)),
        Opcode::Cast => cast(first, element, operands),
        Opcode::Bitcast => format!("OPDOCK_BITCAST_{}_{own}({operands})", name(first)),
        Opcode::Less | Opcode::LessEqual | Opcode::Equal => format!("OPDOCK_{action}_{}({operands})", name(first)),
        _ => format!("OPDOCK_{action}_{own}({operands})"),
    }
}

fn bits(constant: &Instruction) -> u64 {
    match constant.number() {
        Number::F32 => (constant.real as f32).to_bits().into(),
        Number::F64 => constant.real.to_bits(),
        Number::I32 | Number::Bool => (constant.integer as u32).into(),
        Number::I64 => constant.integer as u64,
    }
}

fn cast(from: Number, to: Element, mut value: String) -> String {
    if from != to.widened() {
        value = format!("OPDOCK_CAST_{}_{}({value})", name(from), name(to.widened()));
    }
    if to != to.widened().into() {
        value = format!("OPDOCK_WIDEN_{0}(OPDOCK_NARROW_{0}({value}))", name(to));
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_is_one_statement() {
        let of =
            |opcode, element: Element, a, b| Instruction { operands: [a, b, 0], ..Instruction::new(opcode, element) };
        let instructions = [
            of(Opcode::Load, Element::F16, 0, 0),
            Instruction { real: -2.0, ..of(Opcode::Constant, Element::F32, 0, 0) },
            of(Opcode::Less, Element::Bool, 0, 1),
            of(Opcode::Cast, Element::I8, 2, 0),
            of(Opcode::Store, Element::I16, 3, 0),
        ];
        let expected = "const OPDOCK_VALUE_F32 v0 = OPDOCK_LOAD(0, F16);\n\
                        const OPDOCK_VALUE_F32 v1 = OPDOCK_CONSTANT_F32(0xc0000000u);\n\
                        const OPDOCK_VALUE_BOOL v2 = OPDOCK_LESS_F32(v0, v1);\n\
                        const OPDOCK_VALUE_I32 v3 = OPDOCK_WIDEN_I8(OPDOCK_NARROW_I8(OPDOCK_CAST_BOOL_I32(v2)));\n\
                        OPDOCK_STORE(0, I16, v3);\n";
        assert_eq!(statements(&instructions), expected);
    }
}

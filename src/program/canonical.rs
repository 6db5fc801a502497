//! Puts a valid program in the form that kernels see: loads first, stores last, and nothing computed twice or in vain.

use super::validate::Bank;
use opdock_sdk::program::{Instruction, Opcode};
use std::collections::HashMap;

pub fn canonical(instructions: &[Instruction]) -> Vec<Instruction> {
    let is_needed = needed(instructions);
    let mut order = Vec::from_iter((0..instructions.len()).filter(|&position| is_needed[position]));
    order.sort_by_key(|&position| match instructions[position].opcode {
        Opcode::Load => (0, instructions[position].slot),
        Opcode::Store => (2, instructions[position].slot),
        _ => (1, position),
    });

    let mut kept = Vec::new();
    let mut kept_at = HashMap::new();
    let mut moved_to = vec![0; instructions.len()];
    for position in order {
        let mut instruction = instructions[position];
        for operand in &mut instruction.operands[..instruction.opcode.arity()] {
            *operand = moved_to[*operand];
        }
        let Instruction { opcode, element, operands, slot, integer, real } = instruction;
        let key = (opcode, element.dtype(), operands, slot, integer, real.to_bits());
        moved_to[position] = *kept_at.entry(key).or_insert_with(|| {
            kept.push(instruction);
            kept.len() - 1
        });
    }
    kept
}

/// An instruction with a slot always stays, so that a call's lists keep their lengths.
fn needed(instructions: &[Instruction]) -> Vec<bool> {
    let mut is_needed = Vec::from_iter(instructions.iter().map(|instruction| Bank::of(instruction).is_some()));
    for (position, instruction) in instructions.iter().enumerate().rev() {
        if is_needed[position] {
            instruction.used_operands().iter().for_each(|&operand| is_needed[operand] = true);
        }
    }
    is_needed
}

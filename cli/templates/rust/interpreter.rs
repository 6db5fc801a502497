//! Runs a program for one element at a time.

use crate::value::{Value, load};
use opdock_sdk::List;
use opdock_sdk::ops::opdock_map_args;
use opdock_sdk::program::{Element, Instruction, Opcode, Opcodes};

/// The library rewrites every other instruction with these. To run one yourself, add it here and in `compute`.
pub const OPCODES: Opcodes = Opcodes::BASIC;

pub struct Interpreter<'a> {
    args: opdock_map_args<'a>,
    instructions: Vec<Instruction>,
    values: Vec<Value>,
}

impl<'a> Interpreter<'a> {
    pub fn new(args: opdock_map_args<'a>) -> Self {
        let instructions = Vec::from_iter(args.program.instructions());
        Self { args, values: vec![Value::Integer(0); instructions.len()], instructions }
    }

    /// What the program stores to each output at `position`.
    pub fn run(&mut self, position: &[i64]) -> &[Value] {
        for index in 0..self.instructions.len() {
            self.values[index] = self.compute(&self.instructions[index], position);
        }
        &self.values[self.values.len() - self.args.outputs.len()..]
    }

    fn compute(&self, instruction: &Instruction, position: &[i64]) -> Value {
        let Instruction { opcode, element, operands, slot, .. } = *instruction;
        let [a, b, c] = operands.map(|operand| self.values[operand]);
        let is_float = instruction.number().is_float();
        let of_reals = |function: fn(f64, f64) -> f64| a.with(a, function, |_, _| unreachable!("it takes floats"));
        let of_integers = |function: fn(i64, i64) -> i64| Value::Integer(function(a.integer(), b.integer()));
        let shift = || b.integer() & (8 * element.size() as i64 - 1);
        let value = match opcode {
            Opcode::Load => load(self.args.inputs[slot], position),
            Opcode::Store => a,
            Opcode::Scalar if is_float => Value::F64(items(self.args.reals)[slot]).cast(element),
            Opcode::Scalar => Value::Integer(items(self.args.integers)[slot]).cast(element),
            Opcode::Constant if is_float => Value::F64(instruction.real).cast(element),
            Opcode::Constant => Value::Integer(instruction.integer),
            Opcode::Counter => {
                let counter = &items(self.args.counters)[slot * (1 + position.len())..];
                let distances = position.iter().zip(&counter[1..]).map(|(at, &step)| at.wrapping_mul(step));
                Value::Integer(distances.fold(counter[0], i64::wrapping_add))
            }
            Opcode::Cast => a.cast(element),
            Opcode::Bitcast => Value::decode(element, a.encode(self.instructions[operands[0]].number().into())),
            Opcode::Add => a.with(b, |a, b| a + b, i64::wrapping_add),
            Opcode::Subtract => a.with(b, |a, b| a - b, i64::wrapping_sub),
            Opcode::Multiply => a.with(b, |a, b| a * b, i64::wrapping_mul),
            Opcode::Divide => a.with(b, |a, b| a / b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
            Opcode::Remainder => a.with(b, |a, b| a % b, |a, b| a.checked_rem(b).unwrap_or(0)),
            Opcode::Less => Value::Integer((a < b).into()),
            Opcode::Equal => Value::Integer((a == b).into()),
            Opcode::Select if a.integer() != 0 => b,
            Opcode::Select => c,
            Opcode::And => of_integers(|a, b| a & b),
            Opcode::Or => of_integers(|a, b| a | b),
            Opcode::Xor => of_integers(|a, b| a ^ b),
            Opcode::ShiftLeft => Value::Integer(a.integer() << shift()),
            Opcode::ShiftRight => Value::Integer(a.integer() >> shift()),
            Opcode::Floor => of_reals(|a, _| a.floor()),
            Opcode::Sqrt => of_reals(|a, _| a.sqrt()),
            Opcode::Exp => of_reals(|a, _| a.exp()),
            Opcode::Log => of_reals(|a, _| a.ln()),
            Opcode::Sin => of_reals(|a, _| a.sin()),
            Opcode::Cos => of_reals(|a, _| a.cos()),
            _ => unreachable!("a kernel is given only the opcodes that it registers"),
        };
        // An i32 was computed as an i64, and wraps here.
        if element == Element::I32 { value.cast(element) } else { value }
    }
}

fn items<'a, T>(list: Option<&List<'a, T>>) -> &'a [T] {
    list.map_or(&[], List::items)
}

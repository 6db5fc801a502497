//! What is worked out once for each program: its loops, and a register for each value.

use super::lanes::Loop;
use super::steps;
use opdock_sdk::fork::Mutex;
use opdock_sdk::program::{Instruction, Opcode, Program};

/// Values are named by the positions of their instructions.
pub struct Step {
    pub run: Loop,
    pub result: usize,
    pub operands: [usize; 3],
}

#[derive(Default)]
pub struct Plan {
    pub loads: Vec<Instruction>,
    pub stores: Vec<Instruction>,
    /// The values of the counters, each with its slot.
    pub counters: Vec<(usize, usize)>,
    /// Scalars and constants, each with its value's name.
    pub uniforms: Vec<(usize, Instruction)>,
    /// The steps that depend only on `uniforms`, and so run once.
    pub prologue: Vec<Step>,
    pub body: Vec<Step>,
    /// For each value.
    pub registers: Vec<usize>,
    pub register_count: usize,
    /// For each store: whether a step of the body makes its value, and no earlier store has it.
    pub owns_value: Vec<bool>,
}

impl Plan {
    /// The program's plan, which is made the first time. Like its program, it is permanent.
    pub fn of(program: &Program) -> &'static Self {
        static PLANS: Mutex<Vec<Option<&'static Plan>>> = Mutex::new(Vec::new());
        let mut plans = PLANS.lock();
        if plans.len() <= program.id() {
            plans.resize(program.id() + 1, None);
        }
        plans[program.id()]
            .get_or_insert_with(|| Box::leak(Box::new(Self::new(&Vec::from_iter(program.instructions())))))
    }

    /// The most elements of a tile: enough to hide the cost of its setup, and few enough for the first cache.
    pub fn tile_size(&self) -> usize {
        match self.register_count {
            ..=4 => 2048,
            5..=10 => 1024,
            _ => 512,
        }
    }

    fn new(instructions: &[Instruction]) -> Self {
        let mut plan = Self::default();
        let mut is_in_body = vec![false; instructions.len()];
        let mut varies = vec![false; instructions.len()];
        for (value, &instruction) in instructions.iter().enumerate() {
            varies[value] = matches!(instruction.opcode, Opcode::Load | Opcode::Counter)
                || instruction.used_operands().iter().any(|&operand| varies[operand]);
            let operands = instruction.operands;
            match instruction.opcode {
                Opcode::Load => plan.loads.push(instruction),
                Opcode::Counter => plan.counters.push((value, instruction.slot)),
                Opcode::Scalar | Opcode::Constant => plan.uniforms.push((value, instruction)),
                Opcode::Store => {
                    let is_taken = plan.stores.iter().any(|store| store.operands[0] == operands[0]);
                    plan.owns_value.push(is_in_body[operands[0]] && !is_taken);
                    plan.stores.push(instruction);
                }
                _ => {
                    let run = steps::find(&instruction, instructions[operands[0]].number());
                    is_in_body[value] = varies[value];
                    let steps = if varies[value] { &mut plan.body } else { &mut plan.prologue };
                    steps.push(Step { run, result: value, operands });
                }
            }
        }
        plan.assign_registers(instructions, &is_in_body);
        plan
    }

    /// Gives each value a register. The body's values share them, though never a result with its own operand.
    fn assign_registers(&mut self, instructions: &[Instruction], is_in_body: &[bool]) {
        let mut last_use = vec![0; instructions.len()];
        for (value, instruction) in instructions.iter().enumerate() {
            instruction.used_operands().iter().for_each(|&operand| last_use[operand] = value);
        }
        let mut free = Vec::new();
        for (value, instruction) in instructions[..instructions.len() - self.stores.len()].iter().enumerate() {
            let reused = if is_in_body[value] { free.pop() } else { None };
            self.registers.push(reused.unwrap_or(self.register_count));
            self.register_count += usize::from(reused.is_none());
            for &operand in instruction.used_operands() {
                if is_in_body[operand] && last_use[operand] == value && !free.contains(&self.registers[operand]) {
                    free.push(self.registers[operand]);
                }
            }
        }
    }
}

//! A program with its arguments, as a trial of `map` or of `map_reduce`.

use super::reference::{Known, apply, broadcast_offset, each_position, position_of, reduce};
use crate::client::{DType, Value};
use crate::harness::{Allowed, Expected, RawArray, Requirement, Trial};
use opdock_sdk::compose::Combine;
use opdock_sdk::program::{Builder, Instruction, Opcode};
use std::sync::Arc;

#[derive(Clone)]
pub struct ProgramCall {
    /// Its stores are in the order of their slots.
    pub instructions: Vec<Instruction>,
    /// To which the inputs are broadcast.
    pub shape: Vec<i64>,
    pub inputs: Vec<RawArray>,
    pub integers: Vec<i64>,
    pub reals: Vec<f64>,
    /// For each, its start and then its step in each dimension.
    pub counters: Vec<Vec<i64>>,
}

impl ProgramCall {
    pub fn new(builder: &Builder, shape: &[i64], inputs: impl Into<Vec<RawArray>>) -> Self {
        let decode = |raw| Instruction::decode(raw).expect("a builder writes only known instructions");
        Self {
            instructions: builder.finish().iter().map(decode).collect(),
            shape: shape.to_vec(),
            inputs: inputs.into(),
            integers: Vec::new(),
            reals: Vec::new(),
            counters: Vec::new(),
        }
    }

    pub fn map(self) -> Trial {
        let mut trial = self.trial_without_outputs("map");
        let values = Vec::from_iter(each_position(&self.shape).map(|position| self.evaluate(&position)));
        let call = Arc::new(self);
        for &store in call.stores() {
            let allowed = values.iter().map(|values| values[store.operands[0]].stored(store.element));
            let output = trial.output("outputs", store.dtype(), &call.shape, allowed);
            let call = call.clone();
            output.explained_by(move |offset| call.explain(store.operands[0], &position_of(offset, &call.shape)));
        }
        trial
    }

    pub fn reduce(&self, how: Combine, dims: &[usize]) -> Trial {
        self.reduction(how, dims, false)
    }

    /// For a program whose one output is exact.
    pub fn reduce_with_positions(&self, how: Combine, dims: &[usize]) -> Trial {
        self.reduction(how, dims, true)
    }

    /// With the arguments that `map` and `map_reduce` share.
    pub fn trial_without_outputs(&self, op: &'static str) -> Trial {
        let mut trial = Trial::new(op);
        trial.value("program", Value::Program(self.instructions.iter().map(Instruction::raw).collect()));
        if self.inputs.is_empty() {
            trial.value("inputs", Value::Tensors(Vec::new()));
        }
        for input in &self.inputs {
            trial.raw_input("inputs", input.clone());
        }
        trial.value("integers", Value::Integers(self.integers.clone()));
        trial.value("reals", Value::Reals(self.reals.clone()));
        trial.value("counters", Value::Integers(self.counters.concat()));
        trial
    }

    /// The value of each instruction at one position.
    pub fn evaluate(&self, position: &[i64]) -> Vec<Known> {
        let mut values: Vec<Known> = Vec::with_capacity(self.instructions.len());
        for instruction in &self.instructions {
            let Instruction { opcode, element, slot, .. } = *instruction;
            let is_float = instruction.number().is_float();
            values.push(match opcode {
                Opcode::Load => {
                    let input = &self.inputs[slot];
                    Known::load(element, input.bits[broadcast_offset(position, &input.shape)])
                }
                Opcode::Scalar if is_float => Known::real(self.reals[slot]).cast(element),
                Opcode::Scalar => Known::Integer(self.integers[slot]).cast(element),
                Opcode::Constant if is_float => Known::real(instruction.real).cast(element),
                Opcode::Constant => Known::Integer(instruction.integer),
                Opcode::Counter => {
                    let counter = &self.counters[slot];
                    let moves = position.iter().zip(&counter[1..]).map(|(at, &step)| at.wrapping_mul(step));
                    Known::Integer(moves.fold(counter[0], i64::wrapping_add))
                }
                _ => {
                    let operands = instruction.operands.map(|operand| values[operand]);
                    let number = self.instructions[instruction.operands[0]].number();
                    apply(opcode, number, element, &operands[..opcode.arity()])
                }
            });
        }
        values
    }

    pub fn stores(&self) -> impl Iterator<Item = &Instruction> {
        self.instructions.iter().filter(|instruction| instruction.opcode == Opcode::Store)
    }

    fn reduction(&self, how: Combine, dims: &[usize], has_positions: bool) -> Trial {
        let mut trial = self.trial_without_outputs("map_reduce");
        trial.integer("reduction", how as i64);
        trial.integer("dimensions", dims.iter().map(|dim| 1 << dim).sum());
        let mut output_shape = self.shape.clone();
        dims.iter().for_each(|&dim| output_shape[dim] = 1);
        let mut values_by_output = vec![Vec::new(); output_shape.iter().product::<i64>() as usize];
        for position in each_position(&self.shape) {
            values_by_output[broadcast_offset(&position, &output_shape)].push(self.evaluate(&position));
        }
        let explanation = format!("it is the {how:?} over {dims:?} of {:?}, of {}", self.shape, self.listing());
        for store in self.stores() {
            let terms_of = |values: &Vec<Vec<Known>>| Vec::from_iter(values.iter().map(|it| it[store.operands[0]]));
            let terms = Vec::from_iter(values_by_output.iter().map(terms_of));
            let results = Vec::from_iter(terms.iter().map(|terms| reduce(how, store.number(), terms)));
            let explanation = explanation.clone();
            let allowed = results.iter().map(|result| result.stored(store.element));
            trial.output("outputs", store.dtype(), &output_shape, allowed).explained_by(move |_| explanation.clone());
            if has_positions {
                let allowed = terms.iter().zip(&results).map(|(terms, result)| first_position(terms, result));
                trial.output("positions", DType::I64, &output_shape, allowed).citing(Requirement::Extremes);
            }
        }
        trial
    }

    /// Such as `it is %2 pow.f32 %0 %1 of (2.0, 0.5), in the program ...`.
    fn explain(&self, stored: usize, position: &[i64]) -> String {
        let values = self.evaluate(position);
        let instruction = &self.instructions[stored];
        let shown = match instruction.used_operands() {
            [] => format!("= {}", values[stored]),
            used => format!("of ({})", Vec::from_iter(used.iter().map(|&it| values[it].to_string())).join(", ")),
        };
        format!("it is %{stored} {instruction} {shown}, in {}", self.listing())
    }

    fn listing(&self) -> String {
        let lines = self.instructions.iter().enumerate().map(|(at, instruction)| format!("%{at} {instruction}"));
        format!("the program\n{}", Vec::from_iter(lines).join("; "))
    }
}

/// `Known`'s `==` takes 0 and -0 for equal, as the header does.
fn first_position(terms: &[Known], result: &Known) -> Allowed {
    let first = terms.iter().position(|term| term == result).expect("exact terms hold their minimum and maximum");
    Expected::exactly(first as f64).into()
}

//! How values are combined, as kernels/reduce.cl is told it.

use crate::kernels::source::{Source, instruction_name, type_name};
use opdock_sdk::compose::Combine;
use opdock_sdk::program::{Number, Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Positions {
    None,
    /// By the kernel, over the reduced dimensions.
    Counted,
    /// By input 1.
    Given,
}

#[derive(Clone, Copy)]
pub struct Reduction {
    pub combine: Combine,
    pub positions: Positions,
    /// How many dimensions are kept. They come first.
    pub kept: usize,
}

impl Reduction {
    pub fn variant(self) -> u32 {
        (self.combine as u32) << 2 | self.positions as u32
    }

    pub fn define(self, source: &mut Source, program: &Program) {
        let stores = program.instructions().skip(program.raw_instructions().len() - program.stores().len());
        let results = stores.map(|store| {
            let number = store.number();
            let types = [store.element, number.into()].map(type_name).join(", ");
            let operation = instruction_name(self.combine, number);
            format!("X({}, {types}, {operation}, {:#x}u) ", store.slot, self.identity(number))
        });
        source.define("EACH_RESULT(X)", String::from_iter(results));
        let extreme = if self.combine == Combine::Min { 1 } else { 2 };
        source.define("POSITIONS", if self.positions == Positions::None { 0 } else { extreme });
        source.define("GIVEN_POSITIONS", u8::from(self.positions == Positions::Given));
        source.append(include_str!("../../../kernels/reduce.cl"));
    }

    /// The bits of the value that changes no other.
    fn identity(self, number: Number) -> u64 {
        let value = match self.combine {
            Combine::Sum => 0.0,
            Combine::Product => 1.0,
            Combine::Min => f64::INFINITY,
            Combine::Max => f64::NEG_INFINITY,
        };
        // A cast to an integer saturates.
        match number {
            Number::F32 => (value as f32).to_bits().into(),
            Number::F64 => value.to_bits(),
            Number::I32 => (value as i32 as u32).into(),
            Number::I64 => value as i64 as u64,
            Number::Bool => (value > 0.0).into(),
        }
    }
}

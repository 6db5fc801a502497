//! One thread's registers, and the evaluation of a tile in them.

use super::lanes::Lanes;
use super::plan::{Plan, Step};
use crate::primitives::buffer::Buffer;
use crate::primitives::element::{Wide, with_wide};
use crate::primitives::tiling::{Matrix, Tile};
use crate::primitives::transfer;
use opdock_sdk::ops::opdock_map_args;
use opdock_sdk::program::{Element, Instruction, Opcode};
use opdock_sdk::{List, Output, Tensor};

/// A call's program and lists, in the simple form.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub plan: &'static Plan,
    pub inputs: &'a [&'a Tensor],
    pub outputs: &'a [&'a Output],
    integers: &'a [i64],
    reals: &'a [f64],
    counters: &'a [i64],
}

impl<'a> Operands<'a> {
    pub fn new(args: &opdock_map_args<'a>) -> Self {
        Self {
            plan: Plan::of(args.program),
            inputs: args.inputs.items(),
            outputs: args.outputs.items(),
            integers: args.integers.map_or(&[], List::items),
            reals: args.reals.map_or(&[], List::items),
            counters: args.counters.map_or(&[], List::items),
        }
    }

    /// The value of a scalar or a constant.
    fn uniform<T: Wide>(&self, instruction: &Instruction) -> T {
        let is_scalar = instruction.opcode == Opcode::Scalar;
        if instruction.number().is_float() {
            T::from_f64(if is_scalar { self.reals[instruction.slot] } else { instruction.real })
        } else {
            T::from_i64(if is_scalar { self.integers[instruction.slot] } else { instruction.integer })
        }
    }
}

pub struct Machine<'a> {
    operands: Operands<'a>,
    registers: Buffer,
    /// Where each value is for the current tile: in its register, or in a tensor that can stand in for that.
    places: Vec<*mut u8>,
    /// Has a bit for each input that is also an output, and so must be copied before the first result is written.
    overwritten: u32,
}

impl<'a> Machine<'a> {
    /// For tiles of up to `capacity` elements.
    pub fn new(operands: Operands<'a>, capacity: usize) -> Self {
        let plan = operands.plan;
        let registers = Buffer::new(plan.register_count, capacity * size_of::<i64>());
        let places = Vec::from_iter(plan.registers.iter().map(|&register| registers.slot(register)));
        for (value, instruction) in &plan.uniforms {
            with_wide!(instruction.number(), T => {
                let register = places[*value].cast::<T>();
                let uniform = operands.uniform::<T>(instruction);
                // SAFETY: a register has room for `capacity` values of any type.
                (0..capacity).for_each(|lane| unsafe { register.add(lane).write(uniform) });
            });
        }
        let is_output = |input: &Tensor| operands.outputs.iter().any(|it| it.address::<u8>() == input.address());
        let overwritten = operands.inputs.iter().rev().fold(0, |bits, input| bits << 1 | u32::from(is_output(input)));
        let machine = Self { operands, registers, places, overwritten };
        // SAFETY: the prologue reads only the uniforms and its own results.
        unsafe { machine.run(&plan.prologue, capacity) };
        machine
    }

    /// Computes what the program would store at `tile`. `stored` then says where that is.
    ///
    /// # Safety
    /// The tile lies in the call's shape, and is within the capacity.
    pub unsafe fn evaluate(&mut self, tile: &Tile) {
        let Operands { plan, inputs, outputs, counters, .. } = self.operands;
        // The loads are the first values.
        for (value, (load, input)) in plan.loads.iter().zip(inputs).enumerate() {
            let elements = tile.of(input);
            if self.overwritten >> value & 1 == 0 && is_like_register(load.element, &elements) {
                self.places[value] = elements.start;
            } else {
                self.places[value] = self.register(value);
                // SAFETY: the tile lies in the input, and fits a register.
                unsafe { transfer::load(load.element, elements, self.places[value]) };
            }
        }
        let ndim = outputs[0].shape().len();
        for &(value, slot) in &plan.counters {
            let counter = &counters[slot * (1 + ndim)..][..1 + ndim];
            // SAFETY: the tile fits a register.
            unsafe { transfer::count(tile.ramp(counter[0], &counter[1..]), self.places[value].cast()) };
        }
        // SAFETY: the loads, the counters and the prologue's values are in place.
        unsafe { self.run(&plan.body, tile.len()) };
    }

    /// Evaluates `tile`, and writes it to the outputs.
    ///
    /// # Safety
    /// As for `evaluate`. The outputs have the call's shape, and no other thread uses this tile of them.
    pub unsafe fn evaluate_and_store(&mut self, tile: &Tile) {
        let Operands { plan, outputs, .. } = self.operands;
        for (store, output) in plan.stores.iter().zip(outputs).filter(|(store, _)| plan.owns_value[store.slot]) {
            let (value, elements) = (store.operands[0], tile.of(output));
            let is_direct = is_like_register(store.element, &elements);
            self.places[value] = if is_direct { elements.start } else { self.register(value) };
        }
        // SAFETY: the tile is in the call's shape and the capacity, and so is any output that stands for a register.
        unsafe { self.evaluate(tile) };
        for (store, output) in plan.stores.iter().zip(outputs) {
            let (values, elements) = (self.stored(store.slot), tile.of(output));
            if values != elements.start {
                // SAFETY: the caller's promise. An input that is also an output was copied to a register.
                unsafe { transfer::store(store.element, values, elements) };
            }
        }
    }

    /// The last tile's widened values for an output, in row-major order. They may be part of an input.
    pub fn stored(&self, output: usize) -> *const u8 {
        self.places[self.operands.plan.stores[output].operands[0]]
    }

    fn register(&self, value: usize) -> *mut u8 {
        self.registers.slot(self.operands.plan.registers[value])
    }

    /// # Safety
    /// Each value that the steps read, but do not make, has `count` elements in its place.
    unsafe fn run(&self, steps: &[Step], count: usize) {
        for &Step { run, result, operands: [a, b, c] } in steps {
            let operands = [self.places[a].cast_const(), self.places[b], self.places[c]];
            // SAFETY: the plan chose the loop for these values' types, and keeps a result apart from its operands.
            run(unsafe { Lanes::new(self.places[result], operands, count) });
        }
    }
}

/// Whether the elements can stand in for a register. Bools never can, since a tensor's may be any byte.
fn is_like_register(element: Element, elements: &Matrix) -> bool {
    matches!(element, Element::F32 | Element::F64 | Element::I32 | Element::I64) && elements.is_dense()
}

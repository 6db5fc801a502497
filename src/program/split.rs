//! Splits a program into the single steps that `OPDOCK_KERNEL_SINGLE_STEPS` describes, with temporaries between them.

use super::table::create;
use opdock_sdk::Result;
use opdock_sdk::program::{Builder, Element, Instruction, Opcode, Program};

/// A tensor that a step reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Input(usize),
    Output(usize),
    Temporary(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Temporary {
    pub element: Element,
    /// Whether it depends only on scalars and constants, so that one element holds it.
    pub is_uniform: bool,
}

pub struct Step {
    pub program: &'static Program,
    pub inputs: Vec<Place>,
    pub output: Place,
    /// The scalar, constant or counter of the whole program that gives this step its numbers.
    pub source: Option<Instruction>,
}

/// No step reads an input once an output has been written, so an output may be an input.
#[derive(Default)]
pub struct Steps {
    pub steps: Vec<Step>,
    pub temporaries: Vec<Temporary>,
}

/// `instructions` are canonical.
pub fn split(instructions: &[Instruction]) -> Result<Steps> {
    let (body, stores) = instructions.split_at(instructions.partition_point(|it| it.opcode != Opcode::Store));
    let first_value = stores[0].operands[0];
    let is_first_direct = can_be_stored_directly(instructions, &stores[0]);
    let mut splitter = Splitter::default();
    for (position, instruction) in body.iter().enumerate() {
        let place = match instruction.opcode {
            Opcode::Load => Place::Input(instruction.slot),
            // It is computed below, when nothing else needs the inputs.
            _ if is_first_direct && position == first_value => Place::Output(0),
            _ => splitter.compute(instruction, None)?,
        };
        splitter.values.push(Located { place, element: instruction.element, widened: None });
    }
    for store in &stores[1..] {
        splitter.save_if_input(store.operands[0])?;
    }
    if is_first_direct {
        splitter.compute(&Instruction { element: stores[0].element, ..body[first_value] }, Some(Place::Output(0)))?;
    }
    for store in &stores[usize::from(is_first_direct)..] {
        splitter.convert(store.operands[0], store.element, Some(Place::Output(store.slot)))?;
    }
    Ok(share_temporaries(splitter.result))
}

/// Whether the step that computes a store's value can write it to the output, with no temporary.
fn can_be_stored_directly(instructions: &[Instruction], store: &Instruction) -> bool {
    let value = &instructions[store.operands[0]];
    let uses = instructions.iter().flat_map(Instruction::used_operands).filter(|&&used| used == store.operands[0]);
    let is_widening_cast = value.opcode == Opcode::Cast && value.element == store.number().into();
    uses.count() == 1 && value.opcode != Opcode::Load && (value.element == store.element || is_widening_cast)
}

/// Where the result of an instruction is, and its type there, which may be narrow.
#[derive(Clone, Copy)]
struct Located {
    place: Place,
    element: Element,
    /// Its copy in the widened type, once a step has needed that.
    widened: Option<Place>,
}

/// Gives each result a temporary of its own.
#[derive(Default)]
struct Splitter {
    values: Vec<Located>,
    result: Steps,
}

impl Splitter {
    /// Without an `output`, this and `convert` write to a new temporary. They give the place that they wrote.
    fn compute(&mut self, instruction: &Instruction, output: Option<Place>) -> Result<Place> {
        let builder = Builder::default();
        let mut inputs = Vec::new();
        let value = match instruction.opcode {
            Opcode::Cast => return self.convert(instruction.operands[0], instruction.element, output),
            // As a scalar, so that the kernel meets only so many programs.
            Opcode::Scalar | Opcode::Constant => builder.scalar(0, instruction.number()),
            Opcode::Counter => builder.counter(0),
            opcode => {
                let mut operands = Vec::new();
                for &position in instruction.used_operands() {
                    operands.push(builder.load(inputs.len(), self.values[position].element.widened()));
                    inputs.push(self.widened(position)?);
                }
                builder.apply(opcode, instruction.element, &operands)
            }
        };
        builder.store(0, instruction.element, value);
        let source = if inputs.is_empty() { Some(*instruction) } else { None };
        Ok(self.add(create(&builder.finish())?, inputs, source, output))
    }

    fn convert(&mut self, position: usize, to: Element, output: Option<Place>) -> Result<Place> {
        let Located { place, element, .. } = self.values[position];
        Ok(self.add(conversion(element, to)?, vec![place], None, output))
    }

    fn widened(&mut self, position: usize) -> Result<Place> {
        let Located { place, element, widened } = self.values[position];
        let wide = element.widened().into();
        let place = match widened {
            Some(copy) => copy,
            None if element == wide => place,
            None => self.convert(position, wide, None)?,
        };
        self.values[position].widened = Some(place);
        Ok(place)
    }

    /// Moves a value out of an input, which an earlier store may overwrite.
    fn save_if_input(&mut self, position: usize) -> Result {
        if let Located { place: Place::Input(_), element, .. } = self.values[position] {
            self.values[position].place = self.convert(position, element, None)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        program: &'static Program,
        inputs: Vec<Place>,
        source: Option<Instruction>,
        output: Option<Place>,
    ) -> Place {
        let Steps { steps, temporaries } = &mut self.result;
        let output = output.unwrap_or_else(|| {
            let is_uniform = |place: &Place| matches!(*place, Place::Temporary(it) if temporaries[it].is_uniform);
            let is_uniform = inputs.iter().all(is_uniform) && !program.opcodes().has(Opcode::Counter);
            let element = program.instructions().next_back().expect("a program ends with a store").element;
            temporaries.push(Temporary { element, is_uniform });
            Place::Temporary(temporaries.len() - 1)
        });
        steps.push(Step { program, inputs, output, source });
        output
    }
}

/// A load, a cast if the two widen to different types, and a store.
pub fn conversion(from: Element, to: Element) -> Result<&'static Program> {
    let builder = Builder::default();
    builder.store(0, to, builder.load(0, from));
    create(&builder.finish())
}

/// Reuses each temporary after its last reader. A step never writes one that it reads, since their shapes may differ.
fn share_temporaries(Steps { mut steps, temporaries: separate }: Steps) -> Steps {
    let mut last_use = vec![0; separate.len()];
    for (index, step) in steps.iter().enumerate() {
        for place in step.inputs.iter().chain([&step.output]) {
            if let Place::Temporary(temporary) = *place {
                last_use[temporary] = index;
            }
        }
    }
    let mut shared: Vec<Temporary> = Vec::new();
    let mut busy_until = Vec::new();
    let mut moved_to = vec![0; separate.len()];
    for (index, step) in steps.iter_mut().enumerate() {
        if let Place::Temporary(written) = step.output {
            let free = (0..shared.len()).find(|&it| shared[it] == separate[written] && busy_until[it] < index);
            moved_to[written] = free.unwrap_or_else(|| {
                shared.push(separate[written]);
                busy_until.push(0);
                shared.len() - 1
            });
            busy_until[moved_to[written]] = last_use[written];
        }
        for place in step.inputs.iter_mut().chain([&mut step.output]) {
            if let Place::Temporary(temporary) = place {
                *temporary = moved_to[*temporary];
            }
        }
    }
    Steps { steps, temporaries: shared }
}

#[cfg(test)]
mod tests {
    use super::*;
    use opdock_sdk::program::Number;

    fn steps_of(write: impl FnOnce(&Builder)) -> Steps {
        let builder = Builder::default();
        write(&builder);
        split(&Vec::from_iter(create(&builder.finish()).unwrap().instructions())).unwrap()
    }

    #[test]
    fn what_is_one_step_already_needs_no_temporary() {
        let programs: [fn(&Builder); 4] = [
            |it| it.store(0, Element::F32, it.load(0, Element::F32) + it.load(1, Element::F32)),
            |it| it.store(0, Element::BF16, it.load(0, Element::U8)),
            |it| it.store(0, Element::I32, it.scalar(0, Number::I32)),
            |it| it.store(0, Element::I64, it.counter(0)),
        ];
        for Steps { steps, temporaries } in programs.map(steps_of) {
            assert_eq!((steps.len(), temporaries.len()), (1, 0));
        }
    }

    #[test]
    fn a_long_chain_reuses_two_temporaries_and_one_element_for_its_constants() {
        let Steps { temporaries, .. } = steps_of(|builder| {
            let x = builder.load(0, Element::F32);
            builder.store(0, Element::F32, (1..100).fold(x, |sum, term| sum * x + term));
        });
        let varying = temporaries.iter().filter(|temporary| !temporary.is_uniform).count();
        assert_eq!((varying, temporaries.len()), (2, 3));
    }

    #[test]
    fn no_input_is_read_after_an_output_is_written() {
        let Steps { steps, .. } = steps_of(|builder| {
            let (a, b) = (builder.load(0, Element::F32), builder.load(1, Element::F32));
            for (slot, value) in [a + b, a, a * b].into_iter().enumerate() {
                builder.store(slot, Element::F32, value);
            }
        });
        let first_write = steps.iter().position(|step| matches!(step.output, Place::Output(_))).unwrap();
        let later_reads = Vec::from_iter(steps[first_write + 1..].iter().flat_map(|step| &step.inputs));
        assert!(matches!(later_reads[..], [Place::Temporary(_), Place::Temporary(_)]));
    }
}

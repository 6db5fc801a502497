//! Programs that nobody chose, over shapes that nobody chose. `--seed` draws others.

use super::data::{self, ELEMENTS};
use super::program_call::ProgramCall;
use crate::harness::{Placement, Requirement, Suite};
use fastrand::Rng;
use opdock_sdk::abi::OPDOCK_MAX_OUTPUTS;
use opdock_sdk::program::Opcode::{self, *};
use opdock_sdk::program::{Builder, Element, Expr, Number};

const INPUTS: usize = 4;
const STEPS: usize = 24;

const ON_NUMBERS: &[Opcode] = &[Add, Subtract, Multiply, Divide, Remainder, Negate, Abs, Minimum, Maximum];
const ON_FLOATS: &[Opcode] = &[Floor, Ceil, Trunc, Rint, Exp, Expm1, Sin, Cos, Tan, Tanh, Atan2, Erf, Erfc];
const ON_POSITIVE_FLOATS: &[Opcode] = &[Sqrt, Log, Log1p, Pow, Lgamma];
const ON_BITS: &[Opcode] = &[And, Or, Xor, Not];

pub fn add(suite: &mut Suite) {
    let placements = [Placement::Contiguous, Placement::Sliced, Placement::Transposed, Placement::Flipped];
    for (name, has_f64, count) in [("map/random_programs", false, 4), ("map/f64/random_programs", true, 1)] {
        suite.add(name, move |session| {
            for placement in placements.into_iter().take(count) {
                let trial = random_call(&mut session.random, has_f64).map();
                trial.citing(Requirement::Instructions).run(session, placement)?;
            }
            Ok(())
        });
    }
}

fn random_call(random: &mut Rng, has_f64: bool) -> ProgramCall {
    let shape = [random.i64(1..5), random.i64(2..6), random.i64(2..20)];
    let builder = Builder::default();
    let elements = Vec::from_iter(ELEMENTS.into_iter().filter(|&element| has_f64 || element != Element::F64));
    let mut writer = Writer { builder: &builder, random, elements, values: Vec::new(), unused: Vec::new() };
    let mut inputs = Vec::new();
    for slot in 0..INPUTS {
        let widest = if has_f64 { Element::F64 } else { Element::F32 };
        let element = if slot == 0 { widest } else { writer.element() };
        let own_shape = shape.map(|size| if slot > 0 && writer.random.u32(..4) == 0 { 1 } else { size });
        inputs.push(data::ordinary(writer.random, element.dtype(), &own_shape));
        writer.keep(builder.load(slot, element));
    }
    for leaf in [builder.scalar(0, Number::F32), builder.scalar(0, Number::I32), builder.counter(0)] {
        writer.keep(leaf);
    }
    (0..STEPS).for_each(|_| writer.step());
    writer.store();

    let mut call = ProgramCall::new(&builder, &shape, inputs);
    call.reals = vec![4.0 * random.f64() - 2.0];
    call.integers = vec![random.i64(-9..9)];
    call.counters = vec![(0..=shape.len()).map(|_| random.i64(-9..9)).collect()];
    call
}

struct Writer<'a> {
    builder: &'a Builder,
    random: &'a mut Rng,
    /// Those that the program may use.
    elements: Vec<Element>,
    values: Vec<Expr<'a>>,
    /// Steps prefer these, and the last of them are stored, so that little of the program is in vain.
    unused: Vec<Expr<'a>>,
}

impl<'a> Writer<'a> {
    fn keep(&mut self, value: Expr<'a>) {
        self.values.push(value);
        self.unused.push(value);
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())]
    }

    fn element(&mut self) -> Element {
        self.elements[self.random.usize(..self.elements.len())]
    }

    fn any_value(&mut self) -> Expr<'a> {
        if self.unused.len() > 4 {
            return self.unused.remove(self.random.usize(..self.unused.len()));
        }
        self.values[self.random.usize(..self.values.len())]
    }

    fn value_of(&mut self, number: Number) -> Expr<'a> {
        let of_type = Vec::from_iter(self.values.iter().copied().filter(|value| value.number() == number));
        if of_type.is_empty() || self.random.u32(..8) == 0 {
            return self.builder.constant(number, f64::from(self.random.i32(-12..12)) / 2.0);
        }
        self.pick(&of_type)
    }

    fn step(&mut self) {
        let a = self.any_value();
        let number = a.number();
        let (b, c) = (self.value_of(number), self.value_of(number));
        let builder = self.builder;
        let apply = |opcode: Opcode, a| builder.apply(opcode, number, &[a, b, c][..opcode.arity()]);
        let value = match (self.random.u32(..10), number) {
            (0, _) => a.cast(self.element()),
            (1, _) => self.value_of(Number::Bool).select(a, b),
            (2..7, Number::Bool) => {
                let then = self.any_value();
                a.select(then, self.value_of(then.number()))
            }
            (_, Number::Bool) => apply(self.pick(ON_BITS), a),
            (2, _) => builder.apply(self.pick(&[Less, LessEqual, Equal]), Number::Bool, &[a, b]),
            (3..7, _) => apply(self.pick(ON_NUMBERS), a),
            (7, Number::F32 | Number::F64) => apply(self.pick(ON_POSITIVE_FLOATS), a.abs()),
            (_, Number::F32 | Number::F64) => apply(self.pick(ON_FLOATS), a),
            (7, Number::I64) => apply(Philox, a),
            // Without the top bit of its exponent, it is finite.
            (7, Number::I32) => (a & !(1_i64 << 30)).bitcast(Number::F32),
            (8, _) => apply(self.pick(&[ShiftLeft, ShiftRight]), a),
            (_, _) => apply(self.pick(ON_BITS), a),
        };
        self.keep(value);
    }

    fn store(mut self) {
        for (slot, value) in std::mem::take(&mut self.unused).into_iter().rev().enumerate() {
            let narrow = self.element();
            let element = if narrow.widened() == value.number() { narrow } else { value.number().into() };
            if slot < OPDOCK_MAX_OUTPUTS as usize {
                self.builder.store(slot, element, value);
            }
        }
    }
}

#[test]
fn the_reference_pins_down_nearly_every_result() {
    use super::reference::{Known, each_position};
    let (mut narrow, mut all) = (0, 0);
    for seed in 0..40 {
        let call = random_call(&mut Rng::with_seed(seed), seed % 4 == 0);
        for values in each_position(&call.shape).take(20).map(|position| call.evaluate(&position)) {
            for store in call.stores() {
                all += 1;
                narrow += usize::from(match values[store.operands[0]] {
                    Known::Integer(_) => true,
                    Known::Between(low, high) => low == high || high - low < 1e-4 * high.abs(),
                    Known::Nan | Known::Nothing => false,
                });
            }
        }
    }
    assert!(narrow * 10 > all * 9, "{narrow} of {all}");
}

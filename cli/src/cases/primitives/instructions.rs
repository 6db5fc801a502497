//! Every instruction of `map` in every type, on the values at which kernels go wrong.

use super::data::{self, ELEMENTS, NUMBERS, any_magnitude, edges, special, varied, vector};
use super::program_call::ProgramCall;
use crate::client::DType;
use crate::harness::{Placement, RawArray, Requirement, Session, Stop, Suite, bits_of};
use fastrand::Rng;
use opdock_sdk::abi::OPDOCK_MAX_OUTPUTS;
use opdock_sdk::program::Opcode::{self, *};
use opdock_sdk::program::{Builder, Element, Number};

const MAX_OUTPUTS: usize = OPDOCK_MAX_OUTPUTS as usize;

/// Makes the calls of one case.
type Calls = Box<dyn Fn(&mut Rng) -> Vec<ProgramCall>>;

pub fn add(suite: &mut Suite) {
    for (name, calls) in all() {
        suite.add(name, move |session| {
            calls(&mut session.random).into_iter().try_for_each(|call| run(session, call, Requirement::Instructions))
        });
    }
    for number in [Number::F32, Number::F64] {
        suite.add(format!("map/{}/unfused", number.dtype()), move |session| {
            let call = unfused(&mut session.random, number);
            run(session, call, Requirement::Rounding)
        });
    }
    for number in NUMBERS {
        suite.add(format!("map/{}/scalars", number.dtype()), move |session| scalars(session, number));
    }
}

fn run(session: &Session, call: ProgramCall, requirement: Requirement) -> Result<(), Stop> {
    call.map().citing(requirement).run_all(session, [Placement::Contiguous])
}

fn all() -> Vec<(String, Calls)> {
    let mut cases: Vec<(String, Calls)> = Vec::new();
    for number in NUMBERS {
        let name = |case: &str| format!("map/{}/{case}", number.dtype());
        for (group, opcodes) in groups(number) {
            cases.push((name(group), Box::new(move |random| vec![each_opcode(random, number, opcodes)])));
        }
        cases.push((name("casts"), Box::new(move |random| casts(random, number))));
        cases.push((name("constants"), Box::new(move |_| vec![constants(number)])));
    }
    for (float, integer) in [(Number::F32, Number::I32), (Number::F64, Number::I64)] {
        let name = format!("map/{}/bitcast", float.dtype());
        cases.push((name, Box::new(move |random| vec![bitcasts(random, float, integer)])));
    }
    for element in ELEMENTS.into_iter().filter(|element| element.size() < 4) {
        let name = format!("map/{}/load_and_store", element.dtype());
        cases.push((name, Box::new(move |random| vec![load_and_store(random, element)])));
    }
    cases
}

/// Each group is one program, with an output for each opcode.
fn groups(number: Number) -> Vec<(&'static str, &'static [Opcode])> {
    let arithmetic: (_, &[_]) = ("arithmetic", &[Add, Subtract, Multiply, Divide, Remainder, Negate, Abs]);
    let comparisons: (_, &[_]) = ("comparisons", &[Less, LessEqual, Equal, Select, Minimum, Maximum]);
    match number {
        Number::Bool => vec![("logic", &[And, Or, Xor, Not, Equal, Select])],
        Number::I32 => vec![arithmetic, comparisons, ("bits", &[And, Or, Xor, Not, ShiftLeft, ShiftRight])],
        Number::I64 => vec![arithmetic, comparisons, ("bits", &[And, Or, Xor, Not, ShiftLeft, ShiftRight, Philox])],
        Number::F32 | Number::F64 => vec![
            arithmetic,
            comparisons,
            ("whole_numbers", &[Floor, Ceil, Trunc, Rint]),
            ("exponentials", &[Sqrt, Exp, Log, Expm1, Log1p, Tanh, Pow]),
            ("trigonometry", &[Sin, Cos, Tan, Atan2]),
            ("special_functions", &[Erf, Erfc, Lgamma]),
        ],
    }
}

/// On every pair of special values, on each edge, and on values of any magnitude.
fn each_opcode(random: &mut Rng, number: Number, opcodes: &[Opcode]) -> ProgramCall {
    let special = special(number);
    let (mut a, mut b): (Vec<_>, Vec<_>) = special.iter().flat_map(|&a| special.iter().map(move |&b| (a, b))).unzip();
    a.extend(edges(number));
    a.extend((0..600).map(|_| any_magnitude(random, number)));
    b.resize_with(a.len(), || any_magnitude(random, number));
    let shape = [a.len() as i64];
    let c = data::ordinary(random, number.dtype(), &shape);
    let conditions = data::ordinary(random, DType::Bool, &shape);
    let inputs = [vector(number.dtype(), a), vector(number.dtype(), b), c, conditions];

    let builder = Builder::default();
    let [a, b, c] = [0, 1, 2].map(|slot| builder.load(slot, number));
    let condition = builder.load(3, Number::Bool);
    for (slot, &opcode) in opcodes.iter().enumerate() {
        let result = if matches!(opcode, Less | LessEqual | Equal) { Number::Bool } else { number };
        let operands = if opcode == Select { [condition, a, b] } else { [a, b, c] };
        builder.store(slot, result, builder.apply(opcode, result, &operands[..opcode.arity()]));
    }
    ProgramCall::new(&builder, &shape, inputs)
}

/// To every other type, stored widened so that the cast and not the store must narrow. All that needs f64 is with f64.
fn casts(random: &mut Rng, number: Number) -> Vec<ProgramCall> {
    let mut pairs = Vec::from_iter(ELEMENTS.into_iter().map(|to| (number, to)).filter(|(_, to)| *to != Element::F64));
    if number == Number::F64 {
        pairs.extend(NUMBERS.map(|from| (from, Element::F64)));
    }
    pairs.retain(|&(from, to)| to != from.into());
    let program = |pairs: &[(Number, Element)]| {
        let builder = Builder::default();
        let mut inputs = Vec::new();
        for (slot, &(from, to)) in pairs.iter().enumerate() {
            if slot == 0 || from != pairs[slot - 1].0 {
                inputs.push(varied(random, from));
            }
            builder.store(slot, to.widened(), builder.load(inputs.len() - 1, from).cast(to));
        }
        of_vectors(&builder, inputs)
    };
    pairs.chunks(MAX_OUTPUTS).map(program).collect()
}

/// Repeats each input up to the length of the longest.
fn of_vectors(builder: &Builder, inputs: Vec<RawArray>) -> ProgramCall {
    let shape = [inputs.iter().map(|input| input.shape[0]).max().unwrap_or(1)];
    let repeated = |input: RawArray| RawArray::from_fn(input.dtype, &shape, |at| input.bits[at % input.bits.len()]);
    ProgramCall::new(builder, &shape, Vec::from_iter(inputs.into_iter().map(repeated)))
}

/// Those that are hard to spell in source code. The program has no input.
fn constants(number: Number) -> ProgramCall {
    let builder = Builder::default();
    let reals = |least, most| [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 1.0 / 3.0, 2.0, least, most];
    let values = match number {
        Number::Bool => [0, 1].map(|it: i64| builder.constant(number, it)).to_vec(),
        Number::I32 => [i32::MIN, i32::MAX, -1].map(|it| builder.constant(number, i64::from(it))).to_vec(),
        Number::I64 => [i64::MIN, i64::MAX, -1, 1 << 31, (1 << 53) + 1].map(|it| builder.constant(number, it)).to_vec(),
        Number::F32 => reals(f32::MIN_POSITIVE.into(), f32::MAX.into()).map(|it| builder.constant(number, it)).to_vec(),
        Number::F64 => reals(f64::MIN_POSITIVE, f64::MAX).map(|it| builder.constant(number, it)).to_vec(),
    };
    values.into_iter().enumerate().for_each(|(slot, value)| builder.store(slot, number, value));
    ProgramCall::new(&builder, &[19], [])
}

fn bitcasts(random: &mut Rng, float: Number, integer: Number) -> ProgramCall {
    let builder = Builder::default();
    builder.store(0, integer, builder.load(0, float).bitcast(integer));
    builder.store(1, float, builder.load(1, integer).bitcast(float));
    let floats = varied(random, float);
    let integers = RawArray { dtype: integer.dtype(), ..varied(random, float) };
    of_vectors(&builder, vec![floats, integers])
}

/// Widens bit patterns from the whole of a narrow type, and narrows values of the wide one.
fn load_and_store(random: &mut Rng, element: Element) -> ProgramCall {
    let number = element.widened();
    let builder = Builder::default();
    builder.store(0, number, builder.load(0, element));
    builder.store(1, element, builder.load(1, number));
    let low_and_high_bytes = (0..256).flat_map(|byte| [byte, byte << 8, byte << 8 | 0x80, byte << 8 | 0xff]);
    let mut wide = varied(random, number).bits;
    if number == Number::F32 {
        // Rounding the bits of these NaNs gives an infinity and a zero.
        wide.extend([0x7f80_0001, 0x7fff_ffff]);
    }
    of_vectors(&builder, vec![vector(element.dtype(), low_and_high_bytes.collect()), vector(number.dtype(), wide)])
}

/// Expressions that a compiler's fast mathematics would fuse, reorder or simplify.
fn unfused(random: &mut Rng, number: Number) -> ProgramCall {
    let builder = Builder::default();
    let [a, b, product, x] = [0, 1, 2, 3].map(|slot| builder.load(slot, number));
    let results = [a * b - product, product - a * b, (a + 1e7) - 1e7, a * b * x, x * 0.0, x + 0.0];
    results.into_iter().enumerate().for_each(|(slot, value)| builder.store(slot, number, value));
    builder.store(results.len(), Number::Bool, x.equal(x));

    let dtype = number.dtype();
    let x = varied(random, number);
    let [a, b] = [(); 2].map(|()| data::ordinary(random, dtype, &x.shape));
    let value = |bits: u64| dtype.decode(&bits.to_le_bytes()).expect("floats have values");
    let product = RawArray::from_fn(dtype, &x.shape, |at| bits_of(dtype, value(a.bits[at]) * value(b.bits[at])));
    of_vectors(&builder, vec![a, b, product, x])
}

/// Calls one program with one value after another. The lists hold f64 and i64, whatever the scalars' type.
fn scalars(session: &mut Session, number: Number) -> Result<(), Stop> {
    let builder = Builder::default();
    (0..2).for_each(|slot| builder.store(slot, number, builder.scalar(slot, number)));
    let program = ProgramCall::new(&builder, &[19], []);
    let values = special(if number.is_float() { Number::F64 } else { Number::I64 });
    for (earlier_calls, pair) in values.rchunks_exact(2).chain(values.chunks_exact(2)).enumerate() {
        let mut call = program.clone();
        if number.is_float() {
            call.reals = pair.iter().map(|&bits| f64::from_bits(bits)).collect();
        } else {
            call.integers = pair.iter().map(|&bits| bits as i64).collect();
        }
        let outcome = call.map().citing(Requirement::Instructions).run(session, Placement::Contiguous);
        match outcome {
            Err(failure) if earlier_calls > 0 => {
                return Err(failure.requirement.blame("after calls with other scalars", failure).into());
            }
            outcome => outcome?,
        };
    }
    Ok(())
}

#[test]
fn every_opcode_is_tried_in_every_type_that_the_library_accepts() {
    use crate::client::{Op, Value};
    use std::collections::HashSet;
    let mut tried = HashSet::new();
    for call in all().iter().flat_map(|(_, calls)| calls(&mut Rng::with_seed(0))) {
        for instruction in call.instructions.iter().filter(|instruction| instruction.opcode.arity() > 0) {
            let last_operand = call.instructions[*instruction.used_operands().last().unwrap()];
            tried.insert((instruction.opcode, last_operand.number().dtype(), instruction.dtype()));
        }
    }
    let map = Op::find("map").unwrap();
    for &opcode in Opcode::ALL.iter().filter(|opcode| opcode.arity() > 0 && **opcode != Store) {
        for (from, to) in NUMBERS.into_iter().flat_map(|from| ELEMENTS.map(|to| (from, to))) {
            let builder = Builder::default();
            let (condition, value) = (builder.load(0, Number::Bool), builder.load(1, from));
            let operands = [if opcode == Select { condition } else { value }, value, value];
            builder.store(0, to, builder.apply(opcode, to, &operands[..opcode.arity()]));
            let is_valid = map.prepare(&[("program", Value::Program(builder.finish()))]).is_ok();
            if is_valid && !(opcode == Cast && to == from.into()) {
                assert!(tried.contains(&(opcode, from.dtype(), to.dtype())), "{opcode:?} from {from:?} to {to:?}");
            }
        }
    }
}

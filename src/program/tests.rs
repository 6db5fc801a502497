//! The rules of `validate` one by one, and what `create` keeps of any valid program.

use super::table::{create, create_within};
use crate::runtime::strategies::seeded;
use opdock_sdk::DType;
use opdock_sdk::abi::*;
use opdock_sdk::program::Element::{self, *};
use opdock_sdk::program::Opcode::{self, *};
use opdock_sdk::program::{Instruction, Program};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

type Raw = opdock_instruction;

fn step(opcode: Opcode, element: Element, operands: &[i32]) -> Raw {
    let mut raw = Instruction::new(opcode, element).raw();
    raw.operands[..operands.len()].copy_from_slice(operands);
    raw
}

fn in_slot(opcode: Opcode, element: Element, slot: i64) -> Raw {
    Raw { slot: slot as i32, ..step(opcode, element, &[]) }
}

/// %0 is f32, %1 is i32, %2 is bool and %3 is i64.
fn loads() -> Vec<Raw> {
    [F32, I32, Bool, I64].into_iter().zip(0..).map(|(element, slot)| in_slot(Load, element, slot)).collect()
}

/// The loads, a store of %0 as %4, and then `rest`.
fn after_prelude(rest: &[Raw]) -> Vec<Raw> {
    [&loads()[..], &[in_slot(Store, F32, 0)], rest].concat()
}

#[track_caller]
fn refusal(raw: &[Raw]) -> String {
    let error = create(raw).err().expect("the program is malformed");
    assert_eq!(error.status(), OPDOCK_INVALID_ARGUMENT);
    error.to_string()
}

#[test]
fn each_rule_names_the_instruction_and_the_cause() {
    let negate = step(Negate, F32, &[0]);
    let constant = |element, integer, real| Raw { integer, real, ..step(Constant, element, &[]) };
    for (bad, cause) in [
        (Raw { opcode: 0, ..negate }, "unknown opcode 0"),
        (Raw { opcode: Opcode::ALL.len() as i32 + 1, ..negate }, "unknown opcode"),
        (Raw { dtype: DType::new(OPDOCK_DTYPE_COMPLEX, 64).raw(), ..negate }, "complex64 is not an element type"),
        (step(Negate, F32, &[-1]), "is negative"),
        (in_slot(Load, F32, -1), "is negative"),
        (step(Negate, F32, &[5]), "%5 is not before it"),
        (step(Negate, F32, &[i32::MAX]), "is not before it"),
        (step(Negate, F32, &[4]), "%4 is a store"),
        (step(Negate, F32, &[0, 1]), "operands past the first 1 must be 0"),
        (Raw { slot: 1, ..negate }, "`slot` must be 0"),
        (Raw { integer: 1, ..negate }, "`integer` must be 0"),
        (Raw { real: -0.0, ..negate }, "`real` must be 0"),
        (constant(F32, 1, 0.0), "`integer` must be 0"),
        (constant(I32, 0, 1.0), "`real` must be 0"),
        (constant(F32, 0, 0.1), "f32 cannot hold the constant exactly"),
        (constant(I32, 1 << 31, 0.0), "i32 cannot hold"),
        (constant(Bool, 2, 0.0), "bool cannot hold"),
        (step(Negate, F16, &[0]), "only a load, a store or a cast may name f16; compute in f32"),
        (in_slot(Scalar, U8, 0), "may name u8; compute in i32"),
        (Raw { slot: 1, ..step(Store, F16, &[1]) }, "a value of its widened type; its operands are (i32)"),
        (in_slot(Store, F32, 0), "output 0 is stored twice"),
        (in_slot(Load, F16, 0), "input 0 was f32 before"),
        (in_slot(Counter, I32, 0), "the type i64"),
        (step(Bitcast, I64, &[0]), "f32 and i32, or f64 and i64"),
        (step(Add, F32, &[0, 1]), "floats or integers of its own type; its operands are (f32, i32)"),
        (step(Add, Bool, &[2, 2]), "floats or integers"),
        (step(Less, Bool, &[2, 2]), "two floats or integers of one type"),
        (step(Less, F32, &[0, 0]), "and the type bool"),
        (step(Equal, Bool, &[1, 3]), "two values of one type"),
        (step(Select, F32, &[1, 0, 0]), "a bool, and two values"),
        (step(Select, F32, &[2, 0, 1]), "a bool, and two values"),
        (step(Xor, F32, &[0, 0]), "integers or bools"),
        (step(ShiftLeft, I64, &[3, 1]), "integers of its own type"),
        (step(ShiftRight, Bool, &[2, 2]), "integers of its own type"),
        (step(Exp, I32, &[1]), "floats of its own type"),
        (step(Philox, I32, &[1, 1, 1]), "three i64"),
    ] {
        let message = refusal(&after_prelude(&[bad]));
        assert!(message.starts_with("instruction 5") && message.contains(cause), "{message}");
    }
    assert_eq!(refusal(&loads()), "the program stores nothing");
    assert_eq!(refusal(&after_prelude(&[in_slot(Scalar, F64, 2)])), "the program uses real 2, but not 0");
    assert_eq!(refusal(&after_prelude(&[in_slot(Store, F32, 2)])), "the program uses output 2, but not 1");
}

#[test]
fn each_limit_is_reached_and_not_passed() {
    for (opcode, element, first, limit, items) in [
        (Load, F32, 4, OPDOCK_MAX_INPUTS, "inputs"),
        (Store, F32, 1, OPDOCK_MAX_OUTPUTS, "outputs"),
        (Scalar, I32, 0, OPDOCK_MAX_SCALARS, "integers"),
        (Scalar, F32, 0, OPDOCK_MAX_SCALARS, "reals"),
        (Counter, I64, 0, OPDOCK_MAX_COUNTERS, "counters"),
    ] {
        let up_to = |end| after_prelude(&Vec::from_iter((first..end).map(|slot| in_slot(opcode, element, slot))));
        assert_eq!(create(&up_to(limit)).unwrap().raw().count, 5 + limit - first);
        assert!(refusal(&up_to(limit + 1)).ends_with(&format!("at most {limit} {items}")));
    }
    let chain = |count: i32| {
        let negations = (0..count - 2).map(|last| step(Negate, F32, &[last]));
        [vec![in_slot(Load, F32, 0)], negations.collect(), vec![step(Store, F32, &[count - 2])]].concat()
    };
    let most = OPDOCK_MAX_INSTRUCTIONS as i32;
    assert_eq!(create(&chain(most)).unwrap().raw().count, OPDOCK_MAX_INSTRUCTIONS);
    assert!(refusal(&chain(most + 1)).contains("1 to 4096 instructions, got 4097"));
    assert!(refusal(&[]).contains("got 0"));
}

#[test]
fn constants_with_other_bits_stay_apart() {
    let storing = |real| [Raw { real, ..step(Constant, F64, &[]) }, step(Store, F64, &[0])];
    let ids = [0.0, -0.0, f64::NAN, f64::NAN].map(|real| create(&storing(real)).unwrap().id());
    assert!(ids[0] != ids[1] && ids[1] != ids[2] && ids[2] == ids[3]);
}

/// Keeps those of some guessed instructions that leave the program valid. Loads and stores come anywhere.
fn valid_program() -> impl Strategy<Value = Vec<Raw>> {
    let likely = [Load, Store, Store, Scalar, Constant, Counter, Cast, Add, Add, Negate];
    let opcode = prop_oneof![select(likely.to_vec()), select(Opcode::ALL)];
    let guess = (opcode, select(vec![F32, F32, F32, I32, Bool, I64, BF16, F64]), any::<[u8; 3]>(), 0..3);
    vec(guess, 0..100).prop_map(|guesses| {
        let mut program = after_prelude(&[]);
        for (opcode, element, operands, number) in guesses {
            let operands = operands.map(|operand| i32::from(operand) % program.len() as i32);
            let mut raw = step(opcode, element, &operands[..opcode.arity()]);
            match opcode {
                Load | Store | Scalar | Counter => raw.slot = number,
                Constant if element.widened().is_float() => raw.real = number.into(),
                Constant => raw.integer = number.into(),
                _ => {}
            }
            program.push(raw);
            if super::validate::validate(&program).is_err() {
                program.pop();
            }
        }
        program
    })
}

/// For each instruction, a hash of the whole expression that it computes.
fn expressions(raw: &[Raw]) -> Vec<u64> {
    let mut hashes = Vec::new();
    for instruction in raw.iter().map(|raw| Instruction::decode(raw).unwrap()) {
        let mut hasher = DefaultHasher::new();
        let Instruction { opcode, slot, integer, real, .. } = instruction;
        (opcode, instruction.dtype(), slot, integer, real.to_bits()).hash(&mut hasher);
        instruction.used_operands().iter().for_each(|&operand| hasher.write_u64(hashes[operand]));
        hashes.push(hasher.finish());
    }
    hashes
}

/// The expressions that a caller depends on: what is stored, and the slots that a call must fill.
fn meaning(raw: &[Raw]) -> HashSet<u64> {
    let has_slot = |raw: &Raw| matches!(Opcode::new(raw.opcode), Some(Load | Store | Scalar | Counter));
    raw.iter().zip(expressions(raw)).filter(|(raw, _)| has_slot(raw)).map(|(_, hash)| hash).collect()
}

fn slots(program: &Program, opcode: Opcode) -> Vec<(usize, usize)> {
    let with_opcode = program.instructions().enumerate().filter(|(_, instruction)| instruction.opcode == opcode);
    with_opcode.map(|(position, instruction)| (position, instruction.slot)).collect()
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn the_canonical_form_means_the_same_with_nothing_twice_or_in_vain(raw in valid_program()) {
        let program = create(&raw).unwrap();
        let kept = program.raw_instructions();
        prop_assert_eq!(meaning(kept), meaning(&raw));
        prop_assert_eq!(HashSet::<_>::from_iter(expressions(kept)).len(), kept.len());
        let used = HashSet::<_>::from_iter(program.instructions().flat_map(|it| it.used_operands().to_vec()));
        for (position, hash) in expressions(kept).into_iter().enumerate() {
            prop_assert!(used.contains(&position) || meaning(kept).contains(&hash), "%{} of {}", position, program);
        }
        prop_assert!(super::validate::validate(kept).is_ok());
    }

    #[test]
    fn loads_come_first_and_stores_last_and_the_summary_is_true(raw in valid_program()) {
        let program = create(&raw).unwrap();
        let opdock_program { count, inputs, outputs, integers, reals, counters, .. } = *program.raw();
        let in_order = |first: i64, count: i64| Vec::from_iter((0..count as usize).map(|at| (first as usize + at, at)));
        prop_assert_eq!(slots(program, Load), in_order(0, inputs));
        prop_assert_eq!(slots(program, Store), in_order(count - outputs, outputs));
        prop_assert_eq!(slots(program, Scalar).len() as i64, integers + reals);
        prop_assert_eq!(slots(program, Counter).len() as i64, counters);
        for &opcode in Opcode::ALL {
            prop_assert_eq!(program.opcodes().has(opcode), !slots(program, opcode).is_empty());
        }
        prop_assert_eq!(program.uses_f64(), program.instructions().any(|instruction| instruction.element == F64));
    }

    #[test]
    fn other_spellings_share_an_id_and_other_meanings_do_not(raw in valid_program(), other in valid_program()) {
        let program = create(&raw).unwrap();
        let with_waste = [&raw[..], &[raw[0], step(Exp, F32, &[0])]].concat();
        for spelling in [&raw[..], program.raw_instructions(), &with_waste] {
            prop_assert_eq!(create(spelling).unwrap().id(), program.id());
        }
        prop_assert!(meaning(&other) == meaning(&raw) || create(&other).unwrap().id() != program.id());
    }
}

#[test]
fn past_a_limit_only_new_programs_are_refused() {
    let raw = [Raw { integer: 0x5eed_1234, ..step(Constant, I64, &[]) }, step(Store, I64, &[0])];
    assert_eq!(create_within(&raw, 1).err().unwrap().status(), OPDOCK_OUT_OF_MEMORY);
    assert_eq!(create(&raw).unwrap().id(), create_within(&raw, 1).unwrap().id());
}

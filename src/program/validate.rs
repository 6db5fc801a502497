//! Checks a caller's instructions, and says what is wrong with the first bad one.

use opdock_sdk::abi::*;
use opdock_sdk::program::{Element, Instruction, Number, Opcode};
use opdock_sdk::{DType, Error, Result, ensure};

/// One of the lists of a call, which instructions name by `slot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bank {
    Inputs,
    Outputs,
    Integers,
    Reals,
    Counters,
}

impl Bank {
    const ALL: [Self; 5] = [Self::Inputs, Self::Outputs, Self::Integers, Self::Reals, Self::Counters];

    /// `None` if the instruction has no slot.
    pub fn of(instruction: &Instruction) -> Option<Self> {
        match instruction.opcode {
            Opcode::Load => Some(Self::Inputs),
            Opcode::Store => Some(Self::Outputs),
            Opcode::Scalar if instruction.number().is_float() => Some(Self::Reals),
            Opcode::Scalar => Some(Self::Integers),
            Opcode::Counter => Some(Self::Counters),
            _ => None,
        }
    }

    fn item_and_limit(self) -> (&'static str, i64) {
        match self {
            Self::Inputs => ("input", OPDOCK_MAX_INPUTS),
            Self::Outputs => ("output", OPDOCK_MAX_OUTPUTS),
            Self::Integers => ("integer", OPDOCK_MAX_SCALARS),
            Self::Reals => ("real", OPDOCK_MAX_SCALARS),
            Self::Counters => ("counter", OPDOCK_MAX_COUNTERS),
        }
    }
}

/// The type with which each slot of each bank has been used.
#[derive(Default)]
struct SlotTypes([Vec<Option<Element>>; Bank::ALL.len()]);

impl SlotTypes {
    fn add(&mut self, instruction: &Instruction) -> Result {
        let slot = instruction.slot;
        let Some(bank) = Bank::of(instruction) else {
            ensure!(slot == 0, "it has no slot, so `slot` must be 0");
            return Ok(());
        };
        let (item, limit) = bank.item_and_limit();
        ensure!(slot < limit as usize, "a program has at most {limit} {item}s");
        let slots = &mut self.0[bank as usize];
        slots.resize(slots.len().max(slot + 1), None);
        if let Some(earlier) = slots[slot].replace(instruction.element) {
            ensure!(bank != Bank::Outputs, "output {slot} is stored twice");
            ensure!(earlier == instruction.element, "{item} {slot} was {} before", earlier.dtype());
        }
        Ok(())
    }

    fn check_complete(&self) -> Result {
        ensure!(!self.0[Bank::Outputs as usize].is_empty(), "the program stores nothing");
        for (bank, slots) in Bank::ALL.iter().zip(&self.0) {
            if let Some(gap) = slots.iter().position(Option::is_none) {
                let (item, _) = bank.item_and_limit();
                return Err(Error::invalid(format!("the program uses {item} {}, but not {gap}", slots.len() - 1)));
            }
        }
        Ok(())
    }
}

pub fn check_length(count: i64) -> Result {
    let most = OPDOCK_MAX_INSTRUCTIONS;
    ensure!((1..=most).contains(&count), "a program has 1 to {most} instructions, got {count}");
    Ok(())
}

pub fn validate(raw: &[opdock_instruction]) -> Result<Vec<Instruction>> {
    let mut instructions = Vec::with_capacity(raw.len());
    let mut slots = SlotTypes::default();
    for (position, raw) in raw.iter().enumerate() {
        let instruction = decode(raw).map_err(|error| error.context(format_args!("instruction {position}")))?;
        let checked = check(&instruction, &instructions).and_then(|()| slots.add(&instruction));
        checked.map_err(|error| error.context(format_args!("instruction {position} ({instruction})")))?;
        instructions.push(instruction);
    }
    slots.check_complete()?;
    Ok(instructions)
}

fn decode(raw: &opdock_instruction) -> Result<Instruction> {
    ensure!(Opcode::new(raw.opcode).is_some(), "unknown opcode {}", raw.opcode);
    let dtype = DType::from(raw.dtype);
    ensure!(Element::new(dtype).is_some(), "{dtype} is not an element type");
    Instruction::decode(raw).ok_or_else(|| Error::invalid("an operand or the slot is negative"))
}

fn check(instruction: &Instruction, earlier: &[Instruction]) -> Result {
    let arity = instruction.opcode.arity();
    ensure!(instruction.operands[arity..].iter().all(|&it| it == 0), "its operands past the first {arity} must be 0");
    let mut operands = Vec::new();
    for &position in instruction.used_operands() {
        let operand = earlier.get(position).ok_or_else(|| Error::invalid(format!("%{position} is not before it")))?;
        ensure!(operand.opcode != Opcode::Store, "%{position} is a store, which has no value");
        operands.push(operand.number());
    }
    check_immediates(instruction)?;
    check_types(instruction, &operands)
}

fn check_immediates(instruction: &Instruction) -> Result {
    let Instruction { integer, real, .. } = *instruction;
    let is_constant = instruction.opcode == Opcode::Constant;
    let number = instruction.number();
    ensure!(integer == 0 || (is_constant && !number.is_float()), "`integer` must be 0");
    ensure!(real.to_bits() == 0 || (is_constant && number.is_float()), "`real` must be 0");
    let is_exact = match number {
        Number::F32 => real.is_nan() || f64::from(real as f32) == real,
        Number::I32 => i32::try_from(integer).is_ok(),
        Number::Bool => integer == 0 || integer == 1,
        Number::F64 | Number::I64 => true,
    };
    ensure!(is_exact, "{} cannot hold the constant exactly", number.dtype());
    Ok(())
}

fn check_types(instruction: &Instruction, operands: &[Number]) -> Result {
    use Number::*;
    use Opcode::*;
    let result = instruction.number();
    let is_narrow = instruction.element != result.into();
    ensure!(
        !is_narrow || matches!(instruction.opcode, Load | Store | Cast),
        "only a load, a store or a cast may name {}; compute in {}",
        instruction.dtype(),
        result.dtype()
    );
    let uniform = operands.iter().all(|&operand| operand == result);
    let (holds, rule) = match instruction.opcode {
        Load | Scalar | Constant | Cast => return Ok(()),
        Store => (uniform, "a value of its widened type"),
        Counter => (result == I64, "the type i64"),
        Bitcast => {
            let is_pair = matches!((operands[0], result), (F32, I32) | (I32, F32) | (F64, I64) | (I64, F64));
            (is_pair, "f32 and i32, or f64 and i64")
        }
        Add | Subtract | Multiply | Divide | Remainder | Negate | Abs | Minimum | Maximum => {
            (uniform && result != Bool, "floats or integers of its own type")
        }
        Less | LessEqual => {
            let is_ordered = operands[0] == operands[1] && operands[0] != Bool;
            (is_ordered && result == Bool, "two floats or integers of one type, and the type bool")
        }
        Equal => (operands[0] == operands[1] && result == Bool, "two values of one type, and the type bool"),
        Select => (operands == [Bool, result, result], "a bool, and two values of its own type"),
        And | Or | Xor | Not => (uniform && !result.is_float(), "integers or bools of its own type"),
        ShiftLeft | ShiftRight => (uniform && result.is_integer(), "integers of its own type"),
        Floor | Ceil | Trunc | Rint | Sqrt | Exp | Expm1 | Log | Log1p | Pow | Sin | Cos | Tan | Tanh | Atan2 | Erf
        | Erfc | Lgamma => (uniform && result.is_float(), "floats of its own type"),
        Philox => (uniform && result == I64, "three i64, and the type i64"),
    };
    let given = || Vec::from_iter(operands.iter().map(|operand| operand.dtype().to_string())).join(", ");
    ensure!(holds, "it needs {rule}; its operands are ({})", given());
    Ok(())
}

//! Writes a program as ordinary expressions. The library checks the types when the program is made.

use super::instruction::{Element, Instruction, Number, Opcode};
use crate::abi::opdock_instruction;
use std::cell::RefCell;
use std::ops;

/// A program that is being written. Each operation on one of its `Expr`s appends an instruction.
///
/// ```
/// # use opdock_sdk::program::{Builder, Element};
/// let builder = Builder::default();
/// let x = builder.load(0, Element::BF16);
/// builder.store(0, Element::BF16, x / ((-x).exp() + 1.0));
/// assert_eq!(builder.finish().len(), 7);
/// ```
#[derive(Default)]
pub struct Builder(RefCell<Vec<opdock_instruction>>);

/// The value of one instruction.
#[derive(Clone, Copy)]
pub struct Expr<'a> {
    builder: &'a Builder,
    position: usize,
    number: Number,
}

impl Builder {
    pub fn push(&self, instruction: Instruction) -> Expr<'_> {
        let mut instructions = self.0.borrow_mut();
        instructions.push(instruction.raw());
        Expr { builder: self, position: instructions.len() - 1, number: instruction.number() }
    }

    pub fn apply(&self, opcode: Opcode, result: impl Into<Element>, operands: &[Expr]) -> Expr<'_> {
        let mut instruction = Instruction::new(opcode, result);
        for (position, operand) in instruction.operands.iter_mut().zip(operands) {
            *position = operand.position;
        }
        self.push(instruction)
    }

    pub fn load(&self, slot: usize, element: impl Into<Element>) -> Expr<'_> {
        self.push(Instruction { slot, ..Instruction::new(Opcode::Load, element) })
    }

    /// Writes `value` to an output, after a cast if it is not of the widened type.
    pub fn store(&self, slot: usize, element: impl Into<Element>, value: Expr) {
        let store = Instruction::new(Opcode::Store, element);
        self.push(Instruction { slot, operands: [value.cast(store.number()).position, 0, 0], ..store });
    }

    pub fn scalar(&self, slot: usize, number: Number) -> Expr<'_> {
        self.push(Instruction { slot, ..Instruction::new(Opcode::Scalar, number) })
    }

    pub fn counter(&self, slot: usize) -> Expr<'_> {
        self.push(Instruction { slot, ..Instruction::new(Opcode::Counter, Number::I64) })
    }

    /// A constant, which is an `f64` or an `i64` converted to `number`.
    pub fn constant<'a>(&'a self, number: Number, value: impl Operand<'a>) -> Expr<'a> {
        value.in_program(self, number)
    }

    /// Gives the instructions, and leaves the builder empty.
    pub fn finish(&self) -> Vec<opdock_instruction> {
        self.0.take()
    }
}

/// An expression, or a number that becomes a constant of the other operand's type.
pub trait Operand<'a> {
    fn in_program(self, builder: &'a Builder, number: Number) -> Expr<'a>;
}

impl<'a> Operand<'a> for Expr<'a> {
    fn in_program(self, _: &'a Builder, _: Number) -> Expr<'a> {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn in_program(self, builder: &'a Builder, number: Number) -> Expr<'a> {
        let real = match number {
            Number::F64 => self,
            Number::F32 => (self as f32).into(),
            Number::I64 | Number::I32 | Number::Bool => return (self as i64).in_program(builder, number),
        };
        builder.push(Instruction { real, ..Instruction::new(Opcode::Constant, number) })
    }
}

impl<'a> Operand<'a> for i64 {
    fn in_program(self, builder: &'a Builder, number: Number) -> Expr<'a> {
        let integer = match number {
            Number::I64 => self,
            Number::I32 => (self as i32).into(),
            Number::Bool => (self != 0).into(),
            Number::F32 | Number::F64 => return (self as f64).in_program(builder, number),
        };
        builder.push(Instruction { integer, ..Instruction::new(Opcode::Constant, number) })
    }
}

macro_rules! unary {
    ($($method:ident: $opcode:ident),*) => {$(
        pub fn $method(self) -> Self {
            self.builder.apply(Opcode::$opcode, self.number, &[self])
        }
    )*};
}

macro_rules! binary {
    ($($method:ident: $opcode:ident),*) => {$(
        pub fn $method(self, other: impl Operand<'a>) -> Self {
            self.builder.apply(Opcode::$opcode, self.number, &[self, self.like(other)])
        }
    )*};
}

impl<'a> Expr<'a> {
    pub fn builder(self) -> &'a Builder {
        self.builder
    }

    pub fn number(self) -> Number {
        self.number
    }

    /// `value`, as a constant of this expression's type unless it is an expression.
    pub fn like(self, value: impl Operand<'a>) -> Self {
        value.in_program(self.builder, self.number)
    }

    pub fn cast(self, to: impl Into<Element>) -> Self {
        let to = to.into();
        if to == self.number.into() { self } else { self.builder.apply(Opcode::Cast, to, &[self]) }
    }

    pub fn bitcast(self, to: Number) -> Self {
        self.builder.apply(Opcode::Bitcast, to, &[self])
    }

    unary!(floor: Floor, ceil: Ceil, trunc: Trunc, rint: Rint, abs: Abs, sqrt: Sqrt, exp: Exp, expm1: Expm1, log: Log);
    unary!(log1p: Log1p, sin: Sin, cos: Cos, tan: Tan, tanh: Tanh, erf: Erf, erfc: Erfc, lgamma: Lgamma);
    binary!(minimum: Minimum, maximum: Maximum, pow: Pow, atan2: Atan2);

    pub fn less(self, other: impl Operand<'a>) -> Self {
        self.builder.apply(Opcode::Less, Number::Bool, &[self, self.like(other)])
    }

    pub fn less_equal(self, other: impl Operand<'a>) -> Self {
        self.builder.apply(Opcode::LessEqual, Number::Bool, &[self, self.like(other)])
    }

    pub fn greater(self, other: impl Operand<'a>) -> Self {
        self.like(other).less(self)
    }

    pub fn greater_equal(self, other: impl Operand<'a>) -> Self {
        self.like(other).less_equal(self)
    }

    pub fn equal(self, other: impl Operand<'a>) -> Self {
        self.builder.apply(Opcode::Equal, Number::Bool, &[self, self.like(other)])
    }

    pub fn is_nan(self) -> Self {
        !self.equal(self)
    }

    /// `if self { then } else { otherwise }`
    pub fn select(self, then: Self, otherwise: impl Operand<'a>) -> Self {
        self.builder.apply(Opcode::Select, then.number, &[self, then, then.like(otherwise)])
    }

    /// 64 random bits, with `self` as the key.
    pub fn philox(self, counter_low: impl Operand<'a>, counter_high: impl Operand<'a>) -> Self {
        self.builder.apply(Opcode::Philox, Number::I64, &[self, self.like(counter_low), self.like(counter_high)])
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident: $opcode:ident),*) => {$(
        impl<'a, T: Operand<'a>> ops::$trait<T> for Expr<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.builder.apply(Opcode::$opcode, self.number, &[self, self.like(other)])
            }
        }

        impl<'a> ops::$trait<Expr<'a>> for f64 {
            type Output = Expr<'a>;

            fn $method(self, other: Expr<'a>) -> Expr<'a> {
                other.like(self).$method(other)
            }
        }
    )*};
}

operators!(Add::add: Add, Sub::sub: Subtract, Mul::mul: Multiply, Div::div: Divide, Rem::rem: Remainder);
operators!(BitAnd::bitand: And, BitOr::bitor: Or, BitXor::bitxor: Xor, Shl::shl: ShiftLeft, Shr::shr: ShiftRight);

impl ops::Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.builder.apply(Opcode::Negate, self.number, &[self])
    }
}

impl ops::Not for Expr<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.builder.apply(Opcode::Not, self.number, &[self])
    }
}

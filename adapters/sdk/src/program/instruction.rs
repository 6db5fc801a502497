//! Opcodes and types as closed enums, so that a `match` on them needs no catch-all arm.

use crate::abi::*;
use crate::dtype::DType;
use crate::dtype_subset;
use std::fmt;

dtype_subset! {
    /// The types of the tensors that the primitives take.
    Element: F32, BF16, F16, I64, I32, F64, I16, I8, U8, Bool
}

dtype_subset! {
    /// The types that a program computes with.
    Number: F32, I64, Bool, I32, F64
}

impl Element {
    /// The type in which its values are computed.
    pub const fn widened(self) -> Number {
        match self {
            Self::F32 | Self::BF16 | Self::F16 => Number::F32,
            Self::F64 => Number::F64,
            Self::I64 => Number::I64,
            Self::I32 | Self::I16 | Self::I8 | Self::U8 => Number::I32,
            Self::Bool => Number::Bool,
        }
    }
}

impl Number {
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }
}

impl From<Number> for Element {
    fn from(number: Number) -> Self {
        match number {
            Number::F32 => Self::F32,
            Number::F64 => Self::F64,
            Number::I32 => Self::I32,
            Number::I64 => Self::I64,
            Number::Bool => Self::Bool,
        }
    }
}

macro_rules! opcodes {
    ($($variant:ident = $constant:ident, $name:literal, $operands:literal;)*) => {
        /// What an instruction does. The comments of the `OPDOCK_OPCODE_*` constants define each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(i32)]
        pub enum Opcode {
            $($variant = $constant,)*
        }

        impl Opcode {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub const fn new(raw: i32) -> Option<Self> {
                match raw {
                    $($constant => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The end of its constant's name, in lower case.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// How many operands it takes.
            pub const fn arity(self) -> usize {
                match self {
                    $(Self::$variant => $operands,)*
                }
            }
        }
    };
}

opcodes! {
    Load = OPDOCK_OPCODE_LOAD, "load", 0;
    Store = OPDOCK_OPCODE_STORE, "store", 1;
    Scalar = OPDOCK_OPCODE_SCALAR, "scalar", 0;
    Constant = OPDOCK_OPCODE_CONSTANT, "constant", 0;
    Counter = OPDOCK_OPCODE_COUNTER, "counter", 0;
    Cast = OPDOCK_OPCODE_CAST, "cast", 1;
    Bitcast = OPDOCK_OPCODE_BITCAST, "bitcast", 1;
    Add = OPDOCK_OPCODE_ADD, "add", 2;
    Subtract = OPDOCK_OPCODE_SUBTRACT, "subtract", 2;
    Multiply = OPDOCK_OPCODE_MULTIPLY, "multiply", 2;
    Divide = OPDOCK_OPCODE_DIVIDE, "divide", 2;
    Remainder = OPDOCK_OPCODE_REMAINDER, "remainder", 2;
    Less = OPDOCK_OPCODE_LESS, "less", 2;
    Equal = OPDOCK_OPCODE_EQUAL, "equal", 2;
    Select = OPDOCK_OPCODE_SELECT, "select", 3;
    And = OPDOCK_OPCODE_AND, "and", 2;
    Or = OPDOCK_OPCODE_OR, "or", 2;
    Xor = OPDOCK_OPCODE_XOR, "xor", 2;
    ShiftLeft = OPDOCK_OPCODE_SHIFT_LEFT, "shift_left", 2;
    ShiftRight = OPDOCK_OPCODE_SHIFT_RIGHT, "shift_right", 2;
    Floor = OPDOCK_OPCODE_FLOOR, "floor", 1;
    Sqrt = OPDOCK_OPCODE_SQRT, "sqrt", 1;
    Exp = OPDOCK_OPCODE_EXP, "exp", 1;
    Log = OPDOCK_OPCODE_LOG, "log", 1;
    Sin = OPDOCK_OPCODE_SIN, "sin", 1;
    Cos = OPDOCK_OPCODE_COS, "cos", 1;
    Negate = OPDOCK_OPCODE_NEGATE, "negate", 1;
    Abs = OPDOCK_OPCODE_ABS, "abs", 1;
    Minimum = OPDOCK_OPCODE_MINIMUM, "minimum", 2;
    Maximum = OPDOCK_OPCODE_MAXIMUM, "maximum", 2;
    LessEqual = OPDOCK_OPCODE_LESS_EQUAL, "less_equal", 2;
    Not = OPDOCK_OPCODE_NOT, "not", 1;
    Ceil = OPDOCK_OPCODE_CEIL, "ceil", 1;
    Trunc = OPDOCK_OPCODE_TRUNC, "trunc", 1;
    Rint = OPDOCK_OPCODE_RINT, "rint", 1;
    Expm1 = OPDOCK_OPCODE_EXPM1, "expm1", 1;
    Log1p = OPDOCK_OPCODE_LOG1P, "log1p", 1;
    Pow = OPDOCK_OPCODE_POW, "pow", 2;
    Tan = OPDOCK_OPCODE_TAN, "tan", 1;
    Tanh = OPDOCK_OPCODE_TANH, "tanh", 1;
    Atan2 = OPDOCK_OPCODE_ATAN2, "atan2", 2;
    Erf = OPDOCK_OPCODE_ERF, "erf", 1;
    Erfc = OPDOCK_OPCODE_ERFC, "erfc", 1;
    Lgamma = OPDOCK_OPCODE_LGAMMA, "lgamma", 1;
    Philox = OPDOCK_OPCODE_PHILOX, "philox", 3;
}

/// A set of opcodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Opcodes(pub u64);

impl Opcodes {
    pub const BASIC: Self = Self(OPDOCK_OPCODES_BASIC);
    pub const ALL: Self = Self(OPDOCK_OPCODES_1_1);

    pub const fn has(self, opcode: Opcode) -> bool {
        self.0 >> opcode as i32 & 1 == 1
    }

    pub const fn has_all(self, others: Self) -> bool {
        others.0 & !self.0 == 0
    }

    pub const fn with(self, opcode: Opcode) -> Self {
        Self(self.0 | 1 << opcode as i32)
    }

    pub const fn without(self, opcode: Opcode) -> Self {
        Self(self.0 & !(1 << opcode as i32))
    }
}

/// An instruction whose opcode and type are known.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub opcode: Opcode,
    pub element: Element,
    /// The positions of earlier instructions. Those past the opcode's arity are 0.
    pub operands: [usize; 3],
    pub slot: usize,
    pub integer: i64,
    pub real: f64,
}

impl Instruction {
    /// With every other field 0.
    pub fn new(opcode: Opcode, element: impl Into<Element>) -> Self {
        Self { opcode, element: element.into(), operands: [0; 3], slot: 0, integer: 0, real: 0.0 }
    }

    /// `None` if the opcode or the type is unknown, or a position is negative.
    pub fn decode(raw: &opdock_instruction) -> Option<Self> {
        let [a, b, c] = raw.operands.map(|operand| usize::try_from(operand).ok());
        Some(Self {
            opcode: Opcode::new(raw.opcode)?,
            element: Element::new(raw.dtype.into())?,
            operands: [a?, b?, c?],
            slot: raw.slot.try_into().ok()?,
            integer: raw.integer,
            real: raw.real,
        })
    }

    pub fn raw(&self) -> opdock_instruction {
        opdock_instruction {
            opcode: self.opcode as i32,
            dtype: self.dtype().raw(),
            operands: self.operands.map(|operand| operand as i32),
            slot: self.slot as i32,
            integer: self.integer,
            real: self.real,
        }
    }

    pub fn dtype(&self) -> DType {
        self.element.dtype()
    }

    /// The type of the value that it computes or stores.
    pub fn number(&self) -> Number {
        self.element.widened()
    }

    pub fn used_operands(&self) -> &[usize] {
        &self.operands[..self.opcode.arity()]
    }
}

/// Such as `add.f32 %0 %1`.
impl fmt::Display for Instruction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.opcode.name(), self.dtype())?;
        match self.opcode {
            Opcode::Load | Opcode::Store | Opcode::Scalar | Opcode::Counter => write!(formatter, " [{}]", self.slot)?,
            Opcode::Constant if self.number().is_float() => write!(formatter, " {:?}", self.real)?,
            Opcode::Constant => write!(formatter, " {}", self.integer)?,
            _ => {}
        }
        self.used_operands().iter().try_for_each(|operand| write!(formatter, " %{operand}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sets_of_the_header_hold_the_opcodes_that_they_say() {
        let up_to = |last: Opcode| {
            let opcodes = Opcode::ALL.iter().filter(|&&opcode| opcode as i32 <= last as i32);
            opcodes.fold(Opcodes::default(), |set, &opcode| set.with(opcode))
        };
        assert_eq!(up_to(Opcode::Cos), Opcodes::BASIC);
        assert_eq!(up_to(*Opcode::ALL.last().unwrap()), Opcodes::ALL);
    }
}

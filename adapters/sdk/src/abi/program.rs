use super::opdock_dtype;
use std::ffi::c_void;

/// The most instructions that a program may have.
pub const OPDOCK_MAX_INSTRUCTIONS: i64 = 4096;
/// The most tensors that a program may read.
pub const OPDOCK_MAX_INPUTS: i64 = 16;
/// The most tensors that a program may write.
pub const OPDOCK_MAX_OUTPUTS: i64 = 8;
/// The most integers, and the most reals, that a call may give a program.
pub const OPDOCK_MAX_SCALARS: i64 = 32;
/// The most counters that a program may read.
pub const OPDOCK_MAX_COUNTERS: i64 = 8;
/// The most index tensors of a `gather` or `scatter`.
pub const OPDOCK_MAX_INDEX_TENSORS: i64 = 8;

/// This element of input `slot`, widened. `dtype` is the tensor's. A bool is true unless its byte is 0.
pub const OPDOCK_OPCODE_LOAD: i32 = 1;
/// Writes `a` to output `slot`, whose type is `dtype`. `a` has that type, widened. Floats round to nearest, with ties
/// to even, and integers wrap.
pub const OPDOCK_OPCODE_STORE: i32 = 2;
/// The call's `reals[slot]` for a float, or else its `integers[slot]`, cast to `dtype`.
pub const OPDOCK_OPCODE_SCALAR: i32 = 3;
/// `real` for a float, or else `integer`. `dtype` holds it exactly. Use a scalar for what varies between calls.
pub const OPDOCK_OPCODE_CONSTANT: i32 = 4;
/// The call's counter `slot` at this element, as i64. See `opdock_map_args.counters`.
pub const OPDOCK_OPCODE_COUNTER: i32 = 5;
/// `a` as any element type. It is converted to that type widened, and then changed as a store and a load would.
/// Float to integer truncates and saturates, and NaN gives 0. i64 to i32 wraps. To bool is `a != 0`.
pub const OPDOCK_OPCODE_CAST: i32 = 6;
/// The bits of `a`: between f32 and i32, or f64 and i64.
pub const OPDOCK_OPCODE_BITCAST: i32 = 7;
/// `a + b`, for floats and integers.
pub const OPDOCK_OPCODE_ADD: i32 = 8;
/// `a - b`, for floats and integers.
pub const OPDOCK_OPCODE_SUBTRACT: i32 = 9;
/// `a * b`, for floats and integers.
pub const OPDOCK_OPCODE_MULTIPLY: i32 = 10;
/// `a / b`. For integers it truncates, `a / 0` is 0, and `a / -1` is `-a`, which may wrap.
pub const OPDOCK_OPCODE_DIVIDE: i32 = 11;
/// C's `fmod(a, b)` or `a % b`, which have the sign of `a`. For integers, `a % 0` and `a % -1` are 0.
pub const OPDOCK_OPCODE_REMAINDER: i32 = 12;
/// `a < b`, for floats and integers. As in every comparison, `dtype` is bool.
pub const OPDOCK_OPCODE_LESS: i32 = 13;
/// `a == b`, for any type.
pub const OPDOCK_OPCODE_EQUAL: i32 = 14;
/// `a ? b : c`, where `a` is bool.
pub const OPDOCK_OPCODE_SELECT: i32 = 15;
/// `a & b`, for integers and bool.
pub const OPDOCK_OPCODE_AND: i32 = 16;
/// `a | b`, for integers and bool.
pub const OPDOCK_OPCODE_OR: i32 = 17;
/// `a ^ b`, for integers and bool.
pub const OPDOCK_OPCODE_XOR: i32 = 18;
/// `a << (b & (bits - 1))`, for integers.
pub const OPDOCK_OPCODE_SHIFT_LEFT: i32 = 19;
/// `a >> (b & (bits - 1))`, for integers. It keeps the sign.
pub const OPDOCK_OPCODE_SHIFT_RIGHT: i32 = 20;
/// C's `floor(a)`. Like every instruction that is named for a function of C, it takes floats.
pub const OPDOCK_OPCODE_FLOOR: i32 = 21;
/// C's `sqrt(a)`.
pub const OPDOCK_OPCODE_SQRT: i32 = 22;
/// C's `exp(a)`.
pub const OPDOCK_OPCODE_EXP: i32 = 23;
/// C's `log(a)`.
pub const OPDOCK_OPCODE_LOG: i32 = 24;
/// C's `sin(a)`.
pub const OPDOCK_OPCODE_SIN: i32 = 25;
/// C's `cos(a)`. This is the last of the basic instructions.
pub const OPDOCK_OPCODE_COS: i32 = 26;
/// `-a`, for floats and integers.
pub const OPDOCK_OPCODE_NEGATE: i32 = 27;
/// The magnitude of `a`, for floats and integers.
pub const OPDOCK_OPCODE_ABS: i32 = 28;
/// The lesser of `a` and `b`, for floats and integers. It is NaN if either is. Of 0 and -0 it may be either.
pub const OPDOCK_OPCODE_MINIMUM: i32 = 29;
/// The greater of `a` and `b`, by the same rules.
pub const OPDOCK_OPCODE_MAXIMUM: i32 = 30;
/// `a <= b`, for floats and integers.
pub const OPDOCK_OPCODE_LESS_EQUAL: i32 = 31;
/// `~a` for integers, and `!a` for bool.
pub const OPDOCK_OPCODE_NOT: i32 = 32;
/// C's `ceil(a)`.
pub const OPDOCK_OPCODE_CEIL: i32 = 33;
/// C's `trunc(a)`.
pub const OPDOCK_OPCODE_TRUNC: i32 = 34;
/// C's `rint(a)`: ties go to the even number.
pub const OPDOCK_OPCODE_RINT: i32 = 35;
/// C's `expm1(a)`.
pub const OPDOCK_OPCODE_EXPM1: i32 = 36;
/// C's `log1p(a)`.
pub const OPDOCK_OPCODE_LOG1P: i32 = 37;
/// C's `pow(a, b)`.
pub const OPDOCK_OPCODE_POW: i32 = 38;
/// C's `tan(a)`.
pub const OPDOCK_OPCODE_TAN: i32 = 39;
/// C's `tanh(a)`.
pub const OPDOCK_OPCODE_TANH: i32 = 40;
/// C's `atan2(a, b)`.
pub const OPDOCK_OPCODE_ATAN2: i32 = 41;
/// C's `erf(a)`.
pub const OPDOCK_OPCODE_ERF: i32 = 42;
/// C's `erfc(a)`.
pub const OPDOCK_OPCODE_ERFC: i32 = 43;
/// C's `lgamma(a)`.
pub const OPDOCK_OPCODE_LGAMMA: i32 = 44;
/// 64 random bits from three i64: Philox4x32-10 with the key `a`, and `b` and `c` as the counter's words 0-1 and 2-3.
/// The result is words 0 and 1. In each pair the first word is the low half.
pub const OPDOCK_OPCODE_PHILOX: i32 = 45;

/// The set of the opcodes from `OPDOCK_OPCODE_LOAD` to `OPDOCK_OPCODE_COS`. The library can rewrite every other
/// instruction with these.
pub const OPDOCK_OPCODES_BASIC: u64 = 0x7FF_FFFE;
/// The set of every opcode of version 1.1. It never grows, so compiling a kernel again claims nothing new.
pub const OPDOCK_OPCODES_1_1: u64 = 0x3FFF_FFFF_FFFE;

/// One instruction, and the value that it computes. Fields that its opcode does not use are 0. Frozen.
///
/// Since 0 is also a position, only the opcode says how many operands there are:
/// - None: `LOAD`, `SCALAR`, `CONSTANT`, `COUNTER`.
/// - Two: `ADD`, `SUBTRACT`, `MULTIPLY`, `DIVIDE`, `REMAINDER`, `LESS`, `EQUAL`, `AND`, `OR`, `XOR`, `SHIFT_LEFT`,
///   `SHIFT_RIGHT`, `MINIMUM`, `MAXIMUM`, `LESS_EQUAL`, `POW`, `ATAN2`.
/// - Three: `SELECT`, `PHILOX`.
/// - One: all others.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct opdock_instruction {
    /// An `OPDOCK_OPCODE_*` value.
    pub opcode: i32,
    /// The type of the result. Operands have it too, unless the opcode's comment says otherwise.
    pub dtype: opdock_dtype,
    /// `a`, `b` and `c`: the positions of earlier instructions in the program.
    pub operands: [i32; 3],
    /// Which input, output, scalar or counter.
    pub slot: i32,
    pub integer: i64,
    pub real: f64,
}

/// Program flag: some value or tensor is f64.
pub const OPDOCK_PROGRAM_USES_F64: u64 = 1;

/// A valid program. Only `program_create` makes one. It is permanent and never changes; pass it on by its address.
#[repr(C)]
pub struct opdock_program {
    pub struct_size: u64,
    /// Counts from 0 in this process. Equal instructions give the same id, so cache compiled code by it.
    pub id: u64,
    /// `count` of them. They start with a load of each input and end with a store to each output, in the slots' order.
    pub instructions: *const opdock_instruction,
    pub count: i64,
    /// How many of each a call gives it.
    pub inputs: i64,
    pub outputs: i64,
    pub integers: i64,
    pub reals: i64,
    pub counters: i64,
    /// The set of opcodes that it uses.
    pub opcodes: u64,
    /// `OPDOCK_PROGRAM_*` flags. They only describe the instructions, so ignore any that you do not know.
    pub flags: u64,
    /// The library's own.
    pub reserved: *const c_void,
}

// Runs a program over one block. Each instruction is a short loop, so that the cost of choosing it is shared.

#include <tgmath.h>

#include "reference.h"

#define EACH(statement) for (int64_t i = 0; i < count; i++) { statement; }

// Each computes `result` from the operands `x` and `y`, if they are of its kind. <tgmath.h> picks `expf` or `exp`.
#define LOOP(applies, held, field, to, result) \
    if (applies) { EACH(held x = a[i].field; held y = b[i].field; (void)y; out[i].to = (result)) }
#define REALS(result) LOOP(type == F32, float, f32, f32, result) LOOP(type == F64, double, f64, f64, result)
#define INTEGERS(result) LOOP(!is_float(type), int64_t, integer, integer, result)
#define COMPARE(result) \
    LOOP(type == F32, float, f32, integer, result) LOOP(type == F64, double, f64, integer, result) INTEGERS(result)

// Philox4x32-10, of which the first two words are the result.
static uint64_t philox(uint64_t key, uint64_t low, uint64_t high) {
    uint32_t key0 = key, key1 = key >> 32;
    uint32_t word0 = low, word1 = low >> 32, word2 = high, word3 = high >> 32;
    for (int round = 0; round < 10; round++) {
        uint64_t first = UINT64_C(0xD2511F53) * word0, second = UINT64_C(0xCD9E8D57) * word2;
        word0 = second >> 32 ^ word1 ^ key0;
        word1 = second;
        word2 = first >> 32 ^ word3 ^ key1;
        word3 = first;
        key0 += 0x9E3779B9;
        key1 += 0xBB67AE85;
    }
    return (uint64_t)word1 << 32 | word0;
}

// The same bits as the other type of their size. Those of f64 and i64 already share their place in a `value`.
static value bitcast(value from, element_type type) {
    typedef union word { float real; int32_t bits; } word;
    if (type == F32) return (value){.integer = (word){.real = from.f32}.bits};
    if (type == I32) return (value){.f32 = (word){.bits = (int32_t)from.integer}.real};
    return from;
}

// Applies one instruction to `count` values. `type` is that of `a`.
// Integers are computed as `uint64_t` wherever they may wrap, which C defines only for that.
static void operate(int32_t opcode, element_type type, const value *a, const value *b, const value *c, int64_t count,
                    value *out) {
    int shift_mask = type == I32 ? 31 : 63;
    switch (opcode) {
    case OPDOCK_OPCODE_STORE: EACH(out[i] = a[i]) break;
    case OPDOCK_OPCODE_BITCAST: EACH(out[i] = bitcast(a[i], type)) break;
    case OPDOCK_OPCODE_ADD: REALS(x + y) INTEGERS((uint64_t)x + y) break;
    case OPDOCK_OPCODE_SUBTRACT: REALS(x - y) INTEGERS((uint64_t)x - y) break;
    case OPDOCK_OPCODE_MULTIPLY: REALS(x * y) INTEGERS((uint64_t)x * y) break;
    case OPDOCK_OPCODE_DIVIDE: REALS(x / y) INTEGERS(y == 0 ? 0 : y == -1 ? (int64_t)-(uint64_t)x : x / y) break;
    case OPDOCK_OPCODE_REMAINDER: REALS(fmod(x, y)) INTEGERS(y == 0 || y == -1 ? 0 : x % y) break;
    case OPDOCK_OPCODE_LESS: COMPARE(x < y) break;
    case OPDOCK_OPCODE_EQUAL: COMPARE(x == y) break;
    case OPDOCK_OPCODE_SELECT: EACH(out[i] = a[i].integer ? b[i] : c[i]) break;
    case OPDOCK_OPCODE_AND: INTEGERS(x & y) break;
    case OPDOCK_OPCODE_OR: INTEGERS(x | y) break;
    case OPDOCK_OPCODE_XOR: INTEGERS(x ^ y) break;
    case OPDOCK_OPCODE_SHIFT_LEFT: INTEGERS((uint64_t)x << (y & shift_mask)) break;
    case OPDOCK_OPCODE_SHIFT_RIGHT: INTEGERS(x >> (y & shift_mask)) break;
    case OPDOCK_OPCODE_FLOOR: REALS(floor(x)) break;
    case OPDOCK_OPCODE_SQRT: REALS(sqrt(x)) break;
    case OPDOCK_OPCODE_EXP: REALS(exp(x)) break;
    case OPDOCK_OPCODE_LOG: REALS(log(x)) break;
    case OPDOCK_OPCODE_SIN: REALS(sin(x)) break;
    case OPDOCK_OPCODE_COS: REALS(cos(x)) break;
    // The rest are optional. Leave one out of the kernel's `opcodes`, and the library rewrites it with those above.
    case OPDOCK_OPCODE_NEGATE: REALS(-x) INTEGERS(-(uint64_t)x) break;
    case OPDOCK_OPCODE_ABS: REALS(fabs(x)) INTEGERS(x < 0 ? -(uint64_t)x : (uint64_t)x) break;
    case OPDOCK_OPCODE_MINIMUM: REALS(x < y || isnan(x) ? x : y) INTEGERS(x < y ? x : y) break;
    case OPDOCK_OPCODE_MAXIMUM: REALS(x > y || isnan(x) ? x : y) INTEGERS(x > y ? x : y) break;
    case OPDOCK_OPCODE_LESS_EQUAL: COMPARE(x <= y) break;
    case OPDOCK_OPCODE_NOT: INTEGERS(type == BOOL ? !x : ~x) break;
    case OPDOCK_OPCODE_CEIL: REALS(ceil(x)) break;
    case OPDOCK_OPCODE_TRUNC: REALS(trunc(x)) break;
    case OPDOCK_OPCODE_RINT: REALS(rint(x)) break;
    case OPDOCK_OPCODE_EXPM1: REALS(expm1(x)) break;
    case OPDOCK_OPCODE_LOG1P: REALS(log1p(x)) break;
    case OPDOCK_OPCODE_POW: REALS(pow(x, y)) break;
    case OPDOCK_OPCODE_TAN: REALS(tan(x)) break;
    case OPDOCK_OPCODE_TANH: REALS(tanh(x)) break;
    case OPDOCK_OPCODE_ATAN2: REALS(atan2(x, y)) break;
    case OPDOCK_OPCODE_ERF: REALS(erf(x)) break;
    case OPDOCK_OPCODE_ERFC: REALS(erfc(x)) break;
    case OPDOCK_OPCODE_LGAMMA: REALS(lgamma(x)) break;
    case OPDOCK_OPCODE_PHILOX: EACH(out[i].integer = philox(a[i].integer, b[i].integer, c[i].integer)) break;
    }
}

// The value of a constant or a scalar.
static value uniform(const opdock_map_args *args, const opdock_instruction *step, element_type type) {
    int is_scalar = step->opcode == OPDOCK_OPCODE_SCALAR;
    const double *reals = args->reals->items;
    const int64_t *integers = args->integers->items;
    if (is_float(type)) return cast((value){.f64 = is_scalar ? reals[step->slot] : step->real}, F64, type);
    return cast((value){.integer = is_scalar ? integers[step->slot] : step->integer}, I64, type);
}

void interpret(const opdock_map_args *args, const block *at, value (*values)[BLOCK_SIZE]) {
    const opdock_instruction *steps = args->program->instructions;
    int64_t count = at->count;
    for (int64_t index = 0; index < args->program->count; index++) {
        const opdock_instruction *step = &steps[index];
        element_type type = type_of(step->dtype);
        element_type operand_type = type_of(steps[step->operands[0]].dtype);
        const value *a = values[step->operands[0]];
        value *out = values[index];
        if (step->opcode == OPDOCK_OPCODE_LOAD) {
            load_block(tensor_at(args->inputs, step->slot), at, out);
        } else if (step->opcode == OPDOCK_OPCODE_SCALAR || step->opcode == OPDOCK_OPCODE_CONSTANT) {
            value same = uniform(args, step, type);
            EACH(out[i] = same)
        } else if (step->opcode == OPDOCK_OPCODE_COUNTER) {
            const uint64_t *counter = (const uint64_t *)args->counters->items + step->slot * (1 + at->ndim);
            uint64_t first = counter[0];
            for (int dim = 0; dim < at->ndim; dim++) first += at->position[dim] * counter[1 + dim];
            EACH(out[i].integer = first + i * counter[at->ndim])
        } else if (step->opcode == OPDOCK_OPCODE_CAST) {
            EACH(out[i] = cast(a[i], operand_type, type))
        } else {
            const value *b = values[step->operands[1]], *c = values[step->operands[2]];
            operate(step->opcode, widened(operand_type), a, b, c, count, out);
            if (type == I32) EACH(out[i].integer = (int32_t)out[i].integer)
        }
    }
}

// Faults in single instructions. Each writes the instruction as the formula that a careless chip would compute.

#include <math.h>
#include <stdlib.h>

#include "primitives.h"

static __thread opdock_instruction written[OPDOCK_MAX_INSTRUCTIONS];
static __thread int32_t count;

static int32_t push(opdock_instruction step) {
    written[count] = step;
    return count++;
}

#define EMIT(name, type, ...) push((opdock_instruction){OPDOCK_OPCODE_##name, type, {__VA_ARGS__}, 0, 0, 0})
#define IS(name, type) (step.opcode == OPDOCK_OPCODE_##name && opdock_dtype_equal(step.dtype, type))

static int32_t real(float value) {
    return push((opdock_instruction){.opcode = OPDOCK_OPCODE_CONSTANT, .dtype = OPDOCK_F32, .real = value});
}

static int32_t integer(int32_t value) {
    return push((opdock_instruction){.opcode = OPDOCK_OPCODE_CONSTANT, .dtype = OPDOCK_I32, .integer = value});
}

static int32_t in_f64(int32_t value) { return EMIT(CAST, OPDOCK_F64, value); }

// Gives the position of the result.
static int32_t push_spoiled(opdock_instruction step) {
    const opdock_dtype f32 = OPDOCK_F32, f64 = OPDOCK_F64, i32 = OPDOCK_I32, i64 = OPDOCK_I64, truth = OPDOCK_BOOL;
    const int32_t a = step.operands[0], b = step.operands[1];
    const opdock_instruction first = written[a];
    if (has("floors_the_remainder") && IS(REMAINDER, i32)) {
        return EMIT(REMAINDER, i32, EMIT(ADD, i32, push(step), b), b);
    }
    if (has("divides_integers_as_floats") && IS(DIVIDE, i32)) {
        return EMIT(CAST, i32, EMIT(DIVIDE, f64, in_f64(a), in_f64(b)));
    }
    if (has("compares_i64_as_f64") && IS(LESS, truth) && opdock_dtype_equal(first.dtype, i64)) {
        return EMIT(LESS, truth, in_f64(a), in_f64(b));
    }
    if (has("shifts_by_the_whole_count") && IS(SHIFT_LEFT, i32)) {
        return EMIT(SELECT, i32, EMIT(LESS, truth, b, integer(32)), push(step), integer(0));
    }
    if (has("loses_nan_in_maximum") && IS(MAXIMUM, f32)) return EMIT(SELECT, f32, EMIT(LESS, truth, a, b), b, a);
    if (has("negates_by_subtracting") && IS(NEGATE, f32)) return EMIT(SUBTRACT, f32, real(0), a);
    if (has("rounds_ties_up") && IS(RINT, f32)) return EMIT(FLOOR, f32, EMIT(ADD, f32, a, real(0.5f)));
    if (has("subtracts_1_from_exp") && IS(EXPM1, f32)) return EMIT(SUBTRACT, f32, EMIT(EXP, f32, a), real(1));
    if (has("overflows_in_tanh") && IS(TANH, f32)) {
        const int32_t grown = EMIT(EXPM1, f32, EMIT(ADD, f32, a, a));
        return EMIT(DIVIDE, f32, grown, EMIT(ADD, f32, grown, real(2)));
    }
    if (has("takes_pow_by_way_of_log") && IS(POW, f32)) {
        return EMIT(EXP, f32, EMIT(MULTIPLY, f32, b, EMIT(LOG, f32, a)));
    }
    if (has("reduces_angles_in_f32") && IS(SIN, f32)) return EMIT(SIN, f32, EMIT(REMAINDER, f32, a, real(6.2831853f)));
    if (has("swaps_the_words_of_philox") && IS(PHILOX, i64)) return EMIT(PHILOX, i64, a, step.operands[2], b);
    if (has("wraps_instead_of_saturating") && IS(CAST, i32)) return EMIT(CAST, i32, EMIT(CAST, i64, a));
    if (has("does_not_round_a_cast_to_f16") && IS(CAST, OPDOCK_F16)) return EMIT(CAST, f32, a);
    if (has("counts_in_32_bits") && IS(COUNTER, i64)) return EMIT(CAST, i64, EMIT(CAST, i32, push(step)));
    if (has("fuses_a_multiplication") && IS(SUBTRACT, f32) && first.opcode == OPDOCK_OPCODE_MULTIPLY) {
        const int32_t product = EMIT(MULTIPLY, f64, in_f64(first.operands[0]), in_f64(first.operands[1]));
        return EMIT(CAST, f32, EMIT(SUBTRACT, f64, product, in_f64(b)));
    }
    if (has("truncates_to_bf16") && IS(STORE, OPDOCK_BF16)) {
        step.operands[0] = EMIT(BITCAST, f32, EMIT(AND, i32, EMIT(BITCAST, i32, a), integer(-65536)));
    }
    // These two are as if the reduction's `fmax` started with the wrong value, or dropped NaN.
    if (has("starts_a_maximum_at_0") && IS(STORE, f32)) step.operands[0] = EMIT(MAXIMUM, f32, a, real(0));
    if (has("reduces_with_fmax") && IS(STORE, f32)) {
        step.operands[0] = EMIT(SELECT, f32, EMIT(EQUAL, truth, a, a), a, real(-INFINITY));
    }
    if (has("adds_bools_as_bytes") && IS(STORE, truth)) {
        step.dtype = OPDOCK_U8;
        step.operands[0] = EMIT(CAST, i32, a);
    }
    return push(step);
}

const opdock_program *miscompiled(const opdock_program *program, int32_t only_output) {
    int32_t moved_to[OPDOCK_MAX_INSTRUCTIONS] = {0};
    count = 0;
    for (int64_t at = 0; at < program->count; at++) {
        opdock_instruction step = program->instructions[at];
        for (int operand = 0; operand < 3; operand++) step.operands[operand] = moved_to[step.operands[operand]];
        if (step.opcode == OPDOCK_OPCODE_STORE && only_output >= 0) {
            if (step.slot != only_output) continue;
            step.slot = 0;
        }
        // The first instruction stays in its place, since operands that are not used are 0 and must stay so.
        moved_to[at] = at == 0 ? push(step) : push_spoiled(step);
    }
    if (sim_host->program_create(written, count, &program) != OPDOCK_OK) abort();
    return program;
}

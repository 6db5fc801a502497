// Seeded random numbers and programs, for the fuzzers.

#ifndef RANDOM_H
#define RANDOM_H

#include "../support/check.h"

static inline uint64_t below(uint64_t limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PICK(array) (array)[below(COUNT(array))]

static inline int64_t extreme(void) {
    const int64_t extremes[] = {-1, -2, 0, 1LL << 27, 1LL << 31, 1LL << 32, 1LL << 58, 1LL << 62, INT64_MAX, INT64_MIN};
    return PICK(extremes);
}

static inline opdock_dtype any_element_type(void) {
    const opdock_dtype dtypes[] = {OPDOCK_F32, OPDOCK_F32, OPDOCK_F16, OPDOCK_BF16, OPDOCK_F64, OPDOCK_I64,
                                   OPDOCK_I32, OPDOCK_I16, OPDOCK_I8,  OPDOCK_U8,   OPDOCK_BOOL};
    return PICK(dtypes);
}

static inline opdock_dtype widened(opdock_dtype dtype) {
    if (dtype.bits >= 32 || dtype.code == OPDOCK_DTYPE_BOOL) return dtype;
    return dtype.code == OPDOCK_DTYPE_INT || dtype.code == OPDOCK_DTYPE_UINT ? OPDOCK_I32 : OPDOCK_F32;
}

// A program that is being written.
typedef struct draft {
    opdock_instruction steps[48];
    int32_t count;
} draft;

static inline int32_t append(draft *program, int32_t opcode, opdock_dtype dtype, int32_t operand, int32_t slot) {
    CHECK((size_t)program->count < COUNT(program->steps));
    program->steps[program->count] = (opdock_instruction){opcode, dtype, {operand, 0, 0}, slot, 0, 0};
    return program->count++;
}

static inline void append_store(draft *program, int32_t value, opdock_dtype dtype, int32_t slot) {
    append(program, OPDOCK_OPCODE_STORE, dtype, append(program, OPDOCK_OPCODE_CAST, widened(dtype), value, 0), slot);
}

// Adds instructions with opcodes from the set `opcodes`. It guesses until the library accepts one, so that it need not
// know the rules of types.
static inline void grow(draft *program, int count, uint64_t opcodes) {
    while (count > 0) {
        const int32_t opcode = OPDOCK_OPCODE_CAST + (int32_t)below(OPDOCK_OPCODE_PHILOX - OPDOCK_OPCODE_CAST + 1);
        for (int guess = 0; guess < 12 && opcodes >> opcode & 1; guess++) {
            draft longer = *program;
            const int32_t last = (int32_t)below((uint64_t)program->count);
            const opdock_dtype dtype = below(3) ? widened(program->steps[last].dtype) : any_element_type();
            opdock_instruction *step = &longer.steps[append(&longer, opcode, dtype, 0, 0)];
            for (int at = guess % 3; at >= 0; at--) {
                step->operands[at] = below(2) ? last : (int32_t)below((uint64_t)program->count);
            }
            append_store(&longer, program->count, dtype, 0);
            const opdock_program *made = NULL;
            if (opdock_program_create(longer.steps, longer.count, &made) != OPDOCK_OK) continue;
            program->steps[program->count++] = *step;
            count--;
            break;
        }
    }
}

#endif

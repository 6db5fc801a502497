// Seeded damage to valid programs. Each is refused with its cause, or else `cpu` and `sim` run it to the same result.

#include <math.h>

#include "random.h"

enum { ELEMENTS = 37, BYTES = 8 * ELEMENTS };

#define BIT(name) (UINT64_C(1) << OPDOCK_OPCODE_##name)

// Two right kernels may differ after these: in the last place, in the bits of a NaN, or in the sign of a zero.
static const uint64_t inexact = BIT(EXP) | BIT(LOG) | BIT(SIN) | BIT(COS) | BIT(EXPM1) | BIT(LOG1P) | BIT(POW) |
                                BIT(TAN) | BIT(TANH) | BIT(ATAN2) | BIT(ERF) | BIT(ERFC) | BIT(LGAMMA) | BIT(BITCAST);

static draft valid_program(void) {
    draft program = {.count = 0};
    for (int32_t slot = 0; slot < 3; slot++) append(&program, OPDOCK_OPCODE_LOAD, any_element_type(), 0, slot);
    append(&program, OPDOCK_OPCODE_SCALAR, widened(any_element_type()), 0, 0);
    append(&program, OPDOCK_OPCODE_COUNTER, OPDOCK_I64, 0, 0);
    program.steps[append(&program, OPDOCK_OPCODE_CONSTANT, OPDOCK_I32, 0, 0)].integer = -3;
    program.steps[append(&program, OPDOCK_OPCODE_CONSTANT, OPDOCK_F32, 0, 0)].real = 0.75;
    grow(&program, 10, below(4) ? ~inexact : OPDOCK_OPCODES_1_1);
    const int32_t last = program.count - 1;
    for (int32_t at = last; at > last - 6; at--) append_store(&program, at, program.steps[at].dtype, last - at);
    return program;
}

static void damage(draft *program) {
    opdock_instruction *step = &program->steps[below((uint64_t)program->count)];
    const opdock_instruction other = program->steps[below((uint64_t)program->count)];
    const int32_t number = below(8) ? (int32_t)below((uint64_t)program->count) - 1 : (int32_t)extreme();
    const double reals[] = {-0.0, 0.1, 2, 1e300, INFINITY, NAN};
    switch (below(9)) {
    case 0: step->opcode = (int32_t)below(OPDOCK_OPCODE_PHILOX + 3) - 1; break;
    case 1: step->dtype = any_element_type(); break;
    case 2: step->operands[below(2) ? 0 : below(3)] = number; break;
    case 3: step->slot = number; break;
    case 4: step->integer = below(2) ? number : extreme(); break;
    case 5: step->real = PICK(reals); break;
    case 6: *step = other; break;
    case 7: program->count = (int32_t)(step - program->steps) + 1; break;
    default: ((unsigned char *)step)[below(sizeof *step)] ^= (unsigned char)(1 << below(8));
    }
}

// Any bits are an element of any type.
static unsigned char noise[OPDOCK_MAX_INPUTS][BYTES];

static void run(const char *device, const opdock_program *program, unsigned char (*results)[BYTES]) {
    const opdock_context context = context_on(device);
    const int64_t inputs = program->inputs, count = inputs + program->outputs, shape[] = {ELEMENTS};
    opdock_tensor tensors[OPDOCK_MAX_INPUTS + OPDOCK_MAX_OUTPUTS];
    const opdock_tensor *items[COUNT(tensors)];
    for (int64_t at = 0; at < count; at++) {
        void *data = NULL;
        OK(opdock_memory_allocate(&context, BYTES, 0, OPDOCK_MEMORY_DEVICE, &data));
        if (at < inputs) OK(opdock_memory_copy(&context, data, 0, noise[at], 0, BYTES, OPDOCK_COPY_TO_DEVICE));
        tensors[at] = f32_on(&context, data, 1, shape);
        tensors[at].dtype = program->instructions[at < inputs ? at : program->count - count + at].dtype;
        items[at] = &tensors[at];
    }
    const int64_t integers[OPDOCK_MAX_SCALARS] = {-7, 1LL << 40, 3};
    const double reals[OPDOCK_MAX_SCALARS] = {-2.3, 1e40};
    const opdock_list lists[] = {
        {sizeof *lists, inputs, items},          {sizeof *lists, program->integers, integers},
        {sizeof *lists, program->reals, reals},  {sizeof *lists, 2 * program->counters, integers},
        {sizeof *lists, count - inputs, items + inputs},
    };
    const opdock_map_args args = {sizeof args, program, &lists[0], &lists[1], &lists[2], &lists[3], &lists[4]};
    const opdock_op *map = NULL;
    OK(opdock_op_find("map", &map));
    OK(opdock_dispatch(map, &context, &args));
    for (int64_t at = inputs; at < count; at++) {
        OK(opdock_memory_copy(&context, results[at - inputs], 0, tensors[at].data, 0, BYTES, OPDOCK_COPY_TO_HOST));
    }
    OK(opdock_context_synchronize(&context));
    for (int64_t at = 0; at < count; at++) OK(opdock_memory_free(&context, tensors[at].data, OPDOCK_MEMORY_DEVICE));
}

// An element's bits, with one NaN for all and no sign on a zero.
static uint64_t canonical(opdock_dtype dtype, const unsigned char *elements, int at) {
    uint64_t bits = 0;
    memcpy(&bits, elements + at * dtype.bits / 8, dtype.bits / 8);
    if (dtype.code != OPDOCK_DTYPE_FLOAT && dtype.code != OPDOCK_DTYPE_BFLOAT) return bits;
    const int fraction = dtype.code == OPDOCK_DTYPE_BFLOAT ? 7 : dtype.bits == 16 ? 10 : dtype.bits == 32 ? 23 : 52;
    const uint64_t all_but_sign = UINT64_MAX >> (65 - dtype.bits), magnitude = bits & all_but_sign;
    const uint64_t infinity = all_but_sign >> fraction << fraction;
    return magnitude > infinity ? all_but_sign : magnitude == 0 ? 0 : bits;
}

// Gives whether the results could be compared.
static int run_on_both(const opdock_program *program) {
    static unsigned char on_cpu[OPDOCK_MAX_OUTPUTS][BYTES], on_sim[OPDOCK_MAX_OUTPUTS][BYTES];
    for (size_t at = 0; at < 4 * BYTES; at++) noise[at / BYTES][at % BYTES] = below(3) ? (unsigned char)below(256) : 0;
    run("cpu", program, on_cpu);
    run("sim", program, on_sim);
    const uint64_t used = program->opcodes;
    const int may_show_a_zeros_sign = used & (BIT(MINIMUM) | BIT(MAXIMUM)) && used & BIT(DIVIDE);
    if (used & inexact || may_show_a_zeros_sign) return 0;
    for (int64_t slot = 0; slot < program->outputs; slot++) {
        const opdock_dtype dtype = program->instructions[program->count - program->outputs + slot].dtype;
        for (int at = 0; at < ELEMENTS; at++) {
            const unsigned long long cpu = canonical(dtype, on_cpu[slot], at), sim = canonical(dtype, on_sim[slot], at);
            CHECK(cpu == sim, "program %d, output %d[%d]: %llx and %llx", (int)program->id, (int)slot, at, cpu, sim);
        }
    }
    return 1;
}

// The optional argument is the number of programs to damage.
int main(int argument_count, char **arguments) {
    const int programs = argument_count > 1 ? atoi(arguments[1]) : 100;
    int refused = 0, compared = 0;
    for (int round = 0; round < programs; round++) {
        draft valid = valid_program();
        for (int attempt = 0; attempt < 60; attempt++) {
            draft damaged = valid;
            for (uint64_t times = 1 + (below(4) == 0); times > 0; times--) damage(&damaged);
            const opdock_program *program = NULL;
            const opdock_status status = opdock_program_create(damaged.steps, damaged.count, &program);
            if (status == OPDOCK_OK) {
                compared += run_on_both(program);
                continue;
            }
            CHECK(status == OPDOCK_INVALID_ARGUMENT && !program);
            CHECK(LAST_ERROR_HAS("instruction ") || LAST_ERROR_HAS("the program "));
            refused++;
        }
    }
    printf("%d were refused, and %d compared\n", refused, compared);
    CHECK(refused > 20 * programs && compared > 3 * programs);
    return 0;
}

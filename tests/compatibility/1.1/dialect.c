// Prints a C program that holds a program's source in a dialect, as an adapter for a chip with a compiler wrote it for
// ABI 1.1. The dialect has no f64, and none of C's own names for types. That program ends with 0 if it computes right.

#include <stdio.h>

#include "opdock.h"

static const char DIALECT[] =
    "typedef float f32; typedef signed char i8; typedef short i16; typedef int i32; typedef long i64;\n"
    "typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long u64;\n"
    "static f32 chip_floor(f32 a) { return (f32)(i32)a; }\n"
    "#pragma GCC poison float double long short unsigned\n"
    "#define OPDOCK_NO_F64\n"
    "#define OPDOCK_VALUE_F32 f32\n#define OPDOCK_VALUE_F64 none\n"
    "#define OPDOCK_VALUE_I8 i8\n#define OPDOCK_VALUE_I16 i16\n"
    "#define OPDOCK_VALUE_I32 i32\n#define OPDOCK_VALUE_I64 i64\n"
    "#define OPDOCK_VALUE_U8 u8\n#define OPDOCK_VALUE_U16 u16\n"
    "#define OPDOCK_VALUE_U32 u32\n#define OPDOCK_VALUE_U64 u64\n"
    "#define OPDOCK_MATH_F32(name) chip_##name\n"
    "#define OPDOCK_FUNCTION static inline\n"
    "#define OPDOCK_NEGATE_F32(a) (100 - (a))\n";

static const char OPENING[] =
    "#define OPDOCK_LOAD(slot, TYPE) OPDOCK_WIDEN_##TYPE(*(OPDOCK_STORED_##TYPE *)input)\n"
    "#define OPDOCK_STORE(slot, TYPE, value) *(OPDOCK_STORED_##TYPE *)output = OPDOCK_NARROW_##TYPE(value)\n"
    "#define OPDOCK_INTEGER(slot, TYPE) OPDOCK_CAST_I64_##TYPE(2)\n"
    "#define OPDOCK_REAL(slot, TYPE) OPDOCK_CONVERT(OPDOCK_VALUE_##TYPE, 2.5f)\n"
    "#define OPDOCK_COUNTER(slot) 3\n"
    "static void element(void *input, void *output) {\n";

// The input is 3 in bf16. The output is 100 - floor(3 * 2.5) in f16, since the dialect has replaced negation.
static const char CLOSING[] =
    "}\n"
    "int main(void) { u16 input = 0x4040, output = 0; element(&input, &output); return output != 0x55d0; }\n";

static opdock_status print(void *user, const opdock_host *host, opdock_registrar *registrar) {
    (void)user;
    const opdock_instruction instructions[] = {
        {.opcode = OPDOCK_OPCODE_LOAD, .dtype = OPDOCK_BF16},
        {.opcode = OPDOCK_OPCODE_SCALAR, .dtype = OPDOCK_F32},
        {.opcode = OPDOCK_OPCODE_SCALAR, .dtype = OPDOCK_I32},
        {.opcode = OPDOCK_OPCODE_COUNTER, .dtype = OPDOCK_I64},
        {.opcode = OPDOCK_OPCODE_CAST, .dtype = OPDOCK_I32, .operands = {3}},
        {.opcode = OPDOCK_OPCODE_LESS, .dtype = OPDOCK_BOOL, .operands = {2, 4}},
        {.opcode = OPDOCK_OPCODE_MULTIPLY, .dtype = OPDOCK_F32, .operands = {0, 1}},
        {.opcode = OPDOCK_OPCODE_FLOOR, .dtype = OPDOCK_F32, .operands = {6}},
        {.opcode = OPDOCK_OPCODE_NEGATE, .dtype = OPDOCK_F32, .operands = {7}},
        {.opcode = OPDOCK_OPCODE_SELECT, .dtype = OPDOCK_F32, .operands = {5, 8, 0}},
        {.opcode = OPDOCK_OPCODE_STORE, .dtype = OPDOCK_F16, .operands = {9}},
    };
    const opdock_program *program;
    const char *source;
    opdock_status status = host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "dialect");
    if (status == OPDOCK_OK) status = host->program_create(instructions, 11, &program);
    if (status == OPDOCK_OK) status = host->program_source(program, &source);
    if (status == OPDOCK_OK) printf("%s%s%s%s%s", DIALECT, host->source_prelude(), OPENING, source, CLOSING);
    return status;
}

int main(void) { return opdock_adapter_register(print, NULL, NULL); }

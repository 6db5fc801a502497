// The five primitives in plain C99, for any chip that can run C. Each kernel finishes its work before it returns, and
// takes `data + byte_offset` to be an address. Replace them one at a time with kernels of your own.

#ifndef REFERENCE_H
#define REFERENCE_H

#include <opdock_adapter.h>

opdock_status reference_map(void *user, const opdock_call *call, const void *slots);
opdock_status reference_map_reduce(void *user, const opdock_call *call, const void *slots);
opdock_status reference_matmul(void *user, const opdock_call *call, const void *slots);
opdock_status reference_gather(void *user, const opdock_call *call, const void *slots);
opdock_status reference_scatter(void *user, const opdock_call *call, const void *slots);

// values.c

typedef enum element_type { BOOL, U8, I8, I16, I32, I64, F16, BF16, F32, F64 } element_type;

// An element, widened: f16 and bf16 are in `f32`, and bool and every integer in `integer`.
typedef union value { float f32; double f64; int64_t integer; } value;

static inline int is_float(element_type type) { return type >= F16; }

element_type type_of(opdock_dtype dtype);
// The type in which a program computes with elements of this one.
element_type widened(element_type type);
// Both move `count` elements that lie `step` elements apart.
void load(element_type type, const void *from, int64_t step, int64_t count, value *values);
void store(element_type type, void *to, int64_t step, int64_t count, const value *values);
value cast(value from, element_type from_type, element_type to_type);
// Applies an `OPDOCK_REDUCE_*` value.
value combine(int64_t reduction, element_type type, value first, value second);

// blocks.c

// Work is done a block at a time: `count` elements along the last dimension, starting at `position`.
enum { BLOCK_SIZE = 64 };
typedef struct block { int32_t ndim; int64_t position[OPDOCK_MAX_DIMS], count; } block;

// The blocks of a tensor's shape are numbered in row-major order.
int64_t block_count(const opdock_tensor *tensor);
block block_at(const opdock_tensor *tensor, int64_t number);
// The block's first element. Its dimensions are the last of the tensor's.
char *address_of(const opdock_tensor *tensor, const block *at);
void load_block(const opdock_tensor *tensor, const block *at, value *values);
const opdock_tensor *tensor_at(const opdock_list *tensors, int64_t index);

// interpreter.c

// Fills `values[i]` with the results of instruction `i` over the block. A store only copies its operand.
void interpret(const opdock_map_args *args, const block *at, value (*values)[BLOCK_SIZE]);

#endif

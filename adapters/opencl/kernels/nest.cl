// What `map` and `map_reduce` share: a nest of loops, and a program's place in it. src/kernels/nest.rs fills it in.
//
// Operands are the inputs, the outputs and then the counters. Dimensions run from the innermost outwards.
// A kernel declares `Parameters` around a `Nest`, and has these in scope where it runs PROGRAM:
//   at[]     each operand's offset, or a counter's value, in the first lane
//   ALONG    the dimension in which the lanes lie
//   count    how many of the lanes are elements

#define OPERANDS (INPUTS + OUTPUTS + COUNTERS)

typedef struct {
    long start, steps[DIMS];
} Operand;

typedef struct {
    // A call with much work is cut into several launches. This one starts at that group.
    long first_group;
    long rank, sizes[DIMS];
    Operand operands[OPERANDS];
    // The bits of the integers and then of the reals, each in the program's type. An array cannot be empty.
    long scalars[INTEGERS + REALS + 1];
} Nest;

#if BY_VALUE
#define PARAMETERS const Parameters parameters
#define P parameters
#else
#define PARAMETERS __global const Parameters *parameters
#define P (*parameters)
#endif
#define KERNEL(name) __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void name(TENSORS PARAMETERS)

#define GROUP_NUMBER (P.nest.first_group + (long)get_group_id(0))
#define SIZE(dim) P.nest.sizes[dim]
#define STEP(operand, dim) P.nest.operands[operand].steps[dim]
#define EACH_OPERAND UNROLL for (int operand = 0; operand < OPERANDS; operand++)

#if LANES == 1
// A GPU would copy the parameters to slow memory to index them with a variable.
#define EACH_DIM(from, to) UNROLL for (int dim = 2; dim < DIMS; dim++) if (dim >= (from) && dim < (to))
#else
#define EACH_DIM(from, to) NO_UNROLL for (long dim = (from); dim < (to); dim++)
#endif

// Counters may wrap.
static inline long moved(long offset, long step, long distance) { return (ulong)offset + (ulong)step * distance; }

#define START(offsets)                                             \
    long offsets[OPERANDS];                                        \
    EACH_OPERAND offsets[operand] = P.nest.operands[operand].start
#define COPY(offsets, from)                       \
    long offsets[OPERANDS];                       \
    EACH_OPERAND offsets[operand] = from[operand]
#define MOVE(offsets, dim, distance) \
    EACH_OPERAND offsets[operand] = moved(offsets[operand], STEP(operand, dim), distance)
// Moves to the place that the variable `index` counts, in the dimensions `from` to `to`, which are at least 2.
#define MOVE_OUTER(offsets, index, from, to)                 \
    EACH_DIM(from, to) {                                     \
        const long position = take_digit(&index, SIZE(dim)); \
        MOVE(offsets, dim, position);                        \
    }

#define LOAD_INPUT(slot, TYPE) LOAD(TYPE, input##slot, at[slot], STEP(slot, ALONG), count)
#define OPDOCK_INTEGER(slot, TYPE) OPDOCK_CONSTANT_##TYPE(P.nest.scalars[slot])
#define OPDOCK_REAL(slot, TYPE) OPDOCK_CONSTANT_##TYPE(P.nest.scalars[INTEGERS + slot])
#define COUNTER(operand) \
    OPDOCK_CONVERT(OPDOCK_VALUE_I64, \
                   (ulong)at[operand] + (ulong)STEP(operand, ALONG) * OPDOCK_UNSIGNED_I64(LANE_NUMBERS))
#define OPDOCK_COUNTER(slot) COUNTER(INPUTS + OUTPUTS + slot)

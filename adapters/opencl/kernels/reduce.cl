// What the three kernels of `map_reduce` share. Dimension 0 is the innermost that is kept, and 1 the innermost that is
// reduced. The other kept ones follow, and then the other reduced ones.
//
// EACH_RESULT(X) calls X(slot, TYPE, WIDE, COMBINE, IDENTITY) for each of the program's outputs.
// With positions, POSITIONS is 1 for a minimum and 2 for a maximum, and they are the second output.

typedef struct {
    // The first reduced dimension after 1.
    long kept_end;
    // The pieces of work that have results of their own: in all, and for each work group.
    long units, share;
    // The steps that each unit takes: in all, and in each split. Dimension 1 of the grid counts the splits.
    long steps, steps_each;
    // With several splits, the outputs are scratch memory of the widened types, in which splits lie this far apart.
    long split_step;
    // Each kernel says what these are.
    long cut, order;
    Nest nest;
} Parameters;

// A sum has three levels, of which the lower two are passed up after this many additions. So its error grows slowly.
#define RUN 64

#define DECLARE(slot, TYPE, WIDE, COMBINE, IDENTITY) OPDOCK_VALUE_##WIDE value##slot;
typedef struct {
    EACH_RESULT(DECLARE)
#if POSITIONS
    OPDOCK_VALUE_I64 position;
#endif
} Totals;

static inline Totals identity(void) {
    Totals totals;
#define RESET(slot, TYPE, WIDE, COMBINE, IDENTITY) totals.value##slot = OPDOCK_CONSTANT_##WIDE(IDENTITY);
    EACH_RESULT(RESET)
#if POSITIONS
    totals.position = (OPDOCK_VALUE_I64)(LONG_MAX);
#endif
    return totals;
}

#if POSITIONS

#define OPDOCK_LESS_BOOL(a, b) (!(a) & (b))
#if POSITIONS == 1
#define BEATS(WIDE, a, b) OPDOCK_LESS_##WIDE(a, b)
#else
#define BEATS(WIDE, a, b) OPDOCK_LESS_##WIDE(b, a)
#endif
// NaN beats every number, and of equals the first wins.
#define MERGE(slot, TYPE, WIDE, COMBINE, IDENTITY)                                                               \
    const OPDOCK_VALUE_BOOL a_is_nan = !OPDOCK_EQUAL_##WIDE(a.value0, a.value0);                                       \
    const OPDOCK_VALUE_BOOL b_is_nan = !OPDOCK_EQUAL_##WIDE(b.value0, b.value0);                                       \
    const OPDOCK_VALUE_BOOL is_tie = OPDOCK_EQUAL_##WIDE(a.value0, b.value0) | (a_is_nan & b_is_nan);                  \
    const OPDOCK_VALUE_BOOL b_is_better = BEATS(WIDE, b.value0, a.value0) | b_is_nan;                                  \
    const OPDOCK_VALUE_BOOL b_wins = OPDOCK_SELECT_BOOL(is_tie, OPDOCK_LESS_I64(b.position, a.position), b_is_better); \
    a.value0 = OPDOCK_SELECT_##WIDE(b_wins, b.value0, a.value0);                                                 \
    a.position = OPDOCK_SELECT_I64(b_wins, b.position, a.position);
#define WITH_POSITIONS(statement) statement

#else

#define MERGE(slot, TYPE, WIDE, COMBINE, IDENTITY) \
    a.value##slot = OPDOCK_##COMBINE##_##WIDE(a.value##slot, b.value##slot);
#define WITH_POSITIONS(statement)

#endif

static inline Totals merge(Totals a, Totals b) {
    EACH_RESULT(MERGE)
    return a;
}

#define OPDOCK_LOAD(slot, TYPE) LOAD_INPUT(slot, TYPE)
#define OPDOCK_STORE(slot, TYPE, result) values.value##slot = result
// The splits' positions are input 1 of the launch that merges them.
#if GIVEN_POSITIONS
#define POSITION(counted) v1
#else
#define POSITION(counted) (counted)
#endif
// Declares `values`, as the program computes them.
#define COMPUTE(counted)                                 \
    Totals values;                                       \
    PROGRAM                                              \
    WITH_POSITIONS(values.position = POSITION(counted));

// Writes `count` lanes of `totals`, along dimension 0 from `at`.
#define WRITE_LANES(slot, TYPE, value) \
    STORE(TYPE, output##slot, at[INPUTS + slot] + get_group_id(1) * P.split_step, STEP(INPUTS + slot, 0), count, value)
#define WRITE_RESULT(slot, TYPE, WIDE, COMBINE, IDENTITY) \
    if (P.split_step) {                                   \
        WRITE_LANES(slot, WIDE, totals.value##slot);      \
    } else {                                              \
        WRITE_LANES(slot, TYPE, totals.value##slot);      \
    }
#define WRITE_TOTALS                                      \
    EACH_RESULT(WRITE_RESULT)                             \
    WITH_POSITIONS(WRITE_LANES(1, I64, totals.position));

#define DECLARE_RANGES                                                                                             \
    const long first_unit = GROUP_NUMBER * P.share, end_unit = AT_MOST(first_unit + P.share, P.units);             \
    const long first_step = get_group_id(1) * P.steps_each, end_step = AT_MOST(first_step + P.steps_each, P.steps)

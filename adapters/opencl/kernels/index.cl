// `gather` and `scatter`. The table is the tensor that is indexed, and the values lie at the indices' positions.
//
// TYPE           the elements'
// INDICES        how many index tensors there are; INDEX_BUFFERS declares them, and EACH_INDEX(F) is F(number, type)
// APPLY(t, v)    what to do with an element of the table and of the values, which are both lvalues
// MISS(v)        what to do instead if an index is out of range

typedef JOIN(ITEM_, TYPE) Item;

#define TABLE 0
#define VALUES 1
#define OPERANDS (2 + INDICES)
#define NOWHERE LONG_MIN

// `Indexing::words` in src/kernels/index/walk.rs.
typedef struct {
    long first, end;  // The positions to visit, in row-major order.
    long span;        // How many consecutive ones a work item takes.
    long window;      // How much of the last dimension the work items with one second id take.
    long run, table_run_step, values_run_step;  // A last dimension that is left to `apply_sorted`.
    long counts_from_end, reports;
    long limits[INDICES], index_strides[INDICES];
    long starts[OPERANDS];
    long ndim;
    struct {
        long size, steps[OPERANDS];
    } dims[DIMS];  // The innermost comes first.
} Walk;

#if UNROLLS_DIMS
// Each of a GPU's work items would copy the whole walk to slow memory to index it with a variable.
#define EACH_OUTER_DIM(end) UNROLL for (int dim = 1; dim < DIMS; dim++) if (dim < (end))
#else
#define EACH_OUTER_DIM(end) for (int dim = 1; dim < (end); dim++)
#endif

// Sets each operand's offset for a position. Gives how many positions are left in its row.
static inline __attribute__((always_inline)) long find_position(const Walk *walk, long position, long first_column,
                                                                long width, long *at) {
    const long column = take_digit(&position, width);
    UNROLL for (int it = 0; it < OPERANDS; it++) {
        at[it] = walk->starts[it] + (first_column + column) * walk->dims[0].steps[it];
    }
    EACH_OUTER_DIM(walk->ndim) {
        const long digit = take_digit(&position, walk->dims[dim].size);
        UNROLL for (int it = 0; it < OPERANDS; it++) at[it] += digit * walk->dims[dim].steps[it];
    }
    return width - column;
}

static inline long follow_index(const Walk *walk, __global Fault *fault, int which, long index, long place) {
    const long limit = walk->limits[which];
    const long counted = index < 0 && walk->counts_from_end ? index + limit : index;
    if ((ulong)counted >= (ulong)limit) {
        if (walk->reports) report_bad_index(fault, which, index, limit);
        return NOWHERE;
    }
    return place == NOWHERE ? NOWHERE : place + counted * walk->index_strides[which];
}

// Moves `place` by one index, read `column` steps after `at`.
#define INDEX_AT(which) at[2 + which] + column * walk.dims[0].steps[2 + which]
#define FOLLOW(which, type) \
    place = follow_index(&walk, fault, which, ((__global const type *)index##which)[INDEX_AT(which)], place);
#define IS_STILL(which, type) &&walk.dims[0].steps[2 + which] == 0

#if defined(WALK)

__kernel void KERNEL(__global Item *restrict table, __global Item *restrict values, INDEX_BUFFERS __global Fault *fault,
                     const Walk walk) {
    const long first_column = get_global_id(1) * walk.window;
    const long width = AT_MOST(walk.window, walk.dims[0].size - first_column);
    const long end = width == walk.dims[0].size ? walk.end : walk.end / walk.dims[0].size * width;
    const long table_step = walk.dims[0].steps[TABLE], values_step = walk.dims[0].steps[VALUES];
    const bool has_one_index = true EACH_INDEX(IS_STILL);
    for (long start = get_global_id(0) * walk.span; start < end; start += get_global_size(0) * walk.span) {
        const long stop = AT_MOST(start + walk.span, end);
        for (long position = start; position < stop;) {
            long at[OPERANDS];
            const long left = find_position(&walk, position, first_column, width, at);
            const long count = AT_MOST(left, stop - position);
            __global Item *row = values + at[VALUES];
            position += count;
            if (has_one_index && table_step == 1 && values_step == 1) {
                long column = 0, place = at[TABLE];
                EACH_INDEX(FOLLOW)
                if (place == NOWHERE) {
                    for (; column < count; column++) MISS(row[column]);
                } else {
                    for (; column < count; column++) APPLY(table[place + column], row[column]);
                }
                continue;
            }
            for (long column = 0; column < count; column++) {
                long place = at[TABLE] + column * table_step;
                EACH_INDEX(FOLLOW)
                if (place == NOWHERE) {
                    MISS(row[column * values_step]);
                } else {
                    APPLY(table[place], row[column * values_step]);
                }
            }
        }
    }
}

#elif defined(LOCATE)

// Writes each position's place in the table, to be sorted.
__kernel void KERNEL(__global long *places, INDEX_BUFFERS __global Fault *fault, const Walk walk) {
    for (long item = get_global_id(0); item < walk.end - walk.first; item += get_global_size(0)) {
        long at[OPERANDS];
        find_position(&walk, walk.first + item, 0, walk.dims[0].size, at);
        long column = 0, place = at[TABLE];
        EACH_INDEX(FOLLOW)
        places[item] = place;
    }
}

#else

// `places` is in order, and `origins` says where each was. The last of equal ones applies them all, oldest first.
__kernel void KERNEL(__global Item *table, __global const Item *values, __global const long *places,
                     __global const long *origins, const Walk walk) {
    const long count = walk.end - walk.first;
    for (long item = get_global_id(0); item < count * walk.run; item += get_global_size(0)) {
        long last = item;
        const long column = take_digit(&last, walk.run), place = places[last];
        if (place == NOWHERE || (last + 1 < count && places[last + 1] == place)) continue;
        long entry = last;
        while (COMBINES && entry > 0 && places[entry - 1] == place) entry--;
        Item result = table[place + column * walk.table_run_step];
        for (; entry <= last; entry++) {
            long at[OPERANDS];
            find_position(&walk, walk.first + origins[entry], 0, walk.dims[0].size, at);
            APPLY(result, values[at[VALUES] + column * walk.values_run_step]);
        }
        table[place + column * walk.table_run_step] = result;
    }
}

#endif

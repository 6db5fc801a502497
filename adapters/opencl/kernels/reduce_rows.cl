// `map_reduce` on a CPU, with the lanes in dimension 1. A unit is one result, and a step is a piece of a row.
// `cut` is the number of pieces in a row.

#define ALONG 1
#define PIECE (RUN * LANES)

static inline Totals first_lanes(Totals totals, int count) {
    const OPDOCK_VALUE_BOOL is_element = LANE_NUMBERS < count;
    const Totals nothing = identity();
#define KEEP(slot, TYPE, WIDE, COMBINE, IDENTITY) \
    totals.value##slot = OPDOCK_SELECT_##WIDE(is_element, totals.value##slot, nothing.value##slot);
    EACH_RESULT(KEEP)
    WITH_POSITIONS(totals.position = OPDOCK_SELECT_I64(is_element, totals.position, nothing.position));
    return totals;
}

// The result is in lane 0.
static inline Totals merge_lanes(Totals totals) {
    Totals other;
#define FOLD(slot, TYPE, WIDE, COMBINE, IDENTITY) other.value##slot = totals.value##slot.UPPER_HALF;
#define FOLD_ALL                                                 \
    EACH_RESULT(FOLD)                                            \
    WITH_POSITIONS(other.position = totals.position.UPPER_HALF); \
    totals = merge(totals, other);
#define UPPER_HALF s89abcdef01234567
    FOLD_ALL
#undef UPPER_HALF
#define UPPER_HALF s45670123cdef89ab
    FOLD_ALL
#undef UPPER_HALF
#define UPPER_HALF s23016745ab89efcd
    FOLD_ALL
#undef UPPER_HALF
#define UPPER_HALF s1032547698badcfe
    FOLD_ALL
    return totals;
}

KERNEL(reduce_rows) {
    DECLARE_RANGES;
    NO_UNROLL for (long unit = first_unit; unit < end_unit; unit++) {
        long index = unit;
        const long x = take_digit(&index, SIZE(0));
        START(origin);
        MOVE(origin, 0, x);
        MOVE_OUTER(origin, index, 2, P.kept_end);

        Totals top = identity(), middle = identity();
        NO_UNROLL for (long step = first_step; step < end_step; step++) {
            long index = step;
            const long first = take_digit(&index, P.cut) * PIECE, end = AT_MOST(first + PIECE, SIZE(1));
            const long row_position = index * SIZE(1);
            COPY(at, origin);
            MOVE(at, 1, first);
            MOVE_OUTER(at, index, P.kept_end, P.nest.rank);
            Totals run = identity();
            NO_UNROLL for (long y = first; y < end; y += LANES) {
                const int count = AT_MOST(end - y, LANES);
                COMPUTE(row_position + y + OPDOCK_CONVERT(OPDOCK_VALUE_I64, LANE_NUMBERS))
                run = merge(run, count == LANES ? values : first_lanes(values, count));
                MOVE(at, 1, LANES);
            }
            middle = merge(middle, run);
            if ((step & (RUN - 1)) == RUN - 1) {
                top = merge(top, middle);
                middle = identity();
            }
        }

        const Totals totals = merge_lanes(merge(top, middle));
        const int count = 1;
        COPY(at, origin);
        WRITE_TOTALS
    }
}

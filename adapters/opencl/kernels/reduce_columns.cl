// `map_reduce` on a CPU, with the lanes in dimension 0. A unit is a panel of results side by side, so that memory is
// read in long runs, and a step is one row of it. `cut` is the number of panels across, and `order` their width.

#define ALONG 0
#define EACH_VECTOR NO_UNROLL for (long vector = 0; vector < vectors; vector++)

KERNEL(reduce_columns) {
    DECLARE_RANGES;
    Totals top[PANEL], middle[PANEL], run[PANEL];
    NO_UNROLL for (long unit = first_unit; unit < end_unit; unit++) {
        long index = unit;
        const long left = take_digit(&index, P.cut) * P.order, width = AT_MOST(P.order, SIZE(0) - left);
        const long vectors = (width + LANES - 1) / LANES;
        START(origin);
        MOVE(origin, 0, left);
        MOVE_OUTER(origin, index, 2, P.kept_end);

        EACH_VECTOR top[vector] = middle[vector] = run[vector] = identity();
        NO_UNROLL for (long step = first_step; step < end_step; step++) {
            long index = step;
            const long y = take_digit(&index, SIZE(1));
            COPY(at, origin);
            MOVE(at, 1, y);
            MOVE_OUTER(at, index, P.kept_end, P.nest.rank);
            EACH_VECTOR {
                const int count = AT_MOST(width - vector * LANES, LANES);
                COMPUTE((OPDOCK_I64)(step))
                run[vector] = merge(run[vector], values);
                MOVE(at, 0, LANES);
            }
            if ((step & (RUN - 1)) == RUN - 1) {
                EACH_VECTOR {
                    middle[vector] = merge(middle[vector], run[vector]);
                    run[vector] = identity();
                    if ((step & (RUN * RUN - 1)) == RUN * RUN - 1) {
                        top[vector] = merge(top[vector], middle[vector]);
                        middle[vector] = identity();
                    }
                }
            }
        }

        COPY(at, origin);
        EACH_VECTOR {
            const int count = AT_MOST(width - vector * LANES, LANES);
            const Totals totals = merge(top[vector], merge(middle[vector], run[vector]));
            WRITE_TOTALS
            MOVE(at, 0, LANES);
        }
    }
}

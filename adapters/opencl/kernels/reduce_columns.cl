// `map_reduce` on a CPU, with the lanes in dimension 0. A unit is a panel of results side by side, so that memory is
// read in long runs, and a step is a band of its rows.
// `cut` is the number of panels across, and `order` their width.

#define ALONG 0
#define BAND 8
#define EACH_VECTOR NO_UNROLL for (long vector = 0; vector < vectors; vector++)

KERNEL(reduce_columns) {
    DECLARE_RANGES;
    const long bands = (SIZE(1) + BAND - 1) / BAND;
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
            const long first = take_digit(&index, bands) * BAND, end = AT_MOST(first + BAND, SIZE(1));
            const long outer_position = index * SIZE(1);
            COPY(corner, origin);
            MOVE(corner, 1, first);
            MOVE_OUTER(corner, index, P.kept_end, P.nest.rank);
            EACH_VECTOR {
                const int count = AT_MOST(width - vector * LANES, LANES);
                Totals band = identity();
                COPY(at, corner);
                NO_UNROLL for (long y = first; y < end; y++) {
                    COMPUTE((OPDOCK_VALUE_I64)(outer_position + y))
                    band = merge(band, values);
                    MOVE(at, 1, 1);
                }
                run[vector] = merge(run[vector], band);
                MOVE(corner, 0, LANES);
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

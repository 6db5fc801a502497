// `map_reduce` on a GPU. A unit is a few results, each of which a team of work items computes, and a step is a value.
// `cut` is the size of a team, a power of two. If `order` is 1, the members of a team are neighbours, which suits
// memory that is contiguous in dimension 1; if it is 0, neighbours work on neighbouring results.

#define ALONG 0

KERNEL(reduce_groups) {
    __local Totals shared[GROUP];
    DECLARE_RANGES;
    const uint item = get_local_id(0), team_size = P.cut, teams = GROUP / team_size;
    const uint team = P.order ? item / team_size : item % teams;
    const uint member = P.order ? item % team_size : item / teams;
    const uint members_apart = P.order ? 1 : teams;
    long results = SIZE(0);
    EACH_DIM(2, P.kept_end) results *= SIZE(dim);

    for (long unit = first_unit; unit < end_unit; unit++) {
        long index = unit * teams + team;
        const bool has_result = index < results;
        const long x = take_digit(&index, SIZE(0));
        START(origin);
        MOVE(origin, 0, x);
        MOVE_OUTER(origin, index, 2, P.kept_end);

        Totals top = identity(), middle = identity(), run = identity();
        uint taken = 0;
        for (long step = first_step + member; has_result && step < end_step; step += team_size) {
            long index = step;
            const long y = take_digit(&index, SIZE(1));
            COPY(at, origin);
            MOVE(at, 1, y);
            MOVE_OUTER(at, index, P.kept_end, P.nest.rank);
            COMPUTE(step)
            run = merge(run, values);
            if (++taken % RUN == 0) {
                middle = merge(middle, run);
                run = identity();
                if (taken % (RUN * RUN) == 0) {
                    top = merge(top, middle);
                    middle = identity();
                }
            }
        }

        shared[item] = merge(top, merge(middle, run));
        for (uint half_team = team_size / 2; half_team > 0; half_team /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (member < half_team) shared[item] = merge(shared[item], shared[item + half_team * members_apart]);
        }
        if (has_result && member == 0) {
            const Totals totals = shared[item];
            COPY(at, origin);
            WRITE_TOTALS
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}

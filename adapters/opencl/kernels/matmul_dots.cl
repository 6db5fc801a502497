// `matmul` on a CPU, for a few rows, if both operands are contiguous along the depth. Nothing is packed.

static inline Real sum_of_lanes(Lanes lanes) {
    const Lanes eight = lanes + lanes.s89abcdef01234567;
    const Lanes four = eight + eight.s4567012345670123;
    return (four.s0 + four.s1) + (four.s2 + four.s3);
}

// Four elements of the product, from operands that are contiguous along the depth. Columns past `count` repeat.
static inline void four_dots(Real *results, __global const uchar *a, long a_start, __global const uchar *b, long b_start,
                             long column_step, int count, long depth) {
    Lanes totals[4], sums[4];
    long starts[4];
    UNROLL for (int it = 0; it < 4; it++) {
        totals[it] = (Lanes)(0);
        starts[it] = b_start + AT_MOST(it, count - 1) * column_step;
    }
    const long whole = depth & ~15;
    for (long first = 0; first < whole; first += 16 * TERMS) {
        UNROLL for (int it = 0; it < 4; it++) sums[it] = (Lanes)(0);
        NO_UNROLL for (long k = first; k < AT_MOST(first + 16 * TERMS, whole); k += 16) {
            const Lanes factors = LOAD_FACTOR(a, a_start + k, 1, 16);
            UNROLL for (int it = 0; it < 4; it++) sums[it] += factors * LOAD_FACTOR(b, starts[it] + k, 1, 16);
        }
        UNROLL for (int it = 0; it < 4; it++) totals[it] += sums[it];
    }
    if (whole < depth) {
        // The last vector overlaps the one before it. The depth is 16 at least.
        const Lanes factors = LOAD_FACTOR(a, a_start + depth - 16, 1, 16);
        UNROLL for (int it = 0; it < 4; it++) {
            const Lanes terms = factors * LOAD_FACTOR(b, starts[it] + depth - 16, 1, 16);
            totals[it] += JOIN(OPDOCK_SELECT_, REAL)(LANE_NUMBERS >= (int)(whole + 16 - depth), terms, (Lanes)(0));
        }
    }
    UNROLL for (int it = 0; it < 4; it++) results[it] = sum_of_lanes(totals[it]);
}

__kernel void matmul_dots(MATMUL_ARGUMENTS) {
    FOR_EACH_BLOCK(number) {
        const Block block = find_block(&product, number);
        for (int column = 0; column < block.columns; column += 16) {
            const int count = AT_MOST(16, block.columns - column);
            for (int row = 0; row < block.rows; row++) {
                Lanes sums = (Lanes)(0);
                NO_UNROLL for (int lane = 0; lane < count; lane += 4) {
                    four_dots((Real *)&sums + lane, a, block.a + row * product.a.row_step, b,
                              block.b + (column + lane) * product.b.column_step, product.b.column_step, count - lane,
                              block.depth);
                }
                finish(&product, c, output, &block, row, column, count, sums);
            }
        }
    }
}

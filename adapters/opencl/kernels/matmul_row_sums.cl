// `matmul` on a CPU, for one row: adds up the contiguous rows of `b`, each times its element of `a`.
//
// MOST_COLUMNS    of a block

__kernel void matmul_row_sums(MATMUL_ARGUMENTS) {
    FOR_EACH_BLOCK(number) {
        const Block block = find_block(&product, number);
        const int whole = block.columns / 16, rest = block.columns % 16, vectors = (block.columns + 15) / 16;
        Lanes totals[MOST_COLUMNS / 16], sums[MOST_COLUMNS / 16];
        for (long first = 0; first < block.depth; first += TERMS) {
            for (int it = 0; it < vectors; it++) sums[it] = (Lanes)(0);
            for (long k = first; k < AT_MOST(first + TERMS, block.depth); k++) {
                const Lanes factor = LOAD_FACTOR(a, block.a + k * product.a.column_step, 0, 16);
                const long at = block.b + k * product.b.row_step;
                NO_UNROLL for (int it = 0; it < whole; it++) {
                    PREFETCH(b + (at + 2 * product.b.row_step + it * 16) * FACTOR_BYTES);
                    sums[it] += factor * LOAD_FACTOR(b, at + it * 16, 1, 16);
                }
                if (rest) sums[whole] += factor * LOAD_FACTOR(b, at + whole * 16, 1, rest);
            }
            for (int it = 0; it < vectors; it++) totals[it] = first ? totals[it] + sums[it] : sums[it];
        }
        for (int it = 0; it < vectors; it++) {
            finish(&product, c, output, &block, 0, it * 16, it < whole ? 16 : rest, totals[it]);
        }
    }
}

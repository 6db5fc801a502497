// `matmul` on a GPU. A square of work items loads slices of `a` and `b` into local memory, and each item sums a few
// rows and columns of the block. Those lie SIDE apart, so that neighbours read and write neighbouring elements.
//
// SIDE                        of the square
// ITEM_ROWS, ITEM_COLUMNS     that each item sums
// SLICE                       the depth of a slice

#define ROWS (SIDE * ITEM_ROWS)
#define COLUMNS (SIDE * ITEM_COLUMNS)

// Loads `lines` lines of SLICE elements, of which `width` and `depth` exist; the rest are 0. Neighbouring items follow
// whichever step is shorter. One element of padding keeps them on different banks either way.
static inline void load_slice(__local Real *slice, int lines, __global const uchar *from, long start, long line_step,
                              long depth_step, int width, long depth) {
    const bool follows_depth = abs(depth_step) < abs(line_step) || width == 1;
    for (int it = get_local_id(0); it < lines * SLICE; it += SIDE * SIDE) {
        const int line = follows_depth ? it / SLICE : it % lines;
        const int k = follows_depth ? it % SLICE : it / lines;
        const bool exists = line < width && k < depth;
        slice[k * (lines + 1) + line] = exists ? LOAD_FACTOR(from, start + line * line_step + k * depth_step, 0, 1) : 0;
    }
}

__kernel __attribute__((reqd_work_group_size(SIDE * SIDE, 1, 1))) void matmul_tiled(MATMUL_ARGUMENTS) {
    __local Real a_slice[SLICE * (ROWS + 1)], b_slice[SLICE * (COLUMNS + 1)];
    // Narrowed before it is divided, or Intel's vectoriser for CPUs loses stores.
    const uint item = get_local_id(0), first_row = item / SIDE, first_column = item % SIDE;
    FOR_EACH_BLOCK(number) {
        const Block block = find_block(&product, number);
        Real sums[ITEM_ROWS][ITEM_COLUMNS] = {{0}};
        for (long done = 0; done < block.depth; done += SLICE) {
            load_slice(a_slice, ROWS, a, block.a + done * product.a.column_step, product.a.row_step,
                       product.a.column_step, block.rows, block.depth - done);
            load_slice(b_slice, COLUMNS, b, block.b + done * product.b.row_step, product.b.column_step,
                       product.b.row_step, block.columns, block.depth - done);
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int k = 0; k < SLICE; k++) {
                UNROLL for (int row = 0; row < ITEM_ROWS; row++) {
                    const Real factor = a_slice[k * (ROWS + 1) + first_row + row * SIDE];
                    UNROLL for (int column = 0; column < ITEM_COLUMNS; column++) {
                        sums[row][column] += factor * b_slice[k * (COLUMNS + 1) + first_column + column * SIDE];
                    }
                }
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        UNROLL for (int row = 0; row < ITEM_ROWS; row++) {
            UNROLL for (int column = 0; column < ITEM_COLUMNS; column++) {
                const int block_row = first_row + row * SIDE, block_column = first_column + column * SIDE;
                if (block_row < block.rows && block_column < block.columns) {
                    finish(&product, c, output, &block, block_row, block_column, 1, sums[row][column]);
                }
            }
        }
    }
}

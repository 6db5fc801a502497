// `matmul` on a CPU. A block of `b` is packed into panels that stay in the second cache, and a few rows of `a` at a
// time are multiplied by each panel, in registers.
//
// TILE_ROWS, TILE_VECTORS         the sums that the registers hold; 1 or 2 vectors
// MOST_DEPTH, MOST_COLUMNS        of a packed block
// MOST_ROWS                       of a block
// SLAB_VECTORS                    how many vectors of rows of `a` are packed at once, if it must be

#define SLAB_ROWS (SLAB_VECTORS * 16)
#define BLOCK_VECTORS (MOST_COLUMNS / 16)
// A CPU does not foresee the jump from one short row to the next.
#define ROWS_AHEAD 8

// One for each work group. src/kernels/matmul/plan.rs has its size.
typedef struct {
    Lanes b[MOST_DEPTH * BLOCK_VECTORS];
    Lanes a[MOST_DEPTH * SLAB_VECTORS];
    // The sums over the depth so far.
    Lanes sums[MOST_ROWS * BLOCK_VECTORS];
} Scratch;

static inline __attribute__((always_inline)) void transpose(Lanes *square) {
    UNROLL for (int turn = 0; turn < 4; turn++) {
        Lanes next[16];
        UNROLL for (int pair = 0; pair < 8; pair++) {
            next[pair] = (Lanes)(square[2 * pair].even, square[2 * pair + 1].even);
            next[pair + 8] = (Lanes)(square[2 * pair].odd, square[2 * pair + 1].odd);
        }
        UNROLL for (int it = 0; it < 16; it++) square[it] = next[it];
    }
}

// Widens `width` lines of `depth` elements into panels, each of which has `vectors` vectors for each step of depth.
// Lanes past `width` get zeros or copies.
static inline __attribute__((always_inline)) void pack(__global Lanes *panels, int vectors, __global const uchar *from,
                                                       long start, long line_step, long depth_step, int width,
                                                       int depth) {
#define PACKED(vector, k) panels[((vector) / vectors * depth + (k)) * vectors + (vector) % vectors]
    const int filled = (width + 15) / 16;
    int done = 0;
    if (depth_step == 1 && line_step != 1) {
        done = depth & ~15;
        for (int vector = 0; vector < filled; vector++) {
            for (int k = 0; k < done; k += 16) {
                Lanes square[16];
                UNROLL for (int it = 0; it < 16; it++) {
                    square[it] = LOAD_FACTOR(from, start + AT_MOST(vector * 16 + it, width - 1) * line_step + k, 1, 16);
                }
                transpose(square);
                UNROLL for (int it = 0; it < 16; it++) PACKED(vector, k + it) = square[it];
            }
        }
    }
    const int contiguous = line_step == 1 ? width / 16 : 0;
    for (int k = done; k < depth; k++) {
        const long at = start + k * depth_step;
        NO_UNROLL for (int vector = 0; vector < contiguous; vector++) {
            PREFETCH(from + (at + ROWS_AHEAD * depth_step + vector * 16) * FACTOR_BYTES);
            PACKED(vector, k) = LOAD_FACTOR(from, at + vector * 16, 1, 16);
        }
        NO_UNROLL for (int vector = contiguous; vector < filled; vector++) {
            const int count = AT_MOST(16, width - vector * 16);
            PACKED(vector, k) = LOAD_FACTOR(from, at + vector * 16 * line_step, line_step, count);
        }
    }
}

// Sets or adds to a tile of `sums`, `vectors` wide. Rows past `rows` repeat the last.
static inline __attribute__((always_inline)) void multiply_tile(__global Lanes *sums, bool adds, int vectors,
                                                                __global const Real *a, long row_step, int depth_step,
                                                                int rows, __global const Lanes *panel, int depth) {
    Lanes tile[TILE_ROWS][TILE_VECTORS];
    __global const Real *factors[TILE_ROWS];
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
        factors[row] = a + AT_MOST(row, rows - 1) * row_step;
        UNROLL for (int it = 0; it < TILE_VECTORS; it++) tile[row][it] = (Lanes)(0);
    }
    NO_UNROLL for (long k = 0; k < depth; k++) {
        UNROLL for (int row = 0; row < TILE_ROWS; row++) {
            UNROLL for (int it = 0; it < TILE_VECTORS; it++) {
                if (it < vectors) tile[row][it] += factors[row][k * depth_step] * panel[k * TILE_VECTORS + it];
            }
        }
    }
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
        UNROLL for (int it = 0; it < TILE_VECTORS; it++) {
            __global Lanes *sum = sums + row * BLOCK_VECTORS + it;
            if (it < vectors) *sum = adds ? *sum + tile[row][it] : tile[row][it];
        }
    }
}

// The same for a strip of tiles, one for each panel.
static inline __attribute__((always_inline)) void multiply_strip(__global Lanes *sums, bool adds, int vectors,
                                                                 __global const Real *a, long row_step, int depth_step,
                                                                 int rows, __global const Lanes *panels, int depth) {
    int done = 0;
    NO_UNROLL for (; done + TILE_VECTORS <= vectors; done += TILE_VECTORS) {
        multiply_tile(sums + done, adds, TILE_VECTORS, a, row_step, depth_step, rows, panels + done * depth, depth);
    }
    if (TILE_VECTORS == 2 && done < vectors) {
        multiply_tile(sums + done, adds, 1, a, row_step, depth_step, rows, panels + done * depth, depth);
    }
}

__kernel void matmul_packed(MATMUL_ARGUMENTS) {
    __global Scratch *own = (__global Scratch *)scratch + get_group_id(0);
    const bool packs_a = WIDENS || product.a.column_step != 1;
    FOR_EACH_BLOCK(number) {
        const Block block = find_block(&product, number);
        const int vectors = (block.columns + 15) / 16;
        const long steps = (block.depth + MOST_DEPTH - 1) / MOST_DEPTH;
        const int step_depth = ((block.depth + steps - 1) / steps + 15) & ~15;
        for (long done = 0; done < block.depth; done += step_depth) {
            const int depth = AT_MOST(step_depth, block.depth - done);
            const long b_start = block.b + done * product.b.row_step;
            pack(own->b, TILE_VECTORS, b, b_start, product.b.column_step, product.b.row_step, block.columns, depth);
            for (int row = 0; row < block.rows; row += TILE_ROWS) {
                const long a_start = block.a + row * product.a.row_step + done * product.a.column_step;
                const int rows = AT_MOST(TILE_ROWS, block.rows - row);
                // With one step, the same few rows of scratch serve every strip, and stay in the first cache.
                __global Lanes *sums = own->sums + (steps > 1 ? row * BLOCK_VECTORS : 0);
                if (packs_a) {
                    if (row % SLAB_ROWS == 0) {
                        const int width = AT_MOST(SLAB_ROWS, block.rows - row);
                        pack(own->a, SLAB_VECTORS, a, a_start, product.a.row_step, product.a.column_step, width, depth);
                    }
                    // A whole tile's rows keep the offsets constant. Any past `rows` give sums that are not used.
                    __global const Real *strip = (__global const Real *)own->a + row % SLAB_ROWS;
                    multiply_strip(sums, done > 0, vectors, strip, 1, SLAB_ROWS, TILE_ROWS, own->b, depth);
                } else {
                    __global const Real *strip = (__global const Real *)a + a_start;
                    multiply_strip(sums, done > 0, vectors, strip, product.a.row_step, 1, rows, own->b, depth);
                }
                if (done + depth < block.depth) continue;
                NO_UNROLL for (int it = 0; it < rows; it++) {
                    NO_UNROLL for (int column = 0; column < block.columns; column += 16) {
                        const Lanes lanes = sums[it * BLOCK_VECTORS + column / 16];
                        finish(&product, c, output, &block, row + it, column, AT_MOST(16, block.columns - column), lanes);
                    }
                }
            }
        }
    }
}

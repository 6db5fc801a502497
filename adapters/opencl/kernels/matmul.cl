// What the kernels of `matmul` share. Each cuts the output into blocks, and a work group takes some of them.
//
// REAL                          the type in which elements are multiplied
// LOAD_FACTOR, FACTOR_BYTES     `LOAD` for the type of `a` and `b`, and its size
// LOAD_RESULT, STORE_RESULT     `LOAD` and `STORE` for the type of `c` and the output

#pragma OPENCL FP_CONTRACT ON

// A CPU's lane sums this many terms before it starts afresh, which slows the growth of the error.
#define TERMS 256

typedef JOIN(ITEM_, REAL) Real;
typedef JOIN(OPDOCK_VALUE_, REAL) Lanes;

// `Operand` in src/kernels/matmul/product.rs.
typedef struct {
    long start, batch_steps[2], row_step, column_step;
} Operand;

// `Launcher::launch` in src/kernels/matmul/mod.rs.
typedef struct {
    long batch[2], rows, columns, depth;
    long block_rows, block_columns, row_blocks, column_blocks;
    long parts, part_depth;  // With more than one part, each one's sums go to a matrix of their own.
    long blocks, blocks_in_group;
    long first_group;  // Of this launch, since a call with much work is cut into several.
    long alpha, beta, has_c;
    Operand a, b, c, output;
} Product;

#define MATMUL_ARGUMENTS                                                                               \
    __global const uchar *a, __global const uchar *b, __global const uchar *c, __global uchar *output, \
        __global uchar *scratch, const Product product

// Part of the depth for one block, and the offset at which it starts in each tensor.
typedef struct {
    long a, b, c, output, depth;
    int rows, columns;
} Block;

static inline long offset_in(const Operand *operand, const long *batch, long row, long column) {
    return operand->start + batch[0] * operand->batch_steps[0] + batch[1] * operand->batch_steps[1] +
           row * operand->row_step + column * operand->column_step;
}

static inline Block find_block(const Product *product, long number) {
    const long column = take_digit(&number, product->column_blocks) * product->block_columns;
    const long row = take_digit(&number, product->row_blocks) * product->block_rows;
    long batch[2];
    batch[1] = take_digit(&number, product->batch[1]);
    batch[0] = take_digit(&number, product->batch[0]);
    const long done = number * product->part_depth;
    const long part_size = product->batch[0] * product->batch[1] * product->rows * product->columns;
    const Block block = {
        offset_in(&product->a, batch, row, done),
        offset_in(&product->b, batch, done, column),
        offset_in(&product->c, batch, row, column),
        offset_in(&product->output, batch, row, column) + number * part_size,
        AT_MOST(product->part_depth, product->depth - done),
        (int)AT_MOST(product->block_rows, product->rows - row),
        (int)AT_MOST(product->block_columns, product->columns - column),
    };
    return block;
}

#define FOR_EACH_BLOCK(number)                                                                            \
    for (long number = (product.first_group + (long)get_group_id(0)) * product.blocks_in_group,           \
              end_of_blocks = AT_MOST(number + product.blocks_in_group, product.blocks);                  \
         number < end_of_blocks; number++)

static inline Real real_of_bits(long bits) {
#if IS_F64
    return as_double(bits);
#else
    return as_float((int)bits);
#endif
}

// Stores `alpha * sums + beta * c` for `count` columns of one of the block's rows.
static inline __attribute__((always_inline)) void finish(const Product *product, __global const uchar *c,
                                                         __global uchar *output, const Block *block, int row,
                                                         int column, int count, Lanes sums) {
    Lanes result = real_of_bits(product->alpha) * sums;
    if (product->has_c) {
        const long at = block->c + row * product->c.row_step + column * product->c.column_step;
        result += real_of_bits(product->beta) * LOAD_RESULT(c, at, product->c.column_step, count);
    }
    const long at = block->output + row * product->output.row_step + column * product->output.column_step;
    STORE_RESULT(output, at, product->output.column_step, count, result);
}

// `matmul`. Rows and columns are first copied out as dense f64, so one product serves every dtype and layout.

#include <stdlib.h>

#include "reference.h"

// How many rows share each copy of a column.
enum { ROWS = 32 };

static char *element(const opdock_tensor *matrix, int64_t batch, int64_t row, int64_t column) {
    block at = {.ndim = 4, .position = {batch / matrix->shape[1], batch % matrix->shape[1], row, column}, .count = 1};
    return address_of(matrix, &at);
}

static void read_f64(const opdock_tensor *matrix, const char *first, int64_t step, int64_t count, value *values) {
    load(type_of(matrix->dtype), first, step, count, values);
    if (matrix->dtype.bits == 64) return;
    for (int64_t i = 0; i < count; i++) values[i] = (value){.f64 = values[i].f32};
}

// The dot product, in several sums, so that an addition need not wait for the one before it.
static double dot(const value *a, const value *b, int64_t count) {
    double sums[4] = {0};
    for (; count >= 4; count -= 4, a += 4, b += 4) {
        for (int lane = 0; lane < 4; lane++) sums[lane] += a[lane].f64 * b[lane].f64;
    }
    for (int64_t i = 0; i < count; i++) sums[0] += a[i].f64 * b[i].f64;
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

opdock_status reference_matmul(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_matmul_args *args = slots;
    const opdock_tensor *a = args->a, *b = args->b, *c = args->c, *out = args->output;
    element_type type = type_of(out->dtype);
    int64_t depth = a->shape[3];
    int64_t most_rows = out->shape[2] < ROWS ? out->shape[2] : ROWS;
    value *column_of_b = malloc((1 + most_rows) * depth * sizeof(value));
    if (!column_of_b) return call->host->fail(OPDOCK_OUT_OF_MEMORY, "no memory for the rows of a product");
    value *rows_of_a = column_of_b + depth;
    value results[ROWS];
    for (int64_t batch = 0; batch < out->shape[0] * out->shape[1]; batch++) {
        for (int64_t top = 0; top < out->shape[2]; top += ROWS) {
            int64_t rows = out->shape[2] - top < ROWS ? out->shape[2] - top : ROWS;
            for (int64_t row = 0; row < rows; row++) {
                read_f64(a, element(a, batch, top + row, 0), a->strides[3], depth, rows_of_a + row * depth);
            }
            for (int64_t column = 0; column < out->shape[3]; column++) {
                read_f64(b, element(b, batch, 0, column), b->strides[2], depth, column_of_b);
                if (c) read_f64(c, element(c, batch, top, column), c->strides[2], rows, results);
                for (int64_t row = 0; row < rows; row++) {
                    value sum = {.f64 = args->alpha * dot(rows_of_a + row * depth, column_of_b, depth)};
                    if (c) sum.f64 += args->beta * results[row].f64;
                    results[row] = cast(sum, F64, type);
                }
                store(type, element(out, batch, top, column), out->strides[2], rows, results);
            }
        }
    }
    free(column_of_b);
    return OPDOCK_OK;
}

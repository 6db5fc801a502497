// Faults of an embedding update, in f32. The kernel waits for its stream and then runs at once.

#include <math.h>
#include <stdlib.h>

#include "faulty.h"

typedef const opdock_embedding_bags_apply_args *arguments;

static const opdock_tensor *item(const opdock_list *list, int64_t index) {
    return ((const opdock_tensor *const *)list->items)[index];
}

static int64_t table_of(arguments args, int64_t piece) {
    return args->piece_table_map ? ((const int64_t *)args->piece_table_map->items)[piece] : piece;
}

static int64_t row_at(arguments args, int64_t piece, int64_t index) {
    sim_tensor rows = sim_tensor_from(item(args->rows, piece));
    return ((int64_t *)rows.data)[index * rows.strides[0]];
}

static int has_bad_row(arguments args) {
    int64_t limit = 0;
    for (int64_t piece = args->rows->count - 1; piece >= 0; piece--) {
        int64_t rows = item(args->weights, table_of(args, piece))->shape[0];
        if (rows > limit || !has("checks_rows_against_the_largest_table")) limit = rows;
        for (int64_t index = 0; index < item(args->rows, piece)->shape[0]; index++) {
            if (row_at(args, piece, index) < 0 || row_at(args, piece, index) >= limit) return 1;
        }
    }
    return 0;
}

// The least that any piece names, so that a huge table is quick.
static int64_t first_row(arguments args) {
    int64_t first = INT64_MAX;
    for (int64_t piece = 0; piece < args->rows->count; piece++) {
        for (int64_t index = 0; index < item(args->rows, piece)->shape[0]; index++) {
            int64_t row = row_at(args, piece, index);
            if (row >= 0 && row < first) first = row;
        }
    }
    return first;
}

// Applies `gradient` and clears it.
static void update(arguments args, int64_t table, int64_t row, float *gradient) {
    sim_tensor weights = sim_tensor_from(item(args->weights, table));
    int64_t width = weights.shape[1];
    float rate = (float)args->learning_rate, squares = 0;
    if (args->states) {
        sim_tensor states = sim_tensor_from(item(args->states, table));
        for (int64_t column = 0; column < width; column++) squares += gradient[column] * gradient[column];
        rate /= sqrtf(*sim_f32_at(&states, row) += squares / (float)width) + (float)args->eps;
    }
    for (int64_t column = 0; column < width; column++) {
        int64_t start = has("finds_rows_with_32_bits") ? row * width & INT32_MAX : row * width;
        *sim_f32_at(&weights, start + column) -= rate * gradient[column];
        gradient[column] = 0;
    }
}

static void update_row(arguments args, int64_t table, int64_t row, int64_t width) {
    float gradient[width];
    memset(gradient, 0, sizeof gradient);
    for (int64_t piece = 0; piece < args->rows->count; piece++) {
        if (table_of(args, piece) != table) continue;
        sim_tensor gradients = sim_tensor_from(item(args->gradients, piece));
        for (int64_t index = 0; index < gradients.shape[0]; index++) {
            if (row_at(args, piece, index) != row) continue;
            for (int64_t column = 0; column < width; column++) {
                gradient[column] += *sim_f32_at(&gradients, index * width + column);
            }
        }
        if (has("updates_a_shared_table_twice")) update(args, table, row, gradient);
    }
    update(args, table, row, gradient);
}

static opdock_status apply(void *user, const opdock_call *call, const void *slots) {
    arguments args = slots;
    if (!sim_is_f32(item(args->weights, 0)) || !sim_is_f32(item(args->gradients, 0)) ||
        item(args->rows, 0)->dtype.bits != 64) {
        return sim_host->fail(OPDOCK_UNSUPPORTED, "only f32 and i64");
    }
    sim_host->context_synchronize(call->context);
    int is_bad = has_bad_row(args);
    for (int64_t table = 0; table < args->weights->count; table++) {
        if (is_bad && !has("reports_a_bad_row_after_updating")) break;
        const int64_t *shape = item(args->weights, table)->shape;
        for (int64_t row = first_row(args); row < shape[0]; row++) update_row(args, table, row, shape[1]);
    }
    return is_bad ? sim_host->fail(OPDOCK_OUT_OF_RANGE, "a row is outside its table") : OPDOCK_OK;
}

void register_embedding(opdock_registrar *registrar) {
    sim_register_kernel(registrar, "embedding_bags_apply", apply, sizeof(opdock_embedding_bags_apply_args));
}

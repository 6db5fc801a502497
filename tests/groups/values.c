// Every collective, reduction and dtype against plain arithmetic, on the context's device.

#include "rank.h"

#include <math.h>

enum { MAX_RANKS = 8 };

// Exact for the values used here.
static void encode(opdock_dtype dtype, double value, char *to) {
    float single = (float)value;
    uint32_t bits;
    memcpy(&bits, &single, 4);
    int64_t word = isnan(value) ? 0 : (int64_t)value;
    if (dtype.code == OPDOCK_DTYPE_BFLOAT) word = bits >> 16;
    if (dtype.code == OPDOCK_DTYPE_FLOAT && dtype.bits == 64) memcpy(&word, &value, 8);
    if (dtype.code == OPDOCK_DTYPE_FLOAT && dtype.bits == 32) word = bits;
    if (dtype.code == OPDOCK_DTYPE_FLOAT && dtype.bits == 16) {
        word = (bits >> 16 & 0x8000) | (value == 0 ? 0 : ((bits & 0x7fffffff) >> 13) - (112 << 10));
    }
    memcpy(to, &word, dtype.bits / 8);
}

static size_t bytes_of(const array *self) { return (size_t)self->count * (self->tensor.dtype.bits / 8); }

static char *encode_all(const array *self, const double *values) {
    char *bytes = malloc(bytes_of(self) + 1);
    opdock_dtype dtype = self->tensor.dtype;
    for (int64_t at = 0; at < self->count; at++) encode(dtype, values ? values[at] : 77, bytes + at * (dtype.bits / 8));
    return bytes;
}

array *array_new(opdock_dtype dtype, int64_t count, const double *values) {
    opdock_device_info device = {.struct_size = sizeof device};
    OK(opdock_device_describe(context.device, &device));
    array *self = malloc(sizeof *self);
    // The offset shows up any layer that drops it.
    *self = (array){{NULL, device.location, 1, dtype, &self->count, NULL, 16}, count};
    char *bytes = encode_all(self, values);
    OK(opdock_memory_allocate(&context, 16 + bytes_of(self), 0, OPDOCK_MEMORY_DEVICE, &self->tensor.data));
    OK(opdock_memory_copy(&context, self->tensor.data, 16, bytes, 0, bytes_of(self), OPDOCK_COPY_TO_DEVICE));
    OK(opdock_context_synchronize(&context));
    free(bytes);
    return self;
}

static void download(const array *self, void *to) {
    OK(opdock_memory_copy(&context, to, 0, self->tensor.data, 16, bytes_of(self), OPDOCK_COPY_TO_HOST));
    OK(opdock_context_synchronize(&context));
}

void array_expect(const array *self, const double *values) {
    char *wanted = encode_all(self, values), *got = malloc(bytes_of(self) + 1);
    download(self, got);
    CHECK(memcmp(got, wanted, bytes_of(self)) == 0);
    free(wanted);
    free(got);
}

void array_free(array *self) {
    OK(opdock_memory_free(&context, self->tensor.data, OPDOCK_MEMORY_DEVICE));
    free(self);
}

static void expect_and_free(array *self, const double *values) {
    array_expect(self, values);
    array_free(self);
}

// A view of `*count` elements of an array, from `first` on.
static opdock_tensor part_of(const array *whole, int64_t first, const int64_t *count) {
    opdock_tensor part = whole->tensor;
    part.shape = count;
    part.byte_offset += (uint64_t)first * (part.dtype.bits / 8);
    return part;
}

opdock_status sum_of(opdock_group *group, int64_t *value) {
    array *data = array_new(OPDOCK_I64, 1, &(double){(double)*value});
    opdock_status status = opdock_all_reduce(&context, group, &data->tensor, &data->tensor, OPDOCK_REDUCE_SUM);
    if (status == OPDOCK_OK) download(data, value);
    array_free(data);
    return status;
}

static bool is_float(opdock_dtype dtype) {
    return dtype.code == OPDOCK_DTYPE_FLOAT || dtype.code == OPDOCK_DTYPE_BFLOAT;
}

// Floats stay exact, and 8-bit integers overflow.
static double input_at(opdock_dtype dtype, int64_t rank, int64_t index) {
    uint32_t noise = (uint32_t)(index * 2654435761u + rank * 40503u + 1) * 2246822519u >> 16;
    if (dtype.code == OPDOCK_DTYPE_BOOL) return noise % 2;
    if (is_float(dtype)) return (int)(noise % 7) - 3;
    return dtype.code == OPDOCK_DTYPE_UINT ? (int)(noise % 200) : (int)(noise % 200) - 100;
}

static double *inputs(opdock_dtype dtype, int64_t rank, int64_t count, double scale) {
    double *values = malloc((size_t)count * sizeof(double) + 1);
    for (int64_t index = 0; index < count; index++) values[index] = scale * input_at(dtype, rank, index);
    return values;
}

static double combine(int64_t reduction, double first, double second) {
    switch (reduction) {
    case OPDOCK_REDUCE_PRODUCT: return first * second;
    case OPDOCK_REDUCE_MIN: return fmin(first, second);
    case OPDOCK_REDUCE_MAX: return fmax(first, second);
    case OPDOCK_REDUCE_AND: return (double)((int64_t)first & (int64_t)second);
    case OPDOCK_REDUCE_OR: return (double)((int64_t)first | (int64_t)second);
    case OPDOCK_REDUCE_XOR: return (double)((int64_t)first ^ (int64_t)second);
    default: return first + second;
    }
}

static void check_reductions(opdock_group *group, opdock_dtype dtype, int64_t reduction, int64_t part, int64_t root) {
    int64_t rank = describe(group).rank, size = describe(group).size, count = part * size;
    // Scaled so that the average is the sum of the unscaled inputs.
    double *mine = inputs(dtype, rank, count, reduction == OPDOCK_REDUCE_AVERAGE ? (double)size : 1);
    double *wanted = inputs(dtype, 0, count, 1);
    for (int64_t index = 0; index < count; index++) {
        for (int64_t other = 1; other < size; other++) {
            wanted[index] = combine(reduction, wanted[index], input_at(dtype, other, index));
        }
        if (dtype.code == OPDOCK_DTYPE_BOOL) wanted[index] = wanted[index] != 0;
    }
    array *input = array_new(dtype, count, mine), *output = array_new(dtype, count, NULL);
    OK(opdock_reduce(&context, group, &input->tensor, &output->tensor, reduction, root));
    expect_and_free(output, rank == root ? wanted : NULL);
    output = array_new(dtype, count, NULL);
    OK(opdock_all_reduce(&context, group, &input->tensor, &output->tensor, reduction));
    expect_and_free(output, wanted);
    output = array_new(dtype, part, NULL);
    OK(opdock_reduce_scatter(&context, group, &input->tensor, &output->tensor, reduction));
    expect_and_free(output, wanted + rank * part);
    array_expect(input, mine);
    if (root % 2) {
        opdock_tensor own = part_of(input, rank * part, &part);
        OK(opdock_reduce_scatter(&context, group, &input->tensor, &own, reduction));
        memcpy(mine + rank * part, wanted + rank * part, (size_t)part * sizeof(double));
        expect_and_free(input, mine);
    } else {
        OK(opdock_all_reduce(&context, group, &input->tensor, &input->tensor, reduction));
        expect_and_free(input, wanted);
    }
    free(mine);
    free(wanted);
}

// The elements that one rank has for another.
static int64_t count_between(int64_t from, int64_t to, int64_t part, bool uneven) {
    return uneven ? (from + 2 * to + 1) % 3 * part : part;
}

// Fills `values` with what `from` has for `to`, and gives how much that is.
static int64_t fill_between(double *values, opdock_dtype dtype, int64_t from, int64_t to, int64_t part, bool uneven) {
    int64_t count = count_between(from, to, part, uneven);
    for (int64_t index = 0; index < count; index++) values[index] = input_at(dtype, from * MAX_RANKS + to, index);
    return count;
}

static void check_moves(opdock_group *group, opdock_dtype dtype, int64_t part, bool uneven) {
    int64_t rank = describe(group).rank, size = describe(group).size;
    int64_t sends[MAX_RANKS], receives[MAX_RANKS], sent = 0, received = 0, own_start = 0;
    double *mine = malloc((size_t)(2 * size * part + 1) * sizeof(double));
    double *wanted = malloc((size_t)(2 * size * part + 1) * sizeof(double));
    for (int64_t peer = 0; peer < size; peer++) {
        sent += sends[peer] = fill_between(mine + sent, dtype, rank, peer, part, uneven);
        received += receives[peer] = fill_between(wanted + received, dtype, peer, rank, part, uneven);
    }
    array *input = array_new(dtype, sent, mine), *output = array_new(dtype, received, NULL);
    OK(opdock_all_to_all(&context, group, &input->tensor, &output->tensor, uneven ? LIST(size, sends) : NULL,
                         uneven ? LIST(size, receives) : NULL));
    expect_and_free(output, wanted);

    // The same exchange as messages, in two halves whose receives are listed in the other order.
    output = array_new(dtype, received, NULL);
    opdock_tensor views[2][2 * MAX_RANKS];
    const opdock_tensor *lists[2][2 * MAX_RANKS];
    int64_t peers[2 * MAX_RANKS], tags[2][2 * MAX_RANKS], lengths[2][2 * MAX_RANKS];
    for (int side = 0; side < 2; side++) {
        for (int64_t start = 0, piece = 0; piece < 2 * size; piece++) {
            int64_t at = piece ^ side, whole = (side ? receives : sends)[peers[at] = piece / 2];
            lengths[side][at] = (whole + piece % 2) / 2;
            tags[side][at] = piece % 2 ? INT32_MAX : 5;
            views[side][at] = part_of(side ? output : input, start, &lengths[side][at]);
            lists[side][at] = &views[side][at];
            start += lengths[side][at];
        }
    }
    OK(opdock_send_receive(&context, group, LIST(2 * size, lists[0]), LIST(2 * size, peers), LIST(2 * size, tags[0]),
                           LIST(2 * size, lists[1]), LIST(2 * size, peers), LIST(2 * size, tags[1])));
    expect_and_free(output, wanted);
    expect_and_free(input, mine);

    received = 0;
    for (int64_t peer = 0; peer < size; peer++) {
        if (peer == rank) own_start = received;
        received += receives[peer] = fill_between(wanted + received, dtype, peer, 0, part, uneven);
    }
    for (int in_place = 0; in_place < 2; in_place++) {
        for (int64_t at = 0; at < received; at++)
            mine[at] = at >= own_start && at < own_start + receives[rank] ? wanted[at] : 77;
        input = array_new(dtype, received, mine);
        output = in_place ? input : array_new(dtype, received, NULL);
        opdock_tensor own = part_of(input, own_start, &receives[rank]);
        OK(opdock_all_gather(&context, group, &own, &output->tensor, uneven ? LIST(size, receives) : NULL));
        expect_and_free(output, wanted);
        if (!in_place) array_free(input);
    }

    for (int64_t root = uneven; root < size; root += 2) {
        output = array_new(dtype, received, rank == root ? wanted : NULL);
        OK(opdock_broadcast(&context, group, &output->tensor, root));
        expect_and_free(output, wanted);
    }
    free(mine);
    free(wanted);
}

static void check_special_values(opdock_group *group) {
    int64_t rank = describe(group).rank, size = describe(group).size;
    // Added in bf16, the ones would be lost.
    array *data = array_new(OPDOCK_BF16, 1, &(double){rank == 0 ? 256 : rank == size - 1 || rank == 1});
    OK(opdock_all_reduce(&context, group, &data->tensor, &data->tensor, OPDOCK_REDUCE_SUM));
    expect_and_free(data, &(double){size >= 3 ? 258 : 256});
    for (int64_t reduction = OPDOCK_REDUCE_MIN; reduction <= OPDOCK_REDUCE_MAX; reduction++) {
        float got[2];
        data = array_new(OPDOCK_F32, 2, (double[]){rank == 0 ? NAN : 1, rank == size - 1 ? NAN : 1});
        OK(opdock_all_reduce(&context, group, &data->tensor, &data->tensor, reduction));
        download(data, got);
        CHECK(isnan(got[0]) && isnan(got[1]));
        array_free(data);
    }
}

void check_all_values(opdock_group *group) {
    const opdock_dtype dtypes[] = {OPDOCK_F16, OPDOCK_BF16, OPDOCK_F32, OPDOCK_F64, OPDOCK_I8,
                                   OPDOCK_U8,  OPDOCK_I32,  OPDOCK_I64, OPDOCK_BOOL};
    int64_t size = describe(group).size, root = 0;
    CHECK(size <= 5);  // so that products stay exact
    for (size_t which = 0; which < sizeof dtypes / sizeof *dtypes; which++) {
        for (int64_t reduction = OPDOCK_REDUCE_SUM; reduction <= OPDOCK_REDUCE_XOR; reduction++) {
            if (is_float(dtypes[which]) ? reduction >= OPDOCK_REDUCE_AND : reduction == OPDOCK_REDUCE_AVERAGE) continue;
            check_reductions(group, dtypes[which], reduction, 67, root++ % size);
        }
        check_moves(group, dtypes[which], 5, which % 2);
    }
    // Nothing, and then more than any transport moves at once.
    const int64_t parts[] = {0, number("part", 600001)};
    for (int which = 0; which < 2; which++) {
        check_reductions(group, OPDOCK_F64, OPDOCK_REDUCE_AVERAGE, parts[which] / size, size - 1);
        check_reductions(group, OPDOCK_BF16, OPDOCK_REDUCE_SUM, parts[which] / 10, 0);
        check_moves(group, OPDOCK_I64, parts[which], true);
        check_moves(group, OPDOCK_I64, parts[which] / 2, false);
    }
    check_special_values(group);
    OK(opdock_barrier(&context, group));
}

// Two ranks, on the host. Marks are a prime apart, so that a piece in the wrong place shows.
void check_huge_counts(opdock_group *group) {
    const int64_t count = ((int64_t)1 << 31) + 5, step = 1000003, rank = describe(group).rank;
    uint8_t *bytes = calloc((size_t)count, 1);
    CHECK(bytes);
    opdock_tensor data = {bytes, {OPDOCK_LOCATION_HOST, 0}, 1, OPDOCK_U8, &count, NULL, 0};
    if (option("gathers")) {
        // Rank 1 has all but three elements, so both its count and the total pass 2^31.
        const int64_t counts[] = {3, count - 3};
        opdock_tensor own = {bytes + 3 * rank, data.device, 1, OPDOCK_U8, &counts[rank], NULL, 0};
        for (int64_t at = count - 1; at >= 3; at -= step) bytes[at] = (uint8_t)(rank * (at % 199 + 1));
        OK(opdock_all_gather(&context, group, &own, &data, LIST(2, counts)));
        for (int64_t at = count - 1; at >= 3; at -= step) CHECK(bytes[at] == at % 199 + 1);
    } else {
        for (int64_t at = count - 1; at >= 0; at -= step) bytes[at] = (uint8_t)(at % 50 + rank);
        OK(opdock_all_reduce(&context, group, &data, &data, OPDOCK_REDUCE_SUM));
        for (int64_t at = count - 1; at >= 0; at -= step) CHECK(bytes[at] == 2 * (at % 50) + 1);
    }
    free(bytes);
}

enum { LONG_PART = 70001 };

// Requires a part of `output` to hold `first`, `first + step` and so on.
static void expect_series(const array *output, int64_t part, int64_t first, int64_t step) {
    int32_t *got = malloc(bytes_of(output));
    download(output, got);
    for (int64_t at = 0; at < LONG_PART; at++) CHECK(got[part * LONG_PART + at] == first + at * step);
    free(got);
}

void check_long_calls(opdock_group *group) {
    int64_t rank = describe(group).rank, second = 2 * LONG_PART;
    double *values = malloc(2 * LONG_PART * sizeof *values);
    for (int64_t at = 0; at < 2 * LONG_PART; at++) values[at] = (double)(rank + 2 * at);
    array *input = array_new(OPDOCK_I32, 2 * LONG_PART, values), *output = array_new(OPDOCK_I32, 2 * LONG_PART, NULL);
    array *part = array_new(OPDOCK_I32, LONG_PART, values);

    OK(opdock_all_reduce(&context, group, &input->tensor, &output->tensor, OPDOCK_REDUCE_SUM));
    for (int64_t index = 0; index < 2; index++) expect_series(output, index, 1 + 2 * index * second, 4);
    OK(opdock_all_gather(&context, group, &part->tensor, &output->tensor, NULL));
    for (int64_t source = 0; source < 2; source++) expect_series(output, source, source, 2);
    OK(opdock_reduce_scatter(&context, group, &input->tensor, &part->tensor, OPDOCK_REDUCE_SUM));
    expect_series(part, 0, 1 + 2 * rank * second, 4);
    OK(opdock_all_to_all(&context, group, &input->tensor, &output->tensor, NULL, NULL));
    for (int64_t source = 0; source < 2; source++) expect_series(output, source, source + rank * second, 2);
    for (int64_t root = 0; root < 2; root++) {
        array *data = root == rank ? input : output;
        OK(opdock_broadcast(&context, group, &data->tensor, root));
        for (int64_t index = 0; index < 2; index++) expect_series(data, index, root + index * second, 2);
    }
    array_free(input), array_free(output), array_free(part);
    free(values);
}

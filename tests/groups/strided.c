// Every collective on tensors with gaps, in another order, backwards and repeated. The gaps must stay as they are.

#include "rank.h"

// A view of an array, and what each place of that array should hold.
typedef struct view {
    opdock_tensor tensor;
    array *memory;
    int64_t shape[2], strides[2], first;
    double *places;
} view;

typedef enum layout { DENSE, GAPS, TRANSPOSED, BACKWARDS, LAYOUTS } layout;
enum { COLUMNS = 5, UNTOUCHED = 77 };

static int64_t own_rank, ranks;

static int64_t count_of(const view *self) { return self->shape[0] * COLUMNS; }

static double *place_of(const view *self, int64_t index) {
    return &self->places[self->first + index / COLUMNS * self->strides[0] + index % COLUMNS * self->strides[1]];
}

// Small enough that every dtype holds the sum of all ranks.
static double element(int64_t rank, int64_t index) { return (double)((rank * 7 + index) % 31); }

static double sum_at(int64_t index) {
    double sum = 0;
    for (int64_t rank = 0; rank < ranks; rank++) sum += element(rank, index);
    return sum;
}

// Holds this rank's elements if it `is_input`.
static view *view_new(opdock_dtype dtype, layout how, int64_t rows, bool is_input) {
    const int64_t count = rows * COLUMNS, places = 2 * count;
    const int64_t strides[LAYOUTS][2] = {{COLUMNS, 1}, {2 * COLUMNS, 2}, {1, rows}, {-COLUMNS, -1}};
    view *self = malloc(sizeof *self);
    *self = (view){.shape = {rows, COLUMNS}, .strides = {strides[how][0], strides[how][1]}};
    self->first = how == BACKWARDS ? count : 0;
    self->places = malloc((size_t)places * sizeof(double));
    for (int64_t place = 0; place < places; place++) self->places[place] = UNTOUCHED;
    for (int64_t index = 0; is_input && index < count; index++) *place_of(self, index) = element(own_rank, index);
    self->memory = array_new(dtype, places, self->places);
    self->tensor = self->memory->tensor;
    self->tensor.ndim = 2;
    self->tensor.shape = self->shape;
    self->tensor.strides = self->strides;
    self->tensor.byte_offset += (uint64_t)self->first * dtype.bits / 8;
    return self;
}

static void expect_and_free_view(view *self) {
    array_expect(self->memory, self->places);
    array_free(self->memory);
    free(self->places);
    free(self);
}

#define EXPECT(output, value)                                                             \
    do {                                                                                  \
        for (int64_t at = 0; at < count_of(output); at++) *place_of(output, at) = (value); \
        expect_and_free_view(output);                                                     \
    } while (0)

static void check_layouts(opdock_group *group, opdock_dtype dtype, layout in, layout out, int64_t rows) {
    const int64_t part = rows * COLUMNS, root = ranks - 1;
    view *one = view_new(dtype, in, rows, true), *all = view_new(dtype, in, rows * ranks, true), *output;

    output = view_new(dtype, out, rows, false);
    OK(opdock_all_reduce(&context, group, &one->tensor, &output->tensor, OPDOCK_REDUCE_SUM));
    EXPECT(output, sum_at(at));

    output = view_new(dtype, out, rows, true);
    OK(opdock_all_reduce(&context, group, &output->tensor, &output->tensor, OPDOCK_REDUCE_SUM));
    EXPECT(output, sum_at(at));

    output = view_new(dtype, out, rows, false);
    OK(opdock_reduce(&context, group, &one->tensor, &output->tensor, OPDOCK_REDUCE_SUM, root));
    EXPECT(output, own_rank == root ? sum_at(at) : UNTOUCHED);

    output = view_new(dtype, out, rows, true);
    OK(opdock_broadcast(&context, group, &output->tensor, root));
    EXPECT(output, element(root, at));

    output = view_new(dtype, out, rows * ranks, false);
    OK(opdock_all_gather(&context, group, &one->tensor, &output->tensor, NULL));
    EXPECT(output, element(at / part, at % part));

    output = view_new(dtype, out, rows, false);
    OK(opdock_reduce_scatter(&context, group, &all->tensor, &output->tensor, OPDOCK_REDUCE_SUM));
    EXPECT(output, sum_at(own_rank * part + at));

    output = view_new(dtype, out, rows * ranks, false);
    OK(opdock_all_to_all(&context, group, &all->tensor, &output->tensor, NULL, NULL));
    EXPECT(output, element(at / part, own_rank * part + at % part));

    const int64_t next = (own_rank + 1) % ranks, previous = (own_rank + ranks - 1) % ranks;
    output = view_new(dtype, out, rows, false);
    OK(opdock_send_receive(&context, group, LIST(1, &(opdock_tensor *){&one->tensor}), LIST(1, &next), NULL,
                           LIST(1, &(opdock_tensor *){&output->tensor}), LIST(1, &previous), NULL));
    EXPECT(output, element(previous, at));

    expect_and_free_view(one);
    expect_and_free_view(all);
}

// The input is one row, repeated, and is this rank's part of the output.
static void check_a_repeated_input_in_place(opdock_group *group) {
    view *output = view_new(OPDOCK_F32, GAPS, 2 * ranks, true);
    opdock_tensor input = output->tensor;
    input.shape = (int64_t[]){2, COLUMNS};
    input.strides = (int64_t[]){0, 2};
    input.byte_offset += (uint64_t)(own_rank * 2 * output->strides[0]) * sizeof(float);
    OK(opdock_all_gather(&context, group, &input, &output->tensor, NULL));
    EXPECT(output, element(at / (2 * COLUMNS), at / (2 * COLUMNS) * 2 * COLUMNS + at % COLUMNS));
}

void check_strided_values(opdock_group *group) {
    own_rank = describe(group).rank;
    ranks = describe(group).size;
    const opdock_dtype dtypes[] = {OPDOCK_U8, OPDOCK_BF16, OPDOCK_F32, OPDOCK_I64};
    for (int index = 0; index < 4; index++) {
        for (int in = 0; in < LAYOUTS; in++) {
            // The ranks' layouts differ. Two rows are copied run by run, and seven by a kernel.
            layout out = (layout)((in + index + own_rank) % LAYOUTS);
            check_layouts(group, dtypes[index], (layout)in, out, 2);
            check_layouts(group, dtypes[index], (layout)in, out, 7);
        }
    }
    check_a_repeated_input_in_place(group);
}

// A kernel as release 1.0 let an adapter write it, which takes its tensors to be contiguous.
static opdock_status dense_all_reduce(void *user, const opdock_call *call, const void *arguments) {
    (void)user;
    const opdock_all_reduce_args *args = arguments;
    const opdock_tensor *input = args->input, *output = args->output;
    CHECK(input->strides[0] == COLUMNS && input->strides[1] == 1);
    CHECK(output->strides[0] == COLUMNS && output->strides[1] == 1);
    uint64_t bytes = (uint64_t)input->shape[0] * COLUMNS * input->dtype.bits / 8;
    relayed++;
    return opdock_memory_copy(call->context, output->data, output->byte_offset, input->data, input->byte_offset, bytes,
                              OPDOCK_COPY_ON_DEVICE);
}

static opdock_status register_dense_kernel(void *user, const opdock_host *host, opdock_registrar *registrar) {
    (void)user;
    OK(host->adapter_declare(registrar, 1, 0, "dense"));
    opdock_kernel_desc desc = {.struct_size = sizeof desc, .op = "all_reduce", .device_kind = option("device")};
    desc.args_size = sizeof(opdock_all_reduce_args);
    desc.run = dense_all_reduce;
    return host->kernel_register(registrar, &desc);
}

void check_a_kernel_gets_no_strides(void) {
    opdock_group *alone;
    OK(opdock_adapter_register(register_dense_kernel, NULL, NULL));
    OK(opdock_group_create(&(opdock_group_desc){.struct_size = sizeof(opdock_group_desc), .size = 1}, &alone));
    for (int how = 0; how < LAYOUTS; how++) {
        view *input = view_new(OPDOCK_F32, (layout)how, 7, true);
        view *output = view_new(OPDOCK_F32, (layout)((how + 1) % LAYOUTS), 7, false);
        OK(opdock_all_reduce(&context, alone, &input->tensor, &output->tensor, OPDOCK_REDUCE_SUM));
        EXPECT(output, element(0, at));
        expect_and_free_view(input);
    }
    CHECK(relayed == LAYOUTS);
    OK(opdock_group_destroy(alone));
}

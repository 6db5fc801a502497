// Seeded random input for the schema parser and the descriptor checks.
// Whatever comes, the answer is a status that blames the input.

#include "random.h"

__extension__ typedef __int128 wide;

static void schemas(void) {
    const char *starts[] = {"", "", "out ", "inout ", "new ", "host ", "out host ", "out out "};
    const char *types[] = {"tensor", "tensor", "tensor?", "tensor[]", "i64",
                           "f64[]?", "group",  "scalar",  "program",  "?", "\xc3\xa9"};
    const char *ends[] = {"", "", "", "", "", " aliases a0", " overlaps a0|a1", " aliases", " aliases |", " (", " )"};
    const char *separators[] = {",", ",", ",", ", ", ";", ",,", ""};
    int accepted = 0;
    for (int round = 0; round < 20000; round++) {
        char text[4096];
        int length = sprintf(text, "fuzz::f%d(", round % 64);
        for (int index = 0, count = (int)below(round % 50 ? 4 : 40); index < count; index++) {
            length += sprintf(text + length, "%s", index ? PICK(separators) : "");
            length += sprintf(text + length, "%s", PICK(starts));
            length += sprintf(text + length, "%s a%d", PICK(types), index);
            length += sprintf(text + length, "%s", PICK(ends));
        }
        strcpy(text + length, ")");
        if (below(8) == 0) text[below((uint64_t)length)] = (char)below(256);
        opdock_op_desc desc = {.struct_size = sizeof desc, .schema = text};
        opdock_status status = opdock_op_define(&desc, NULL);
        CHECK(status == OPDOCK_OK || status == OPDOCK_INVALID_ARGUMENT || status == OPDOCK_ALREADY_EXISTS,
              "%s", text);
        accepted += status == OPDOCK_OK;
    }
    CHECK(accepted > 64);
}

// What a kernel may assume of a tensor, worked out again in wider numbers. Its data is never touched.
static opdock_status verify(void *user, const opdock_call *call, const void *slots) {
    (void)user, (void)call;
    for (int slot = 1; slot <= 2; slot++) {
        const opdock_tensor *tensor = ((const opdock_tensor *const *)slots)[slot];
        const wide element = tensor->dtype.bits / 8, first = (wide)(uintptr_t)tensor->data + tensor->byte_offset;
        wide bytes = element, low = first, high = first + element;
        CHECK(element > 0 && tensor->dtype.lanes == 1 && tensor->ndim >= 0 && tensor->ndim <= OPDOCK_MAX_DIMS);
        for (int dim = 0; dim < tensor->ndim; dim++) {
            CHECK(tensor->shape[dim] >= 0 && (bytes *= tensor->shape[dim]) <= INT64_MAX);
        }
        for (int dim = 0; bytes && dim < tensor->ndim; dim++) {
            const wide reach = (tensor->shape[dim] - 1) * element * tensor->strides[dim];
            *(reach < 0 ? &low : &high) += reach;
        }
        CHECK(!bytes || (tensor->data && first % element == 0 && low >= 0 && high <= UINT64_MAX));
        CHECK(!bytes || slot == 1 || high - low >= bytes);
    }
    return OPDOCK_OK;
}

static void wild_tensor(opdock_tensor *tensor, int64_t *shape, int64_t *strides) {
    const uint8_t bits[] = {8, 16, 32, 32, 32, 32, 32, 32, 64, 128, 0, 4, 24};
    *tensor = (opdock_tensor){(void *)(uintptr_t)(4096 + 16 * below(16)),
                              {OPDOCK_LOCATION_HOST, 0},
                              (int32_t)below(6),
                              opdock_dtype_make(OPDOCK_DTYPE_FLOAT, PICK(bits)),
                              shape,
                              below(8) ? strides : NULL,
                              0};
    const int channels_last = tensor->ndim > 2 && below(2);
    uint64_t step = 1;
    for (int place = tensor->ndim - 1; place >= 0; place--) {
        const int dim = !channels_last || place == 0 ? place : place == tensor->ndim - 1 ? 1 : place + 1;
        shape[dim] = below(8) ? 1 + (int64_t)below(3) : extreme();
        strides[dim] = below(12) ? (int64_t)step : extreme();
        step *= (uint64_t)shape[dim];
    }
    if (below(12) == 0) tensor->byte_offset = (uint64_t)extreme();
    if (below(12) == 0) tensor->data = (void *)(uintptr_t)((uint64_t)extreme() & ~UINT64_C(15));
}

static void descriptors(void) {
    const opdock_context cpu = context_on("cpu");
    const opdock_op *op = define("fuzz::verify(tensor x, out tensor y aliases x)");
    const opdock_kernel_desc desc = kernel("fuzz::verify", "cpu", verify, 2);
    OK(opdock_kernel_register(&desc));
    int accepted = 0;
    for (int round = 0; round < 100000; round++) {
        opdock_tensor x, y;
        int64_t dims[4][6];
        wild_tensor(&x, dims[0], dims[1]);
        wild_tensor(&y, dims[2], dims[3]);
        const uint64_t output = below(8) ? SLOT(&y) : SLOT(&x);
        opdock_status status = opdock_dispatch(op, &cpu, ARGS(SLOT(&x), output));
        // Longer arguments skip the quick test and get the full checks. The two must agree.
        CHECK(status == opdock_dispatch(op, &cpu, ARGS(SLOT(&x), output, 0)));
        CHECK(status == OPDOCK_OK || status == OPDOCK_INVALID_ARGUMENT);
        accepted += status == OPDOCK_OK;
    }
    CHECK(accepted > 10000);
}

int main(void) {
    schemas();
    descriptors();
    return 0;
}

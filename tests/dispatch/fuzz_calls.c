// Seeded random calls of every built-in operator. Each runs within its tensors, or is refused with nothing written.

#define _DEFAULT_SOURCE

#include <sys/mman.h>
#include <unistd.h>

#include "random.h"

enum { MAX_DIMS = 5, MAX_ELEMENTS = 512, MAX_ITEMS = 6, MAX_SCRATCH_BYTES = 1 << 28 };

// Describes an argument of any type, which takes the fields that it needs.
typedef struct choice {
    int is_absent;
    opdock_dtype dtype;
    int32_t ndim;
    int64_t shape[MAX_DIMS], list_length, integer;
    double real;
    const opdock_program *program;
} choice;

typedef struct call {
    const opdock_op *op;
    int64_t count;
    opdock_argument_info infos[OPDOCK_MAX_ARGUMENTS];
    choice choices[OPDOCK_MAX_ARGUMENTS];
} call;

static struct {
    char *page;
    opdock_tensor tensor;
    int64_t shape[MAX_DIMS];
    uint64_t bytes;
    unsigned char before[MAX_ELEMENTS * 8];
} pool[256];
static int pool_used;

// Zeros at the start or the end of a page whose neighbours fault. ASan would not see the library step outside them.
static void *guarded(char **page, size_t bytes) {
    const size_t size = (size_t)sysconf(_SC_PAGESIZE);
    if (!*page) {
        char *pages = mmap(NULL, 3 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(pages != MAP_FAILED && mprotect(*page = pages + size, size, PROT_READ | PROT_WRITE) == 0);
    }
    CHECK(bytes <= size);
    return memset(*page + (below(4) ? size - bytes : 0), 0, bytes);
}

static const opdock_tensor *small_tensor(opdock_dtype dtype, int32_t ndim, const int64_t *shape) {
    uint64_t count = 1;
    for (int dim = 0; dim < ndim; dim++) {
        const int fits = count * (uint64_t)shape[dim] <= MAX_ELEMENTS;
        count *= (uint64_t)(pool[pool_used].shape[dim] = fits ? shape[dim] : 1);
    }
    pool[pool_used].bytes = count * dtype.bits / 8;
    void *data = guarded(&pool[pool_used].page, pool[pool_used].bytes);
    for (uint64_t index = 0; index < count && opdock_dtype_equal(dtype, OPDOCK_I64); index++) {
        ((int64_t *)data)[index] = below(4) ? (int64_t)index : extreme();
    }
    memcpy(pool[pool_used].before, data, pool[pool_used].bytes);
    pool[pool_used].tensor =
        (opdock_tensor){data, {OPDOCK_LOCATION_HOST, 0}, ndim, dtype, pool[pool_used].shape, NULL, 0};
    return &pool[pool_used++].tensor;
}

static opdock_status new_tensor(void *user, int64_t argument, opdock_dtype dtype, int32_t ndim, const int64_t *shape,
                                const opdock_tensor **out) {
    (void)user, (void)argument;
    *out = small_tensor(dtype, ndim, shape);
    return OPDOCK_OK;
}

// With one or two inputs and outputs of `dtype`, and at times a scalar or a counter.
static const opdock_program *any_program(opdock_dtype dtype) {
    draft program = {.count = 0};
    for (int32_t slot = below(3) == 0; slot >= 0; slot--) append(&program, OPDOCK_OPCODE_LOAD, dtype, 0, slot);
    if (below(4) == 0) append(&program, OPDOCK_OPCODE_SCALAR, widened(any_element_type()), 0, 0);
    if (below(4) == 0) append(&program, OPDOCK_OPCODE_COUNTER, OPDOCK_I64, 0, 0);
    grow(&program, (int)below(4), OPDOCK_OPCODES_1_1);
    const int32_t result = program.count - 1;
    for (int32_t slot = below(3) == 0; slot >= 0; slot--) append_store(&program, result, dtype, slot);
    const opdock_program *made = NULL;
    OK(opdock_program_create(program.steps, program.count, &made));
    return made;
}

static choice any_choice(const opdock_argument_info *info) {
    const opdock_dtype dtypes[] = {OPDOCK_F32, OPDOCK_F32, OPDOCK_F32, OPDOCK_I64, OPDOCK_I64, any_element_type()};
    const int64_t sizes[] = {1, 1, 1, 1, 2, 2, 3, 0};
    const int64_t lengths[] = {0, 1, 1, 1, 2, 2, 3, (int64_t)below(MAX_ITEMS + 1)};
    const double reals[] = {0.5, 0.5, 0, 1, -1, 1e300, 1e-300};
    choice drawn = {.is_absent = (int)below(2)};
    drawn.dtype = PICK(dtypes);
    drawn.ndim = (int32_t)below(below(2) ? 4 : MAX_DIMS + 1);
    for (int dim = 0; dim < MAX_DIMS; dim++) drawn.shape[dim] = PICK(sizes);
    drawn.list_length = PICK(lengths);
    drawn.integer = below(8) ? (int64_t)below(below(4) ? 3 : 8) : extreme();
    drawn.real = PICK(reals);
    if (info->value_type == OPDOCK_TYPE_PROGRAM) drawn.program = any_program(drawn.dtype);
    return drawn;
}

// Takes the first shape in a message, as a user would.
static void follow(const char *message, choice *drawn) {
    char *at = strchr(message, '[');
    if (!at) return;
    if (at - message >= 3 && (!strncmp(at - 3, "f32", 3) || !strncmp(at - 3, "i64", 3))) {
        drawn->dtype = at[-3] == 'f' ? OPDOCK_F32 : OPDOCK_I64;
    }
    for (drawn->ndim = 0; drawn->ndim < MAX_DIMS && at[1] != ']' && *at != ']' && *at; drawn->ndim++) {
        const long size = strtol(at + 1, &at, 10);
        drawn->shape[drawn->ndim] = size >= 0 && size <= MAX_ELEMENTS ? size : 1;
    }
}

// `message` is NULL unless it blames this argument.
static void redraw(call *walk, int64_t at, const char *message) {
    choice drawn = any_choice(&walk->infos[at]);
    // Arguments often need the dtype or the shape of another.
    const choice *other = &walk->choices[below(2) ? (uint64_t)at : below((uint64_t)walk->count)];
    if (!drawn.program && below(2)) drawn.dtype = other->dtype;
    if (below(2)) {
        drawn.ndim = other->ndim;
        const int64_t changed = (int64_t)below(2 * MAX_DIMS);
        for (int dim = 0; dim < MAX_DIMS; dim++) {
            if (dim != changed) drawn.shape[dim] = other->shape[dim];
        }
    }
    if (message && below(2)) follow(message, &drawn);
    walk->choices[at] = drawn;
}

// Starts again, with all tensors alike.
static void restart(call *walk) {
    const choice first = any_choice(&walk->infos[0]);
    for (int64_t at = 0; at < walk->count; at++) {
        choice *drawn = &walk->choices[at];
        *drawn = at ? any_choice(&walk->infos[at]) : first;
        drawn->dtype = first.dtype;
        drawn->ndim = first.ndim;
        memcpy(drawn->shape, first.shape, sizeof first.shape);
    }
}

static uint64_t slot_of(const opdock_argument_info *info, const choice *drawn, opdock_group *group, opdock_list *list,
                        uint64_t *items) {
    const int32_t type = info->value_type;
    uint64_t number = (uint64_t)drawn->integer;
    if (type == OPDOCK_TYPE_F64 || type == OPDOCK_TYPE_F64_LIST) memcpy(&number, &drawn->real, sizeof number);
    if (type == OPDOCK_TYPE_F64 || type == OPDOCK_TYPE_I64) return number;
    if (info->access == OPDOCK_ACCESS_NEW || (info->flags & OPDOCK_ARGUMENT_OPTIONAL && drawn->is_absent)) return 0;
    if (type == OPDOCK_TYPE_GROUP) return SLOT(group);
    if (type == OPDOCK_TYPE_PROGRAM) return SLOT(drawn->program);
    if (type == OPDOCK_TYPE_TENSOR) return SLOT(small_tensor(drawn->dtype, drawn->ndim, drawn->shape));
    *list = (opdock_list){sizeof *list, drawn->list_length, items};
    for (int item = 0; item < list->count; item++) {
        const int is_tensor = type == OPDOCK_TYPE_TENSOR_LIST;
        items[item] = is_tensor ? SLOT(small_tensor(drawn->dtype, drawn->ndim, drawn->shape)) : number;
    }
    return SLOT(list);
}

// Tensors are tiny, so a call that asks for much scratch memory has let a scalar decide how much.
static opdock_status scratch_allocate(void *user, uint64_t bytes, uint64_t alignment, void **out) {
    (void)user;
    if (bytes > MAX_SCRATCH_BYTES) return opdock_fail(OPDOCK_OUT_OF_MEMORY, "the scratch memory is out of proportion");
    CHECK(posix_memalign(out, alignment ? alignment : 256, bytes) == 0);
    return OPDOCK_OK;
}

static opdock_status scratch_free(void *user, void *base) {
    (void)user;
    free(base);
    return OPDOCK_OK;
}

static const char *describe(const call *walk) {
    static char text[4096];
    char *end = text;
    for (int64_t at = 0; at < walk->count; at++) {
        const choice *drawn = &walk->choices[at];
        end += sprintf(end, "\n%s: absent if optional %d, length %d, integer %lld, real %g, bits %d, shape",
                       walk->infos[at].name, drawn->is_absent, (int)drawn->list_length, (long long)drawn->integer,
                       drawn->real, drawn->dtype.bits);
        for (int dim = 0; dim < drawn->ndim; dim++) end += sprintf(end, " %d", (int)drawn->shape[dim]);
    }
    return text;
}

// How far a call got: the index of the argument that its message blames, or past all of them if it ran.
static int64_t try_call(const call *walk) {
    static opdock_group *group;
    if (!group || opdock_group_check(group) != OPDOCK_OK) {
        OK(opdock_group_destroy(group));
        OK(opdock_group_create(NULL, &group));
    }
    opdock_context cpu = context_on("cpu");
    cpu.output_allocate = new_tensor;
    cpu.scratch_allocate = scratch_allocate;
    cpu.scratch_free = scratch_free;
    uint64_t args[1 + OPDOCK_MAX_ARGUMENTS] = {8 + 8 * (uint64_t)walk->count}, items[OPDOCK_MAX_ARGUMENTS][MAX_ITEMS];
    opdock_list lists[OPDOCK_MAX_ARGUMENTS];
    for (int64_t at = 0; at < walk->count; at++) {
        args[1 + at] = slot_of(&walk->infos[at], &walk->choices[at], group, &lists[at], items[at]);
    }
    const opdock_status status = opdock_dispatch(walk->op, &cpu, args);
    CHECK(status == OPDOCK_OK || status == OPDOCK_INVALID_ARGUMENT || status == OPDOCK_UNSUPPORTED ||
              status == OPDOCK_OUT_OF_RANGE || status == OPDOCK_MISMATCH,
          "%s", describe(walk));
    while (pool_used > 0) {
        pool_used--;
        const void *data = pool[pool_used].tensor.data;
        CHECK(status != OPDOCK_INVALID_ARGUMENT || memcmp(data, pool[pool_used].before, pool[pool_used].bytes) == 0);
    }
    if (status == OPDOCK_OK) return walk->count;
    for (int64_t at = 0; at < walk->count; at++) {
        char quoted[80];
        snprintf(quoted, sizeof quoted, "argument '%s'", walk->infos[at].name);
        if (strstr(opdock_last_error(), quoted)) return at;
    }
    return (int64_t)below((uint64_t)walk->count);
}

// Redrawing the argument that was blamed walks towards valid calls, and redrawing any other walks around them. Gives
// the number of calls that ran.
static int explore(call *walk, int enough) {
    int ran = 0, refused_in_a_row = 0;
    restart(walk);
    for (int round = 0; round < 120 * enough && ran < enough; round++) {
        const int64_t blamed = try_call(walk);
        ran += blamed == walk->count;
        refused_in_a_row = blamed == walk->count ? 0 : refused_in_a_row + 1;
        if (refused_in_a_row % 400 == 399 || (blamed == walk->count && ran % 50 == 0)) {
            restart(walk);
        } else if (blamed == walk->count || below(30) == 0) {
            redraw(walk, (int64_t)below((uint64_t)walk->count), NULL);
        } else {
            char message[512];
            snprintf(message, sizeof message, "%s", opdock_last_error());
            redraw(walk, blamed, message);
        }
    }
    return ran;
}

// The optional argument is the number of valid calls to look for, of each operator.
int main(int argument_count, char **arguments) {
    const int enough = argument_count > 1 ? atoi(arguments[1]) : 100;
    int64_t operators = 0;
    OK(opdock_op_count(&operators));
    for (int64_t index = 0; index < operators; index++) {
        static call walk;
        opdock_op_info info = {.struct_size = sizeof info};
        OK(opdock_op_at(index, &walk.op));
        OK(opdock_op_describe(walk.op, &info));
        if (strstr(info.name, "::")) continue;
        walk.count = info.argument_count;
        for (int64_t at = 0; at < walk.count; at++) {
            walk.infos[at].struct_size = sizeof walk.infos[at];
            OK(opdock_op_argument_describe(walk.op, at, &walk.infos[at]));
        }
        const int ran = explore(&walk, enough);
        printf("%s ran %d times\n", info.name, ran);
        CHECK(ran > 0, "%s", info.name);
    }
    return 0;
}

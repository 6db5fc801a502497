// A second dialect for the library's source: a device in host memory whose `map` compiles each program with `cc`, as
// plain C with the prelude's own macros. Undefined behaviour in the result ends the process.

#define _POSIX_C_SOURCE 200809L

#include <dlfcn.h>
#include <opdock_adapter.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_PROGRAMS 4096

// Computes one element, from where it is in each tensor.
typedef void Element(char **inputs, char **outputs, const int64_t *integers, const double *reals,
                     const int64_t *counters);

static const char COMPILE[] =
    "cc -std=c99 -pedantic -Wall -Wextra -Werror -Wno-unused -Wno-unused-parameter -Wno-tautological-compare "
    "-ffp-contract=off -fsanitize=undefined,float-cast-overflow -fsanitize-undefined-trap-on-error "
    "-shared -fPIC -x c - -lm -o %s";

static const char KERNEL[] =
    "#define OPDOCK_LOAD(slot, TYPE) OPDOCK_WIDEN_##TYPE(*(OPDOCK_STORED_##TYPE *)inputs[slot])\n"
    "#define OPDOCK_STORE(slot, TYPE, value) *(OPDOCK_STORED_##TYPE *)outputs[slot] = OPDOCK_NARROW_##TYPE(value)\n"
    "#define OPDOCK_INTEGER(slot, TYPE) OPDOCK_CAST_I64_##TYPE(integers[slot])\n"
    "#define OPDOCK_REAL(slot, TYPE) (OPDOCK_VALUE_##TYPE)reals[slot]\n"
    "#define OPDOCK_COUNTER(slot) counters[slot]\n"
    "%s"
    "void element(char **inputs, char **outputs, const int64_t *integers, const double *reals,\n"
    "             const int64_t *counters) {\n%s}\n";

static const opdock_host *host;

// NULL if it fails.
static Element *compile(const opdock_program *program) {
    const char *source = NULL;
    char path[] = "/tmp/opdock-compiled-XXXXXX", command[sizeof COMPILE + sizeof path];
    if (host->program_source(program, &source) != OPDOCK_OK || fclose(fdopen(mkstemp(path), "w")) != 0) return NULL;
    snprintf(command, sizeof command, COMPILE, path);
    FILE *compiler = popen(command, "w");
    fprintf(compiler, KERNEL, host->source_prelude(), source);
    void *library = pclose(compiler) == 0 ? dlopen(path, RTLD_NOW) : NULL;
    remove(path);
    Element *element = NULL;
    if (library) *(void **)&element = dlsym(library, "element");
    return element;
}

static Element *cached(const opdock_program *program) {
    static Element *by_id[MOST_PROGRAMS];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (program->id >= MOST_PROGRAMS) return NULL;
    pthread_mutex_lock(&lock);
    if (!by_id[program->id]) by_id[program->id] = compile(program);
    Element *element = by_id[program->id];
    pthread_mutex_unlock(&lock);
    return element;
}

// The sum over the dimensions of a step times the position of the element numbered `index`.
static int64_t distance(const opdock_tensor *shaped, const int64_t *steps, int64_t index) {
    uint64_t sum = 0;
    for (int dim = shaped->ndim - 1; dim >= 0; index /= shaped->shape[dim--]) {
        sum += (uint64_t)steps[dim] * (uint64_t)(index % shaped->shape[dim]);
    }
    return (int64_t)sum;
}

static void locate(const opdock_list *list, int64_t index, char **places) {
    for (int64_t item = 0; item < list->count; item++) {
        const opdock_tensor *tensor = ((const opdock_tensor *const *)list->items)[item];
        char *first = (char *)tensor->data + tensor->byte_offset;
        places[item] = first + distance(tensor, tensor->strides, index) * (tensor->dtype.bits / 8);
    }
}

static opdock_status map(void *user, const opdock_call *call, const void *arguments) {
    (void)user, (void)call;
    const opdock_map_args *args = arguments;
    Element *element = cached(args->program);
    if (!element) return host->fail(OPDOCK_INTERNAL, "the program's source did not compile");
    const opdock_tensor *first = *(const opdock_tensor *const *)args->outputs->items;
    int64_t count = 1;
    for (int dim = 0; dim < first->ndim; dim++) count *= first->shape[dim];
    for (int64_t index = 0; index < count; index++) {
        char *inputs[OPDOCK_MAX_INPUTS], *outputs[OPDOCK_MAX_OUTPUTS];
        int64_t counters[OPDOCK_MAX_COUNTERS];
        locate(args->inputs, index, inputs);
        locate(args->outputs, index, outputs);
        for (int64_t slot = 0; slot < args->program->counters; slot++) {
            const int64_t *counter = (const int64_t *)args->counters->items + slot * (1 + first->ndim);
            counters[slot] = (int64_t)((uint64_t)counter[0] + (uint64_t)distance(first, counter + 1, index));
        }
        element(inputs, outputs, args->integers->items, args->reals->items, counters);
    }
    return OPDOCK_OK;
}

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t kind, void *stream, void **out) {
    (void)user, (void)alignment, (void)kind, (void)stream;
    *out = malloc(bytes);
    return *out ? OPDOCK_OK : host->fail(OPDOCK_OUT_OF_MEMORY, "no memory is left");
}

static opdock_status release(void *user, void *base, int32_t kind, void *stream) {
    (void)user, (void)kind, (void)stream;
    free(base);
    return OPDOCK_OK;
}

static opdock_status copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    (void)user, (void)direction, (void)stream;
    memcpy((char *)to + to_offset, (const char *)from + from_offset, bytes);
    return OPDOCK_OK;
}

opdock_status opdock_adapter_init(const opdock_host *library, opdock_registrar *registrar) {
    host = library;
    const opdock_device_desc device = {
        .struct_size = sizeof device, .kind = "compiled", .allocate = allocate, .free = release, .copy = copy};
    const opdock_kernel_desc kernel = {.struct_size = sizeof kernel,
                                       .op = "map",
                                       .device_kind = "compiled",
                                       .run = map,
                                       .args_size = sizeof(opdock_map_args),
                                       .opcodes = OPDOCK_OPCODES_1_1};
    // A refused registration fails the whole adapter, whatever this returns.
    host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "compiled");
    host->device_register(registrar, &device);
    return host->kernel_register(registrar, &kernel);
}

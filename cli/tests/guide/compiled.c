#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

// Stands for your driver's compiler: it joins the parts, and compiles them with cc. NULL if that fails.
static void *acme_compile(const char *const *parts, int count) {
    char library[] = "./kernel-XXXXXX", command[128];
    int file = mkstemp(library);
    if (file < 0) return NULL;
    close(file);
    snprintf(command, sizeof command, "cc -std=c99 -ffp-contract=off -shared -fPIC -x c - -lm -o %s", library);
    FILE *compiler = popen(command, "w");
    for (int index = 0; compiler && index < count; index++) fputs(parts[index], compiler);
    void *module = compiler && pclose(compiler) == 0 ? dlopen(library, RTLD_NOW) : NULL;
    unlink(library);
    return module ? dlsym(module, "element") : NULL;
}

static const char OPENING[] =
    "#define OPDOCK_LOAD(slot, TYPE) OPDOCK_WIDEN_##TYPE(*(OPDOCK_STORED_##TYPE *)in[slot])\n"
    "#define OPDOCK_STORE(slot, TYPE, value) *(OPDOCK_STORED_##TYPE *)out[slot] = OPDOCK_NARROW_##TYPE(value)\n"
    "#define OPDOCK_INTEGER(slot, TYPE) OPDOCK_CAST_I64_##TYPE(integers[slot])\n"
    "#define OPDOCK_REAL(slot, TYPE) (OPDOCK_VALUE_##TYPE)reals[slot]\n"
    "#define OPDOCK_COUNTER(slot) counts[slot]\n"
    "void element(char **in, char **out, const int64_t *integers, const double *reals, int64_t *counts) {\n";

static opdock_status compile(const opdock_program *program, void **kernel) {
    const char *parts[] = {host->source_prelude(), OPENING, NULL, "}\n"};
    opdock_status status = host->program_source(program, &parts[2]);
    if (status != OPDOCK_OK) return status;
    *kernel = acme_compile(parts, 4);
    return *kernel ? OPDOCK_OK : host->fail(OPDOCK_DEVICE_ERROR, "the compiler failed");  // Give its log here.
}

// Stands for the launch. The test makes few calls, so nothing is cached.
static opdock_status map_compiled(void *user, const opdock_call *call, const void *slots) {
    const opdock_map_args *args = slots;
    union {
        void *address;
        void (*run)(char **, char **, const int64_t *, const double *, int64_t *);
    } kernel;
    opdock_status status = compile(args->program, &kernel.address);
    const opdock_tensor *first = tensor_at(args->outputs, 0);
    for (int64_t number = 0; status == OPDOCK_OK && number < block_count(first); number++) {
        for (block at = block_at(first, number); at.count > 0; at.count--, at.position[at.ndim - 1]++) {
            char *in[OPDOCK_MAX_INPUTS], *out[OPDOCK_MAX_OUTPUTS];
            int64_t counts[OPDOCK_MAX_COUNTERS];
            for (int i = 0; i < args->inputs->count; i++) in[i] = address_of(tensor_at(args->inputs, i), &at);
            for (int i = 0; i < args->outputs->count; i++) out[i] = address_of(tensor_at(args->outputs, i), &at);
            const uint64_t *counter = args->counters->items;
            for (int i = 0; i < args->program->counters; i++) {
                counts[i] = *counter++;
                for (int dim = 0; dim < at.ndim; dim++) counts[i] += at.position[dim] * *counter++;
            }
            kernel.run(in, out, args->integers->items, args->reals->items, counts);
        }
    }
    return status;
}


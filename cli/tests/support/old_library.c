// Loads an adapter as a library of version 1.0 does, and is built with that release's header. It knows no primitive,
// and refuses any field or flag that was added later. Prints what the adapter registers.
// Usage: old_library ADAPTER SCHEMAS

#include <dlfcn.h>
#include <opdock_adapter.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *schemas;

static opdock_status fail(opdock_status status, const char *message) { return status; }

static const char *last_error(void) { return "version 1.0 does not know that"; }

static opdock_status declare(opdock_registrar *registrar, uint32_t major, uint32_t minor, const char *name) {
    return major == OPDOCK_ABI_MAJOR ? OPDOCK_OK : OPDOCK_VERSION_MISMATCH;
}

// It takes a name in a namespace for one that the adapter has defined.
static opdock_status find(const char *name, const opdock_op **out) {
    char schema[2048];
    int found = strstr(name, "::") != NULL;
    for (rewind(schemas); fgets(schema, sizeof schema, schemas);) {
        found |= strncmp(schema, name, strlen(name)) == 0 && schema[strlen(name)] == '(';
    }
    return found ? OPDOCK_OK : OPDOCK_NOT_FOUND;
}

static int sets_a_later_field(const void *desc, size_t known) {
    for (size_t at = known; at < *(const uint64_t *)desc; at++) {
        if (((const char *)desc)[at]) return 1;
    }
    return 0;
}

static opdock_status add_device(opdock_registrar *registrar, const opdock_device_desc *desc) {
    if (sets_a_later_field(desc, sizeof *desc)) exit(1);
    printf("device %s\n", desc->kind);
    return OPDOCK_OK;
}

static opdock_status add_kernel(opdock_registrar *registrar, const opdock_kernel_desc *desc) {
    if (sets_a_later_field(desc, sizeof *desc) || desc->flags > OPDOCK_KERNEL_REPLACE || find(desc->op, NULL)) exit(1);
    printf("kernel %s\n", desc->op);
    return OPDOCK_OK;
}

static opdock_status note(opdock_registrar *registrar, const char *text) {
    printf("note %s\n", text);
    return OPDOCK_OK;
}

static opdock_status define(opdock_registrar *registrar, const opdock_op_desc *desc) {
    if (sets_a_later_field(desc, sizeof *desc) || strstr(desc->schema, "program ")) exit(1);
    return OPDOCK_OK;
}

static opdock_status add_transport(opdock_registrar *registrar, const opdock_transport_desc *desc) {
    if (sets_a_later_field(desc, sizeof *desc)) exit(1);
    printf("transport %s\n", desc->name);
    return OPDOCK_OK;
}

static void ignore(int32_t level, const char *message) {}

int main(int count, char **arguments) {
    static const opdock_host host = {.struct_size = sizeof host,
                                     .abi_major = OPDOCK_ABI_MAJOR,
                                     .abi_minor = OPDOCK_ABI_MINOR,
                                     .fail = fail,
                                     .adapter_declare = declare,
                                     .adapter_note = note,
                                     .op_define = define,
                                     .transport_register = add_transport,
                                     .log = ignore,
                                     .device_register = add_device,
                                     .kernel_register = add_kernel,
                                     .last_error = last_error,
                                     .op_find = find};
    schemas = fopen(arguments[2], "r");
    opdock_status (*start)(const opdock_host *, opdock_registrar *);
    *(void **)&start = dlsym(dlopen(arguments[1], RTLD_NOW), "opdock_adapter_init");
    return start(&host, NULL);
}

// The entry point. Loading the adapter calls nothing in MPI: a job on one host never starts it.

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "engine.h"

static const opdock_host *library;

opdock_status engine_fail(opdock_status status, const char *format, ...) {
    char message[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return library->fail(status, message);
}

opdock_status engine_result(const char *call, int code) {
    if (code == MPI_SUCCESS) return OPDOCK_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0, kind = 0;
    MPI_Error_class(code, &kind);
    if (kind == MPI_ERR_TRUNCATE) return engine_fail(OPDOCK_MISMATCH, "a rank sent more than its receiver expects");
    MPI_Error_string(code, text, &length);
    return engine_fail(OPDOCK_SYSTEM_ERROR, "%.*s: %s", (int)strcspn(call, "("), call, text);
}

opdock_status opdock_adapter_init(const opdock_host *host, opdock_registrar *registrar) {
    library = host;
    TRY(host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "mpi"));
    opdock_transport_desc desc = {
        .struct_size = sizeof desc,
        .name = "mpi",
        .device_kind = "cpu",
        .flags = OPDOCK_TRANSPORT_MULTI_HOST | OPDOCK_TRANSPORT_TIMES_OUT | OPDOCK_TRANSPORT_MATCHES_TAGS,
        .connect = engine_connect,
        .collective = engine_collective,
        .send_receive = engine_send_receive,
        .abort = engine_abort,
        .check = engine_check,
        .disconnect = engine_disconnect,
        .meet = engine_meet,
        .set_timeout = host->abi_minor >= 1 ? engine_set_timeout : NULL,
    };
    return host->transport_register(registrar, &desc);
}

#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <stdlib.h>

#include "primitives.h"

const char fault[] = FAULT;
const opdock_host *sim_host;
opdock_device_desc sound;
__thread void *current_device;

opdock_status sim_register_kernel(opdock_registrar *registrar, const char *op, opdock_kernel_fn run, size_t args_size) {
    opdock_kernel_desc desc = {
        .struct_size = sizeof desc, .op = op, .device_kind = "faulty", .run = run, .args_size = args_size};
    return sim_host->kernel_register(registrar, &desc);
}

static int device_count(void) {
    int needs_two = has("builds_its_program_for_one_device") || has("launches_on_the_current_device") ||
                    has("creates_streams_on_the_current_device") || has("ignores_a_peers_offset") ||
                    has("copies_on_the_peers_stream");
    return needs_two || has("has_two_devices") ? 2 : 1;
}

opdock_status opdock_adapter_init(const opdock_host *host, opdock_registrar *registrar) {
    static sim_device devices[2];
    sim_host = host;
    // Drivers do this, and it must not spoil a JSON report.
    puts("faulty driver 1.0");
    fflush(stdout);
    if (has("crashes_on_load")) abort();
    // The ranks that a process starts inherit its variables.
    if (has("loads_in_one_process") && (getenv("FAULTY_IS_TAKEN") || setenv("FAULTY_IS_TAKEN", "1", 1))) abort();
    if (has("crashes_at_exit")) atexit(abort);
    const char *name = has("is_a_broken_sim") ? "sim" : "faulty";
    opdock_status status = host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, name);
    if (status != OPDOCK_OK) return status;
    if (has("is_a_broken_sim")) return host->fail(OPDOCK_DEVICE_ERROR, "the firmware is too old");
    if (has("finds_no_device")) return host->adapter_note(registrar, "the driver is <not> \"installed\" \x1b& so on");
    sound = (opdock_device_desc){.struct_size = sizeof sound, .user = &devices[0], .kind = "faulty"};
    sim_describe_memory(&sound);
    sim_describe_streams(&sound);
    opdock_device_desc desc = sound;
    if (has("has_three_functions")) {
        keep_three_functions(&desc);
    } else {
        spoil_memory(&desc);
        spoil_streams(&desc);
        if (has("has_a_small_pool")) use_a_small_pool(&desc);
        register_batch_norm(registrar);
        register_fused_batch_norm(registrar);
        register_embedding(registrar);
        register_transport(registrar);
#ifdef WITH_PRIMITIVES
        register_primitives(registrar);
#endif
    }
    for (int index = 0; index < device_count() && status == OPDOCK_OK; index++) {
        desc.user = &devices[index];
        status = host->device_register(registrar, &desc);
    }
    return status;
}

// The entry point: two devices and their kernels.

#include <stdlib.h>
#include <string.h>

#include "sim.h"

enum { DEVICE_COUNT = 2 };

const opdock_host *sim_host;

static sim_device devices[DEVICE_COUNT];

opdock_status sim_register_kernel(opdock_registrar *registrar, const char *op, opdock_kernel_fn run, size_t args_size) {
    opdock_kernel_desc desc = {
        .struct_size = sizeof desc, .op = op, .device_kind = "sim", .run = run, .args_size = args_size};
    return sim_host->kernel_register(registrar, &desc);
}

static opdock_status register_device(opdock_registrar *registrar, sim_device *device) {
    opdock_device_desc desc = {
        .struct_size = sizeof desc, .user = device, .kind = "sim", .description = "simulated accelerator"};
    sim_describe_memory(&desc);
    sim_describe_streams(&desc);
    return sim_host->device_register(registrar, &desc);
}

static opdock_status register_primitives_if_wanted(opdock_registrar *registrar) {
    const char *setting = getenv("OPDOCK_SIM_PRIMITIVES");
    if (!setting || !*setting) setting = "on";
    // A library of version 1.0 does not know them.
    if (sim_host->abi_minor < 1 || strcmp(setting, "off") == 0 || strcmp(setting, "0") == 0) return OPDOCK_OK;
    if (strcmp(setting, "on") == 0 || strcmp(setting, "1") == 0) return sim_register_primitives(registrar);
    return sim_host->fail(OPDOCK_INVALID_ARGUMENT, "OPDOCK_SIM_PRIMITIVES must be on or off");
}

opdock_status opdock_adapter_init(const opdock_host *host, opdock_registrar *registrar) {
    sim_host = host;
    opdock_status status = host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "sim");
    for (int index = 0; index < DEVICE_COUNT && status == OPDOCK_OK; index++) {
        status = register_device(registrar, &devices[index]);
    }
    if (status == OPDOCK_OK) status = sim_register_batch_norm(registrar);
    if (status == OPDOCK_OK) status = sim_register_aten(registrar);
    if (status == OPDOCK_OK) status = register_primitives_if_wanted(registrar);
    return status;
}

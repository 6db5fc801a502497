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

// A library of version 1.0 does not know the primitives. With OPDOCK_SIM_PRIMITIVES=0, sim goes without them too.
static int offers_primitives(void) {
    const char *setting = getenv("OPDOCK_SIM_PRIMITIVES");
    return sim_host->abi_minor >= 1 && !(setting && strcmp(setting, "0") == 0);
}

opdock_status opdock_adapter_init(const opdock_host *host, opdock_registrar *registrar) {
    sim_host = host;
    opdock_status status = host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "sim");
    for (int index = 0; index < DEVICE_COUNT && status == OPDOCK_OK; index++) {
        status = register_device(registrar, &devices[index]);
    }
    if (status == OPDOCK_OK) status = sim_register_batch_norm(registrar);
    if (status == OPDOCK_OK) status = sim_register_aten(registrar);
    if (status == OPDOCK_OK && offers_primitives()) status = sim_register_primitives(registrar);
    return status;
}

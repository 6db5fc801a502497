// A stand-in for NVIDIA's management library, for tests only. It lists the stand-in driver's GPUs.
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, DRIVER_NOT_LOADED = 9 };

static int users;

int nvmlInit_v2(void) {
    if (getenv("STAND_IN_BREAK_NVML")) return DRIVER_NOT_LOADED;
    ++users;
    return SUCCESS;
}

int nvmlShutdown(void) { return users-- > 0 ? SUCCESS : UNINITIALIZED; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    const char *setting = getenv("STAND_IN_DEVICES");
    *count = setting ? (unsigned)atoi(setting) : 2;
    return users > 0 ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    (void)index;
    *device = &users;
    return users > 0 ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetName(void *device, char *name, unsigned length) {
    snprintf(name, length, "Stand-in GPU");
    return device == &users && users > 0 ? SUCCESS : UNINITIALIZED;
}

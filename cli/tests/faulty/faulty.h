// An adapter on sim's memory and streams that is right except for one fault, which is chosen when it is linked.

#ifndef FAULTY_H
#define FAULTY_H

#include <string.h>

#include "sim.h"

extern const char fault[];

static inline int has(const char *name) { return strcmp(fault, name) == 0; }

// sim's own callbacks.
extern opdock_device_desc sound;

void spoil_runtime(opdock_device_desc *desc);
void register_batch_norm(opdock_registrar *registrar);
void register_embedding(opdock_registrar *registrar);
void register_transport(opdock_registrar *registrar);

#endif

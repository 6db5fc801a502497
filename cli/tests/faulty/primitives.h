// sim's five primitives, given a spoiled copy of each call. Only the faults of `Chip::WithPrimitives` link these files.

#ifndef PRIMITIVES_H
#define PRIMITIVES_H

#include "faulty.h"

// primitives.c

void register_primitives(opdock_registrar *registrar);

// Runs sim's own kernel. `kernel` is the `user` of a faulty one.
opdock_status run_sound(void *kernel, const opdock_call *call, const void *args);

// A tensor with its own shape and strides. It must stay where `copy_view` put it.
typedef struct view {
    opdock_tensor tensor;
    int64_t shape[OPDOCK_MAX_DIMS], strides[OPDOCK_MAX_DIMS];
} view;

// Gives the copy's tensor.
const opdock_tensor *copy_view(view *copy, const opdock_tensor *original);

void flip(view *copy, int dim);

// Copies a list of tensors, and gives the list of the copies.
typedef struct views {
    opdock_list list;
    const opdock_tensor *items[OPDOCK_MAX_INPUTS];
    view views[OPDOCK_MAX_INPUTS];
} views;

const opdock_list *copy_views(views *copy, const opdock_list *original);

// programs.c

// The program as the faulty chip computes it. `only_output` leaves the other stores out, unless it is -1.
const opdock_program *miscompiled(const opdock_program *program, int32_t only_output);

// map.c, matmul.c and index.c

opdock_status faulty_map(void *kernel, const opdock_call *call, const void *slots);
opdock_status faulty_map_reduce(void *kernel, const opdock_call *call, const void *slots);
opdock_status faulty_matmul(void *kernel, const opdock_call *call, const void *slots);
opdock_status faulty_gather(void *kernel, const opdock_call *call, const void *slots);
opdock_status faulty_scatter(void *kernel, const opdock_call *call, const void *slots);

#endif

// One rank of a test job: `rank SCENARIO [OPTION=VALUE]...`. It prints one line, which says what happened.

#ifndef RANK_H
#define RANK_H

#define _GNU_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <unistd.h>

#include "../support/check.h"

#define LIST(count, items) (&(opdock_list){sizeof(opdock_list), count, items})

// rank.c

// On the device that the option `device` names, or else on `cpu`.
extern opdock_context context;

// The value of an option, or NULL.
const char *option(const char *name);
int64_t number(const char *name, int64_t otherwise);
opdock_group_info describe(const opdock_group *group);

// Prints this rank's line for a call that must fail.
void report_failure(opdock_status status);

// values.c

// A tensor on the context's device.
typedef struct array {
    opdock_tensor tensor;
    int64_t count;
} array;

// Holds `values`, or else 77s.
array *array_new(opdock_dtype dtype, int64_t count, const double *values);
// Requires the array to hold `values`.
void array_expect(const array *self, const double *values);
void array_free(array *self);

// The group's sum of one small integer from each rank.
opdock_status sum_of(opdock_group *group, int64_t *value);
void check_all_values(opdock_group *group);
void check_huge_counts(opdock_group *group);
// For two ranks: the calls that release_1_0.py makes. Each takes several steps of shared memory.
void check_long_calls(opdock_group *group);

// strided.c

void check_strided_values(opdock_group *group);
// Registers a kernel for `all_reduce` on the kind of device that the option `device` names.
void check_a_kernel_gets_no_strides(void);

// refusals.c

void check_refusals(void);

// mocks.c

// Counts the tables that opdock has yet to release.
extern int unreleased;
// Counts the calls that reached a relay.
extern int relayed;

// A store with a file for each key. The victim dies once it has set a key that contains the option `dies_after`.
opdock_store folder_store(const char *folder);
// A transport between hosts that passes its calls to a group of its own, and insists on the rules for engines.
opdock_transport_desc relay(const char *device_kind);

// A group's `poll`. After SIGINT it fails. After SIGUSR1 it forks, and prints how many sockets the child has.
opdock_status poll_on_signal(void *user);
void catch_signals(void);

// scenarios.c

// It may replace the group.
void run_scenario(const char *name, opdock_group **group);

#endif

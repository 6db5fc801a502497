// Runs a kernel on the host, with a fiber for each thread of a block.
#pragma once

namespace stand_in {

struct Dim3 {
    unsigned x, y, z;
};
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Kernel {
    const char *name;
    unsigned long params_size;
    unsigned max_threads;
    void (*run)(const void *params);
};

bool add_kernel(const Kernel &kernel);
// Null if there is none.
const Kernel *find_kernel(const char *name);

// Blocks, warps and lanes run in orders that keep changing, and a warp runs as far ahead as the barriers let it.
// So a missing barrier gives wrong or changing results. Blocks never overlap: races between them do not show.
void run_grid(const Kernel &kernel, Dim3 blocks, unsigned threads, const void *params);

// Ends the process unless every live thread of the block arrives from the same line.
void block_barrier(const char *file, int line);
// Waits for the lanes of `mask`, and gives the 32 lanes' values. Other lanes' values are all ones.
const unsigned long long *warp_exchange(unsigned mask, unsigned long long value);

}  // namespace stand_in

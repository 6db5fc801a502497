// `Words` in src/runtime/faults.rs.
typedef struct {
    int claimed, padding;
    long which, index, size;
} Fault;

// The first report since the queue's last wait is the one that is kept.
static inline void report_bad_index(__global Fault *fault, int which, long index, long size) {
    if (atomic_xchg(&fault->claimed, 1) == 0) {
        fault->which = which;
        fault->index = index;
        fault->size = size;
    }
}

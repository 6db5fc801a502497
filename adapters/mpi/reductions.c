// MPI's type and operator for each reduction.

#include <inttypes.h>

#include "engine.h"

// MPI_MIN and MPI_MAX drop a NaN or keep it depending on the rank it is on. These keep it.
#define KEEP_NAN(type, wins)                                                  \
    for (int index = 0; index < *count; index++) {                            \
        type other = ((const type *)in)[index], *own = (type *)inout + index; \
        if (other != other || other wins * own) *own = other;                 \
    }

static void float_min(void *in, void *inout, int *count, MPI_Datatype *type) {
    if (*type == MPI_FLOAT) {
        KEEP_NAN(float, <)
    } else {
        KEEP_NAN(double, <)
    }
}

static void float_max(void *in, void *inout, int *count, MPI_Datatype *type) {
    if (*type == MPI_FLOAT) {
        KEEP_NAN(float, >)
    } else {
        KEEP_NAN(double, >)
    }
}

// Open MPI's vector code saturates a sum of 8-bit integers, and its scalar code wraps.
static void byte_sum(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    for (int index = 0; index < *count; index++) ((uint8_t *)inout)[index] += ((const uint8_t *)in)[index];
}

static MPI_Op float_min_op, float_max_op, byte_sum_op;

static void create_ops(void) {
    MPI_Op_create(float_min, true, &float_min_op);
    MPI_Op_create(float_max, true, &float_max_op);
    MPI_Op_create(byte_sum, true, &byte_sum_op);
}

opdock_status engine_reduction(opdock_dtype dtype, int64_t reduction, MPI_Datatype *type, MPI_Op *op) {
    static pthread_once_t created = PTHREAD_ONCE_INIT;
    pthread_once(&created, create_ops);
    bool is_float = dtype.code == OPDOCK_DTYPE_FLOAT;
    *type = opdock_dtype_equal(dtype, OPDOCK_F32)   ? MPI_FLOAT
            : opdock_dtype_equal(dtype, OPDOCK_F64) ? MPI_DOUBLE
            : opdock_dtype_equal(dtype, OPDOCK_I8)  ? MPI_INT8_T
            : opdock_dtype_equal(dtype, OPDOCK_U8)  ? MPI_UINT8_T
            : opdock_dtype_equal(dtype, OPDOCK_I32) ? MPI_INT32_T
            : opdock_dtype_equal(dtype, OPDOCK_I64) ? MPI_INT64_T
                                                    : MPI_DATATYPE_NULL;
    *op = reduction == OPDOCK_REDUCE_SUM       ? (dtype.bits == 8 ? byte_sum_op : MPI_SUM)
          : reduction == OPDOCK_REDUCE_PRODUCT ? MPI_PROD
          : reduction == OPDOCK_REDUCE_MIN     ? (is_float ? float_min_op : MPI_MIN)
          : reduction == OPDOCK_REDUCE_MAX     ? (is_float ? float_max_op : MPI_MAX)
          : reduction == OPDOCK_REDUCE_AND     ? MPI_BAND
          : reduction == OPDOCK_REDUCE_OR      ? MPI_BOR
          : reduction == OPDOCK_REDUCE_XOR     ? MPI_BXOR
                                               : MPI_OP_NULL;
    if (*type != MPI_DATATYPE_NULL && *op != MPI_OP_NULL) return OPDOCK_OK;
    return engine_fail(OPDOCK_UNSUPPORTED, "MPI has no reduction %" PRId64 " for type code %d with %d bits", reduction,
                       dtype.code, dtype.bits);
}

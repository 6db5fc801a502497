// Seeded inputs, and what reducing them must give, worked out with none of the library's code.
#pragma once

#include "harness.hpp"

#include <cmath>

inline const opdock_dtype DTYPES[] = {OPDOCK_F16, OPDOCK_BF16, OPDOCK_F32, OPDOCK_F64, OPDOCK_I8,
                                      OPDOCK_U8,  OPDOCK_I32,  OPDOCK_I64, OPDOCK_BOOL};

inline bool is_float(opdock_dtype dtype) {
    return dtype.code == OPDOCK_DTYPE_FLOAT || dtype.code == OPDOCK_DTYPE_BFLOAT;
}

inline bool is_defined(opdock_dtype dtype, int64_t reduction) {
    return is_float(dtype) ? reduction < OPDOCK_REDUCE_AND : reduction != OPDOCK_REDUCE_AVERAGE;
}

// A 16-bit float, from its definition.
struct Half {
    int fraction_bits, bias;

    explicit Half(opdock_dtype dtype)
        : fraction_bits(dtype.code == OPDOCK_DTYPE_BFLOAT ? 7 : 10), bias(fraction_bits == 7 ? 127 : 15) {}

    int infinity() const { return (2 * bias + 1) << fraction_bits; }

    double decode(uint16_t bits) const {
        int magnitude = bits & 0x7fff, exponent = std::max(magnitude >> fraction_bits, 1);
        double value = std::ldexp(magnitude - ((exponent - 1) << fraction_bits), exponent - bias - fraction_bits);
        value = magnitude < infinity() ? value : magnitude == infinity() ? INFINITY : NAN;
        return bits >> 15 ? -value : value;
    }

    uint16_t encode(double value) const {
        int sign = std::signbit(value) ? 0x8000 : 0;
        if (!std::isfinite(value)) return std::isnan(value) ? 0x7fff : sign | infinity();
        int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + bias, 1);
        int digits = int(std::nearbyint(std::ldexp(std::fabs(value), bias + fraction_bits - exponent)));
        return sign | std::min(((exponent - 1) << fraction_bits) + digits, infinity());
    }
};

inline double float_at(const Array &array, int64_t index) {
    if (array.dtype.bits == 16) return Half(array.dtype).decode(array.as<uint16_t>()[index]);
    return array.dtype.bits == 32 ? array.as<float>()[index] : array.as<double>()[index];
}

inline void set_float(Array &array, int64_t index, double value) {
    if (array.dtype.bits == 16) array.as<uint16_t>()[index] = Half(array.dtype).encode(value);
    if (array.dtype.bits == 32) array.as<float>()[index] = float(value);
    if (array.dtype.bits == 64) array.as<double>()[index] = value;
}

inline int64_t integer_at(const Array &array, int64_t index) {
    if (array.dtype.bits == 64) return array.as<int64_t>()[index];
    if (array.dtype.bits == 32) return array.as<int32_t>()[index];
    return array.dtype.code == OPDOCK_DTYPE_INT ? array.as<int8_t>()[index] : array.as<uint8_t>()[index];
}

inline void set_integer(Array &array, int64_t index, uint64_t value) {
    if (array.dtype.bits == 8) array.as<uint8_t>()[index] = uint8_t(value);
    if (array.dtype.bits == 32) array.as<uint32_t>()[index] = uint32_t(value);
    if (array.dtype.bits == 64) array.as<uint64_t>()[index] = value;
}

// Elements `first` to `first + count` of what `rank` contributes. Integers overflow; a few floats are special.
inline Array input_of(int rank, opdock_dtype dtype, int64_t count, int64_t first = 0) {
    static const double special[] = {NAN, INFINITY, -INFINITY, 0, 60000, 1e-7};
    Array array(dtype, count);
    for (int64_t index = 0; index < count; index++) {
        uint64_t bits = mix(uint64_t(rank + 1) << 40 ^ uint64_t(first + index));
        if (!is_float(dtype)) {
            set_integer(array, index, dtype.code == OPDOCK_DTYPE_BOOL ? bits & 1 : bits);
        } else {
            set_float(array, index, bits % 199 < 6 ? special[bits % 199] : double(int64_t(bits)) * 0x1p-61);
        }
    }
    return array;
}

template <typename T> T combine_floats(int64_t reduction, T total, T value) {
    if (std::isnan(total) || std::isnan(value)) return NAN;
    if (reduction == OPDOCK_REDUCE_MIN) return std::min(total, value);
    if (reduction == OPDOCK_REDUCE_MAX) return std::max(total, value);
    return reduction == OPDOCK_REDUCE_PRODUCT ? total * value : total + value;
}

inline int64_t combine_integers(int64_t reduction, int64_t total, int64_t value) {
    switch (reduction) {
    case OPDOCK_REDUCE_SUM: return int64_t(uint64_t(total) + uint64_t(value));
    case OPDOCK_REDUCE_PRODUCT: return int64_t(uint64_t(total) * uint64_t(value));
    case OPDOCK_REDUCE_MIN: return std::min(total, value);
    case OPDOCK_REDUCE_MAX: return std::max(total, value);
    case OPDOCK_REDUCE_AND: return total & value;
    case OPDOCK_REDUCE_OR: return total | value;
    default: return total ^ value;
    }
}

template <typename T> double reduce_floats(const std::vector<Array> &inputs, int64_t index, int64_t reduction) {
    T total = T(float_at(inputs[0], index));
    for (size_t rank = 1; rank < inputs.size(); rank++) {
        total = combine_floats(reduction, total, T(float_at(inputs[rank], index)));
    }
    return reduction == OPDOCK_REDUCE_AVERAGE ? total / T(inputs.size()) : total;
}

// In rank order, in f32 unless the data is f64, and rounded once: the promise is exact, and so is the comparison.
inline Array reduction_of(int size, opdock_dtype dtype, int64_t reduction, int64_t count, int64_t first = 0) {
    std::vector<Array> inputs;
    for (int rank = 0; rank < size; rank++) inputs.push_back(input_of(rank, dtype, count, first));
    Array result(dtype, count);
    for (int64_t index = 0; index < count; index++) {
        if (is_float(dtype)) {
            auto reduce = dtype.bits == 64 ? reduce_floats<double> : reduce_floats<float>;
            set_float(result, index, reduce(inputs, index, reduction));
            continue;
        }
        int64_t total = integer_at(inputs[0], index);
        for (int rank = 1; rank < size; rank++)
            total = combine_integers(reduction, total, integer_at(inputs[rank], index));
        set_integer(result, index, dtype.code == OPDOCK_DTYPE_BOOL ? total != 0 : total);
    }
    return result;
}

// Bit for bit, except that any NaN stands for any other.
inline void expect_equal(const Array &got, const Array &expected, const std::string &what) {
    CHECK(got.count == expected.count, "%s", what.c_str());
    size_t width = got.dtype.bits / 8;
    if (std::memcmp(got.data, expected.data, got.count * width) == 0) return;
    for (int64_t index = 0; index < got.count; index++) {
        bool both_nan =
            is_float(got.dtype) && std::isnan(float_at(got, index)) && std::isnan(float_at(expected, index));
        CHECK(both_nan || std::memcmp(got.data + index * width, expected.data + index * width, width) == 0,
              "%s: element %lld of %lld, dtype code %d of %d bits", what.c_str(), (long long)index,
              (long long)got.count, got.dtype.code, got.dtype.bits);
    }
}

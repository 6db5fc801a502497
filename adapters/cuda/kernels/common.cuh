// Types, 16-byte accesses and error reports for every kernel. NVRTC has no standard headers.
#pragma once

#ifdef __CUDACC__
#include "intrinsics.cuh"
#endif

#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};
using f32 = float;
using f64 = double;

DEVICE f32 widen(f16 value) { return f16_bits_to_float(value.bits); }
DEVICE f32 widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE f32 widen(f32 value) { return value; }
DEVICE f64 widen(f64 value) { return value; }

// The type that arithmetic on T is done in.
template <class T>
using Wide = decltype(widen(T()));

template <class T>
DEVICE T narrow(Wide<T> value) {
    return value;
}
template <>
DEVICE f16 narrow<f16>(f32 value) {
    return {u16(f16_pair_bits(value, 0))};
}
template <>
DEVICE bf16 narrow<bf16>(f32 value) {
    return {u16(bf16_pair_bits(value, 0))};
}

// 16 aligned bytes of T, which move in one access. Index them with constants, or they leave the registers.
template <class T, bool = sizeof(T) == 2>
struct alignas(16) Packet {
    static constexpr int SIZE = 16 / sizeof(T);
    T values[SIZE];

    DEVICE T operator[](int index) const { return values[index]; }
    DEVICE void set_pair(int index, T first, T second) {
        values[index] = first;
        values[index + 1] = second;
    }
};

template <class T>
struct alignas(16) Packet<T, true> {
    static constexpr int SIZE = 8;
    u32 pairs[4];

    DEVICE f32 operator[](int index) const { return half_of(T(), pairs[index / 2], index % 2); }
    DEVICE void set_pair(int index, f32 first, f32 second) { pairs[index / 2] = pair_of(T(), first, second); }

    static DEVICE f32 half_of(f16, u32 pair, bool high) { return f16_bits_to_float(u16(high ? pair >> 16 : pair)); }
    static DEVICE f32 half_of(bf16, u32 pair, bool high) {
        return __uint_as_float(high ? pair & ~0xffffu : pair << 16);
    }
    static DEVICE u32 pair_of(f16, f32 low, f32 high) { return f16_pair_bits(low, high); }
    static DEVICE u32 pair_of(bf16, f32 low, f32 high) { return bf16_pair_bits(low, high); }
};

template <class T>
DEVICE Packet<T> load_packet(const void *address) {
    return *static_cast<const Packet<T> *>(address);
}

template <class T>
DEVICE void store_packet(void *address, const Packet<T> &packet) {
    *static_cast<Packet<T> *>(address) = packet;
}

// A float type that is known only at run time; `FloatType` in src/launch.rs.
enum class FloatType : i32 { F32, F16, BF16, F64 };

template <class S>
DEVICE S load_float(const void *address, FloatType type) {
    if (type == FloatType::F32) return *static_cast<const f32 *>(address);
    if (type == FloatType::F64) return S(*static_cast<const f64 *>(address));
    const u16 bits = *static_cast<const u16 *>(address);
    return type == FloatType::F16 ? widen(f16{bits}) : widen(bf16{bits});
}

template <class S>
DEVICE void store_float(void *address, FloatType type, S value) {
    if (type == FloatType::F32) {
        *static_cast<f32 *>(address) = f32(value);
    } else if (type == FloatType::F64) {
        *static_cast<f64 *>(address) = value;
    } else {
        const f32 single = f32(value);
        *static_cast<u16 *>(address) = type == FloatType::F16 ? narrow<f16>(single).bits : narrow<bf16>(single).bits;
    }
}

// In host memory that the device can write; src/faults.rs reads it at the next wait.
struct FaultRecord {
    // Counts of reports. The host writes only the last, since over PCIe the GPU's atomics can undo a store of its.
    u32 claimed, written, taken;
    u64 kind;
    i64 values[6];
};

struct FaultSink {
    FaultRecord *record;
    u64 kind;
};

// Keeps the first report until the host has read it. The record is slow to reach, so report from few threads.
DEVICE void report_fault(const FaultSink &sink, i64 a, i64 b = 0, i64 c = 0, i64 d = 0, i64 e = 0, i64 f = 0) {
    volatile FaultRecord *record = sink.record;
    const u32 taken = record->taken;
    if (atomicCAS(&sink.record->claimed, taken, taken + 1) != taken) return;
    record->kind = sink.kind;
    record->values[0] = a;
    record->values[1] = b;
    record->values[2] = c;
    record->values[3] = d;
    record->values[4] = e;
    record->values[5] = f;
    __threadfence_system();
    record->written = taken + 1;
}

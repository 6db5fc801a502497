// The functions of f32 that training spends its time in, within 3 units in the last place. Those of the CPU drivers
// take several times as long. Each polynomial is a minimax fit over the range that its comment gives.

#pragma OPENCL FP_CONTRACT ON

// ln 2 in two parts, of which the first times any exponent is exact.
#define LN2_HIGH 0.693359375f
#define LN2_LOW -2.12194440e-4f

static inline float16 magnitude_of(float16 x) { return as_float16(as_int16(x) & 0x7fffffff); }
static inline float16 with_sign_of(float16 x, float16 positive) {
    return as_float16(as_int16(positive) | (as_int16(x) & ~0x7fffffff));
}

static inline float16 vector_exp(float16 x) {
    const int16 is_zero = x < -104.0f;
    x = is_zero ? 0.0f : x > 89.0f ? 89.0f : x;
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
    const float16 shifted = x * 1.44269504f + 12582912.0f;
    const float16 whole = shifted - 12582912.0f;
    const int16 exponent = as_int16(shifted) - 0x4b400000;
    // (exp(r) - 1 - r) / r^2, for |r| <= ln 2 / 2.
    const float16 r = (x - whole * LN2_HIGH) - whole * LN2_LOW;
    float16 p = (0.00138144311f * r + 0.00836879667f) * r + 0.0416683964f;
    p = (p * r + 0.166665196f) * r + 0.49999994f;
    // The power of two comes in halves, since it may be out of range where the result is not.
    const int16 first_half = exponent >> 1, second_half = exponent - first_half;
    const float16 scaled = (p * (r * r) + r + 1.0f) * as_float16((first_half + 127) << 23);
    return is_zero ? 0.0f : scaled * as_float16((second_half + 127) << 23);
}

static inline float16 vector_log(float16 x) {
    const int16 is_subnormal = x < FLT_MIN;
    // 0x3f3504f3 is the root of 1/2, so the mantissa is between that and the root of 2.
    const int16 bits = as_int16(as_uint16(is_subnormal ? x * 8388608.0f : x) - 0x3f3504f3u);
    const float16 exponent = OPDOCK_CONVERT(float16, (bits >> 23) - (is_subnormal & 23));
    const float16 f = as_float16((bits & 0x7fffff) + 0x3f3504f3) - 1.0f;
    // (log(1 + f) - f) / f^2.
    float16 p = (((-0.0762478858f * f + 0.129076883f) * f - 0.132433936f) * f + 0.141813442f) * f - 0.166089758f;
    p = (((p * f + 0.200019956f) * f - 0.250015885f) * f + 0.333333254f) * f - 0.499999881f;
    const float16 result = exponent * LN2_HIGH + (f + (p * (f * f) + exponent * LN2_LOW));
    return x > 0.0f ? (x == INFINITY ? x : result) : x == 0.0f ? (float16)(-INFINITY) : (float16)(NAN);
}

static inline float16 vector_tanh(float16 x) {
    const float16 a = magnitude_of(x), s = a * a;
    // (tanh(a) / a - 1) / a^2, for a < 0.625.
    float16 p = (-0.00571703678f * s + 0.0206505787f) * s - 0.0537434965f;
    p = (p * s + 0.133314908f) * s - 0.333332837f;
    const float16 large = 1.0f - 2.0f / (vector_exp(a > 10.0f ? 20.0f : a + a) + 1.0f);
    return with_sign_of(x, a < 0.625f ? p * s * a + a : large);
}

static inline float16 vector_erf(float16 x) {
    const float16 a = magnitude_of(x), s = a * a, t = (a > 4.0f ? 4.0f : a) - 1.0f;
    // erf(a) / a - 1, for a < 1.
    float16 p = ((7.8891193e-05f * s - 0.000802084105f) * s + 0.00518953521f) * s - 0.0268544443f;
    p = ((p * s + 0.112836003f) * s - 0.37612626f) * s + 0.128379166f;
    // log(erfc(1 + t)), for t from 0 to 3.
    float16 q = ((0.000168387822f * t - 0.00176660903f) * t + 0.00981831457f) * t - 0.0414627343f;
    q = ((q * t - 0.843126595f) * t - 2.63896632f) * t - 1.84960556f;
    return with_sign_of(x, a < 1.0f ? p * a + a : 1.0f - vector_exp(q));
}

#pragma OPENCL FP_CONTRACT OFF

// If any lane is huge, PoCL reduces the angles of all by a method that is wrong for small ones.
#define DEFINE_PERIODIC(name)                                                            \
    static inline float16 vector_##name(float16 x) {                                     \
        if (all(magnitude_of(x) < 0x1p22f)) return name(x);                              \
        float *lanes = (float *)&x;                                                      \
        NO_UNROLL for (int lane = 0; lane < 16; lane++) lanes[lane] = name(lanes[lane]); \
        return x;                                                                        \
    }
DEFINE_PERIODIC(sin)
DEFINE_PERIODIC(cos)
DEFINE_PERIODIC(tan)

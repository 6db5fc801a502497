// Rows for random numbers. Each call draws one key from the generator, and each element is Philox of its position.
#include "device/generator.h"
#include "lowering/formulas.h"
#include "lowering/pointwise.h"
#include "lowering/rows.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Dispatch.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/leaky_relu.h>

namespace opdock_torch {
namespace sampling {
namespace {

using namespace formulas;
using at::Tensor;
using Generator = std::optional<at::Generator>;

// A pass that stores random numbers to `like`, or to tensors of its shape.
class Draw : public Pass {
  public:
    // Make it after all checks, since it advances the generator.
    Draw(const Tensor &like, const Generator &generator)
        : is_double_(like.scalar_type() == c10::kDouble), key_(integer(key_for(like, generator))),
          position_(flat_position(like.sizes())) {}

    // 64 random bits for each element, and others in each call.
    Expr bits() { return philox(key_, position_, calls_++); }

    // A number from 0 up to but without 1.
    Expr uniform() { return is_double_ ? fraction(bits(), 0, 53) : fraction(bits(), 0, 24); }

    // Above 0 and below 1, and as near to 0 as the bits allow, for the tails of distributions.
    Expr positive(Expr word) {
        const int count = is_double_ ? 62 : 40;
        const Expr centered = fraction(word, 64 - count, count) + std::ldexp(0.5, -count);
        return minimum(centered, 1 - (is_double_ ? 0x1p-53 : 0x1p-24));
    }

    // A standard normal number, by Box and Muller's transform.
    Expr normal() {
        const Expr word = bits();
        return sqrt(-2 * log(positive(word))) * cos(2 * PI * (is_double_ ? uniform() : fraction(word, 0, 24)));
    }

    Expr happens(double probability) { return (bits() & 0xFFFFFFFF) < integer(std::llround(probability * 0x1p32)); }

    Expr real(double value) { return scalar(value, is_double_ ? c10::kDouble : c10::kFloat); }

    Tensor into(const Tensor &result, Expr value) {
        store(result, value);
        map();
        return result;
    }

  private:
    static int64_t key_for(const Tensor &like, const Generator &generator) {
        require_element_type(like.scalar_type());
        at::assert_no_internal_overlap(like);
        return static_cast<int64_t>(draw_seed(generator, like.device()));
    }

    Expr fraction(Expr word, int first, int count) {
        const Expr field = (word >> first) & ((int64_t{1} << count) - 1);
        const Expr narrowed = count < 32 ? field.cast(OPDOCK_I32) : field;
        return narrowed.cast(is_double_ ? OPDOCK_F64 : OPDOCK_F32) * std::ldexp(1.0, -count);
    }

    bool is_double_;
    Expr key_;
    Expr position_;
    int64_t calls_ = 0;
};

Tensor uniform(const Tensor &self, double from, double to, Generator generator) {
    require_floats(self);
    const double largest = largest_float(self.scalar_type());
    require(from >= -largest && from <= to && to <= largest && to - from <= largest);
    Draw draw(self, generator);
    const opdock_dtype element = element_of(self.scalar_type());
    const Expr low = draw.real(from);
    const Expr high = draw.real(to);
    const Expr value = (low + draw.uniform() * (high - low)).cast(element);
    // Rounding can reach the end, which is excluded.
    return draw.into(self, where(value >= high.cast(element), low, value));
}

Tensor normal(const Tensor &self, double mean, double deviation, Generator generator) {
    require_floats(self);
    require(deviation >= 0);
    Draw draw(self, generator);
    return draw.into(self, draw.real(mean) + draw.real(deviation) * draw.normal());
}

Tensor normal_between_tensors(const Tensor &mean, const Tensor &deviation, Generator generator) {
    const Tensor &like = mean.is_cpu() ? deviation : mean;
    require_floats(like);
    // This waits for a tensor on the device, as it does on CUDA.
    require(deviation.numel() == 0 || deviation.min().item<double>() >= 0);
    const Tensor result = new_tensor(at::infer_size_dimvector(mean.sizes(), deviation.sizes()), like.scalar_type());
    Draw draw(result, generator);
    const Expr scaled = draw.load(deviation, result.scalar_type()) * draw.normal();
    return draw.into(result, draw.load(mean, result.scalar_type()) + scaled);
}

Tensor on_host(double number) { return at::detail::scalar_tensor_static(number, c10::kDouble, c10::kCPU); }

Tensor normal_around(const Tensor &mean, double deviation, Generator generator) {
    return normal_between_tensors(mean, on_host(deviation), generator);
}

Tensor normal_spread_by(double mean, const Tensor &deviation, Generator generator) {
    return normal_between_tensors(on_host(mean), deviation, generator);
}

Tensor log_normal(const Tensor &self, double mean, double deviation, Generator generator) {
    require_floats(self);
    require(deviation > 0);
    Draw draw(self, generator);
    return draw.into(self, exp(draw.real(mean) + draw.real(deviation) * draw.normal()));
}

Tensor exponential(const Tensor &self, double rate, Generator generator) {
    require_floats(self);
    require(rate > 0);
    Draw draw(self, generator);
    return draw.into(self, -log(draw.positive(draw.bits())) / draw.real(rate));
}

Tensor cauchy(const Tensor &self, double median, double sigma, Generator generator) {
    require_floats(self);
    require(sigma > 0);
    Draw draw(self, generator);
    return draw.into(self, draw.real(median) + draw.real(sigma) * tan(PI * (draw.positive(draw.bits()) - 0.5)));
}

Tensor geometric(const Tensor &self, double probability, Generator generator) {
    require(probability > 0 && probability < 1 && self.scalar_type() != c10::kBool);
    Draw draw(self, generator);
    return draw.into(self, ceil(log(draw.positive(draw.bits())) / draw.real(std::log1p(-probability))));
}

// By Marsaglia and Tsang's method. A try fails less than once in 20, so 8 in a row hardly ever do.
Tensor standard_gamma(const Tensor &self, Generator generator) {
    require_floats(self);
    const Tensor result = new_tensor(self.sizes(), self.scalar_type());
    Draw draw(result, generator);
    const Expr shape = draw.load(self);
    const Expr center = where(shape < 1, shape + 1, shape) - 1.0 / 3;
    Expr accepted = center;
    for (int attempt = 0; attempt < 8; ++attempt) {
        const Expr x = draw.normal();
        const Expr root = 1 + x / sqrt(9 * center);
        const Expr cube = root * root * root;
        const Expr is_accepted = log(draw.positive(draw.bits())) < x * x / 2 + center * (1 - cube + log(cube));
        accepted = where(is_accepted, center * cube, accepted);
    }
    const Expr value = where(shape < 1, accepted * pow(draw.positive(draw.bits()), 1 / shape), accepted);
    const double least = self.scalar_type() == c10::kHalf ? 0x1p-14 : is_double(shape) ? 0x1p-1022 : 0x1p-126;
    return draw.into(result, maximum(value, least));
}

Tensor bernoulli(const Tensor &self, double probability, Generator generator) {
    require(probability >= 0 && probability <= 1);
    Draw draw(self, generator);
    return draw.into(self, draw.happens(probability));
}

Tensor bernoulli_by(const Tensor &self, const Tensor &probabilities, Generator generator) {
    require_floats(probabilities);
    require(at::is_expandable_to(probabilities.sizes(), self.sizes()));
    Draw draw(self, generator);
    const Expr chance = draw.uniform();
    return draw.into(self, chance < draw.load(probabilities, is_double(chance) ? c10::kDouble : c10::kFloat));
}

Tensor bernoulli_into(const Tensor &probabilities, Generator generator, const Tensor &out) {
    return bernoulli_by(out.resize_(probabilities.sizes()), probabilities, generator);
}

// The least and the greatest of the whole numbers that the type holds without a gap.
std::pair<int64_t, int64_t> whole_numbers_in(c10::ScalarType type) {
    require_element_type(type);
    return AT_DISPATCH_ALL_TYPES_AND3(c10::kHalf, c10::kBFloat16, c10::kBool, type, "random", [] {
        using Limits = std::numeric_limits<scalar_t>;
        if constexpr (Limits::is_integer) {
            return std::pair<int64_t, int64_t>(Limits::min(), Limits::max());
        } else {
            return std::pair<int64_t, int64_t>(-(int64_t{1} << Limits::digits), int64_t{1} << Limits::digits);
        }
    });
}

Tensor integers_between(const Tensor &self, int64_t from, std::optional<int64_t> to, Generator generator) {
    constexpr int64_t SIGN = std::numeric_limits<int64_t>::min();
    const auto [least, greatest] = whole_numbers_in(self.scalar_type());
    require(!to || from < *to);
    const int64_t last = to ? *to - 1 : greatest;
    require(least <= from && from <= last && last <= greatest);
    // It wraps to 0 or less for 2^63 numbers or more, and is then compared without its sign.
    const auto range = static_cast<int64_t>(static_cast<uint64_t>(last) - static_cast<uint64_t>(from) + 1);
    Draw draw(self, generator);
    const Expr bits = draw.bits();
    const Expr count = draw.integer(range);
    const Expr offset = range > 0 ? (bits & ~SIGN) % count : where((bits ^ SIGN) < (count ^ SIGN), bits, bits - count);
    return draw.into(self, draw.integer(from) + offset);
}

Tensor integers_below(const Tensor &self, int64_t to, Generator generator) {
    return integers_between(self, 0, to, generator);
}

Tensor integers(const Tensor &self, Generator generator) { return integers_between(self, 0, std::nullopt, generator); }

std::tuple<Tensor, Tensor> dropout(const Tensor &input, double probability, std::optional<bool> train) {
    require_floats(input);
    require(probability >= 0 && probability <= 1);
    const Tensor result = pointwise_result(input, input.scalar_type());
    const Tensor mask = new_tensor(result.sizes(), c10::kBool, result.strides());
    if (!train.value_or(true)) {
        return {result.copy_(input), mask.fill_(true)};
    }
    Draw draw(result, std::nullopt);
    const Expr x = draw.load(input);
    const Expr is_kept = draw.happens(1 - probability);
    draw.store(mask, is_kept);
    return {draw.into(result, x * where(is_kept, draw.real(probability == 1 ? 0 : 1 / (1 - probability)), 0)), mask};
}

Tensor rrelu_into(const Tensor &self, const Tensor &noise, const c10::Scalar &lower, const c10::Scalar &upper,
                  bool training, Generator generator, const Tensor &out) {
    require_floats(self);
    require(lower.toDouble() <= upper.toDouble() && noise.sizes() == self.sizes());
    require(noise.dtype() == self.dtype() && (!out.defined() || out.dtype() == self.dtype()));
    const Tensor result = pointwise_result(self, self.scalar_type(), out);
    if (!training) {
        return at::leaky_relu_outf(self, (lower.toDouble() + upper.toDouble()) / 2, const_cast<Tensor &>(result));
    }
    Draw draw(result, generator);
    const Expr x = draw.load(self);
    const Expr slope = draw.real(lower.toDouble()) + draw.real(upper.toDouble() - lower.toDouble()) * draw.uniform();
    const Expr factor = where(x <= 0, slope.cast(element_of(self.scalar_type())), 1);
    draw.store(noise, factor);
    return draw.into(result, x * factor);
}

template <bool IN_PLACE>
Tensor rrelu(const Tensor &self, const Tensor &noise, const c10::Scalar &lower, const c10::Scalar &upper, bool training,
             Generator generator) {
    return rrelu_into(self, noise, lower, upper, training, generator, IN_PLACE ? self : Tensor());
}

void add_rows(Table &table) {
    table.add("aten::uniform_", uniform);
    table.add("aten::normal_", normal);
    table.add("aten::normal.Tensor_Tensor", normal_between_tensors);
    table.add("aten::normal.Tensor_float", normal_around);
    table.add("aten::normal.float_Tensor", normal_spread_by);
    table.add("aten::log_normal_", log_normal);
    table.add("aten::exponential_", exponential);
    table.add("aten::cauchy_", cauchy);
    table.add("aten::geometric_", geometric);
    table.add("aten::_standard_gamma", standard_gamma);
    table.add("aten::bernoulli_.float", bernoulli);
    table.add("aten::bernoulli_.Tensor", bernoulli_by);
    table.add("aten::bernoulli.out", bernoulli_into);
    table.add("aten::random_", integers);
    table.add("aten::random_.to", integers_below);
    table.add("aten::random_.from", integers_between);
    table.add("aten::native_dropout", dropout);
    table.add("aten::rrelu_with_noise", rrelu<false>);
    table.add("aten::rrelu_with_noise_", rrelu<true>);
    table.add("aten::rrelu_with_noise.out", rrelu_into);
}

} // namespace
} // namespace sampling

void add_random_rows(Table &table) { sampling::add_rows(table); }

} // namespace opdock_torch

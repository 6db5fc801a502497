// Rows that copy, cast and fill, and the factories of ranges.
#include "lowering/numbers.h"
#include "lowering/rows.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ScalarOps.h>
#include <ATen/native/Resize.h>

namespace opdock_torch {
namespace filling {
namespace {

using at::Tensor;
using c10::Scalar;

Tensor copy(const Tensor &to, const Tensor &from, bool) {
    at::assert_no_internal_overlap(to);
    at::assert_no_partial_overlap(to, from);
    Pass pass;
    if (to.dtype() == from.dtype()) {
        pass.store(as_integers(to), pass.load(as_integers(from)));
    } else {
        pass.store(to, load_to_copy(pass, from, to.scalar_type()));
    }
    pass.map();
    return to;
}

// Stores the value's bits. The host converts it, so that every dtype can be filled.
Tensor fill_with(const Tensor &self, const Scalar &value) {
    if (self.numel() > 1 && c10::isReducedFloatingType(self.scalar_type()) && self.itemsize() == 2) {
        require_to_fit(value, self.scalar_type());
    }
    const Tensor element = at::detail::scalar_tensor_static(value, self.scalar_type(), c10::kCPU);
    int64_t words[2] = {};
    std::memcpy(words, element.const_data_ptr(), element.itemsize());
    // Unlike other operators, this one may write to an expanded tensor.
    at::DimVector sizes(self.sizes());
    for (int64_t dim = 0; dim < self.dim(); ++dim) {
        sizes[dim] = self.stride(dim) == 0 ? std::min<int64_t>(sizes[dim], 1) : sizes[dim];
    }
    const Tensor target = as_integers(self.sizes() == sizes ? self : view_of(self, sizes, self.strides()));
    Pass pass;
    const Expr first = pass.scalar(words[0], target.scalar_type());
    const bool has_two_words = self.itemsize() > 8;
    const auto is_second = [&] { return pass.position(self.dim(), target.dim()) == 1; };
    pass.store(target, has_two_words ? where(is_second(), pass.integer(words[1]), first) : first);
    pass.map();
    return self;
}

Tensor fill_from(const Tensor &self, const Tensor &value) {
    require(value.dim() == 0);
    if (value.is_cpu()) {
        return fill_with(self, value.item());
    }
    return self.copy_(value.is_alias_of(self) ? value.clone() : value);
}

Tensor zero(const Tensor &self) { return fill_with(self, 0); }

// `start + index * step`, for `count` indices, in `type`. The CPU uses f64 for f32 as well. Here 62 bits of fixed point
// stand in for it, which every device has.
Expr progression(Pass &pass, Expr index, double start, double step, int64_t count, c10::ScalarType type) {
    if (type == c10::kDouble) {
        const Expr first = pass.scalar(start, type);
        return first + index.cast(OPDOCK_F64) * pass.scalar(step, type);
    }
    const double reach = std::abs(start) + std::abs(step) * std::max<int64_t>(count, 1);
    require(reach < largest_float(c10::kFloat));
    const int point = std::min(61 - std::ilogb(std::max(reach, 1e-45)), 240);
    const Expr first = pass.integer(std::llrint(std::ldexp(start, point)));
    const Expr fixed = first + index * pass.integer(std::llrint(std::ldexp(step, point)));
    // The unit itself may be less than any f32.
    const Expr scaled = fixed.cast(OPDOCK_F32) * pass.scalar(std::ldexp(1.0, -point / 2), c10::kFloat);
    return scaled * pass.scalar(std::ldexp(1.0, point / 2 - point), c10::kFloat);
}

// Stores a function of each element's number. An `out` with the right count keeps its shape.
Tensor generate(const Tensor &out, int64_t count, c10::function_ref<Expr(Pass &, Expr index)> formula) {
    require_element_type(out.scalar_type());
    require(count >= 0 && out.scalar_type() != c10::kBool);
    if (out.numel() != count) {
        at::native::resize_output(out, {count});
    }
    Pass pass;
    pass.store(out, formula(pass, pass.flat_position(out.sizes())));
    pass.map();
    return out;
}

// How many steps lead from the start to the end.
double steps_between(const Scalar &start, const Scalar &end, const Scalar &step) {
    require(!start.isComplex() && !end.isComplex() && !step.isComplex());
    const double steps = (end.toDouble() - start.toDouble()) / step.toDouble();
    require(steps >= 0 && steps < 0x1p62 && std::isfinite(step.toDouble()));
    return steps;
}

Tensor count_from(const Scalar &start, const Scalar &step, int64_t count, const Tensor &out) {
    return generate(out, count, [&](Pass &pass, Expr index) {
        if (out.is_floating_point()) {
            return progression(pass, index, start.toDouble(), step.toDouble(), count, out.scalar_type());
        }
        require(step.toLong() != 0);
        const Expr first = pass.integer(start.toLong());
        return first + index * pass.integer(step.toLong());
    });
}

Tensor arange(const Scalar &start, const Scalar &end, const Scalar &step, const Tensor &out) {
    const double steps = steps_between(start, end, step);
    if (out.scalar_type() != c10::kLong || start.isFloatingPoint() || end.isFloatingPoint() || step.isFloatingPoint()) {
        return count_from(start, step, static_cast<int64_t>(std::ceil(steps)), out);
    }
    const __int128 stride = step.toLong();
    const __int128 span = __int128{end.toLong()} - start.toLong();
    return count_from(start, step, static_cast<int64_t>((span + stride - (stride > 0 ? 1 : -1)) / stride), out);
}

Tensor range(const Scalar &start, const Scalar &end, const Scalar &step, const Tensor &out) {
    return count_from(start, step, static_cast<int64_t>(steps_between(start, end, step)) + 1, out);
}

// Each half counts from its own end, so that both ends are exact.
Expr evenly_spaced(Pass &pass, Expr index, double start, double end, int64_t steps, c10::ScalarType type) {
    require(std::isfinite(end - start));
    const double step = steps > 1 ? (end - start) / (steps - 1) : 0;
    const int64_t half = std::max<int64_t>(steps / 2, 1);
    // Truncating to an integer would show the least difference from the CPU's f64.
    const c10::ScalarType computed = is_integer(type) ? c10::kDouble : type;
    const Expr rising = progression(pass, index, start, step, steps, computed);
    const Expr falling = progression(pass, pass.integer(steps - 1) - index, end, -step, steps, computed);
    return where(index < pass.integer(half), rising, falling);
}

Tensor linspace(const Scalar &start, const Scalar &end, int64_t steps, const Tensor &out) {
    const auto bound = [&](const Scalar &number) {
        require_to_fit(number, out.scalar_type());
        return out.is_floating_point() ? number.toDouble() : static_cast<double>(number.toLong());
    };
    return generate(out, steps, [&](Pass &pass, Expr index) {
        return evenly_spaced(pass, index, bound(start), bound(end), steps, out.scalar_type());
    });
}

Tensor logspace(const Scalar &start, const Scalar &end, int64_t steps, double base, const Tensor &out) {
    // The CPU first converts the exponents to the result's type, unless there is only one.
    const auto bound = [&](const Scalar &number) {
        const c10::ScalarType type = steps == 1 ? c10::kDouble : out.scalar_type();
        return at::detail::scalar_tensor_static(number, type, c10::kCPU).item<double>();
    };
    return generate(out, steps, [&](Pass &pass, Expr index) {
        const Expr exponent = evenly_spaced(pass, index, bound(start), bound(end), steps, out.scalar_type());
        return pow(pass.scalar(base, exponent), exponent);
    });
}

Tensor eye(int64_t rows, int64_t columns, const Tensor &out) {
    require_element_type(out.scalar_type());
    require(rows >= 0 && columns >= 0);
    out.resize_({rows, columns});
    Pass pass;
    pass.store(out, pass.counter({1, -1}) == 0);
    pass.map();
    return out;
}

Tensor square_eye(int64_t size, const Tensor &out) { return eye(size, size, out); }

} // namespace
} // namespace filling

void add_filling_rows(Table &table) {
    table.add("aten::copy_", filling::copy);
    table.add("aten::fill_.Scalar", filling::fill_with);
    table.add("aten::fill_.Tensor", filling::fill_from);
    table.add("aten::zero_", filling::zero);
    table.add("aten::arange.start_out", filling::arange);
    table.add("aten::range.out", filling::range);
    table.add("aten::linspace.out", filling::linspace);
    table.add("aten::logspace.out", filling::logspace);
    table.add("aten::eye.out", filling::square_eye);
    table.add("aten::eye.m_out", filling::eye);
}

} // namespace opdock_torch

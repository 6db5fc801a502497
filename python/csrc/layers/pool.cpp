// Pooling. Torch computes it in one dimension as in two.
#include "layers/named.h"
#include "layers/rows.h"

namespace opdock_torch {
namespace {

// The windows of one call. The lists are None if they are adaptive.
class Pool {
  public:
    Pool(const Tensor &input, int64_t rank, IntArrayRef window, IntArrayRef stride, IntArrayRef padding,
         IntArrayRef dilation, bool round_up)
        : Pool(input, rank, round_up ? OPDOCK_POOL_CEIL : 0) {
        const std::vector<int64_t> windows = for_each_dim(window, rank);
        const std::vector<int64_t> strides = stride.empty() ? windows : for_each_dim(stride, rank);
        const std::vector<int64_t> paddings = for_each_dim(padding, rank);
        const std::vector<int64_t> dilations = for_each_dim(dilation, rank);
        for (int64_t dim = 0; dim < rank; ++dim) {
            const int64_t size = input.size(dim - rank);
            const int64_t step = strides[dim];
            const int64_t reach = dilations[dim] * (windows[dim] - 1) + 1;
            const int64_t room = size + 2 * paddings[dim] - reach + (round_up ? step - 1 : 0);
            require(step > 0 && room >= 0);
            const bool last_starts_outside = round_up && room / step * step >= size + paddings[dim];
            output_sizes_.push_back(room / step + !last_starts_outside);
        }
        window_ = windows;
        stride_ = strides;
        padding_ = paddings;
        dilation_ = dilations;
    }

    Pool(const Tensor &input, int64_t rank, IntArrayRef sizes) : Pool(input, rank, OPDOCK_POOL_ADAPTIVE) {
        require(std::ssize(sizes) == rank && std::ranges::min(sizes) >= 0);
        output_sizes_.append(sizes.begin(), sizes.end());
    }

    TwoTensors maximum() const {
        static const opdock::Op op("max_pool");
        const Tensor output = new_output(input_.scalar_type());
        const Tensor positions = new_output(c10::kLong);
        launch(op, {batched(input_), window_, stride_, padding_, dilation_, flags_, batched(output),
                    batched(positions)});
        return {output, positions};
    }

    Tensor maximum_backward(const Tensor &gradient, const Tensor &positions) const {
        static const opdock::Op op("max_pool_backward");
        const Tensor result = new_input_gradient(gradient);
        launch(op, {batched(gradient), batched(positions), window_, stride_, padding_, dilation_, flags_,
                    batched(result)});
        return result;
    }

    Tensor average(bool count_padding = false, std::optional<int64_t> divisor = {}) const {
        static const opdock::Op op("average_pool");
        return launch_average(op, input_, new_output(input_.scalar_type()), count_padding, divisor);
    }

    Tensor average_backward(const Tensor &gradient, bool count_padding = false,
                            std::optional<int64_t> divisor = {}) const {
        static const opdock::Op op("average_pool_backward");
        return launch_average(op, gradient, new_input_gradient(gradient), count_padding, divisor);
    }

  private:
    Pool(const Tensor &input, int64_t rank, int64_t flags) : input_(input), rank_(rank), flags_(flags) {
        require(input.dim() == rank + 1 || input.dim() == rank + 2);
        require(flags == OPDOCK_POOL_ADAPTIVE || input.size(-rank - 1) != 0);
        output_sizes_.assign(input.sizes().begin(), input.sizes().end() - rank);
    }

    // Both directions have these arguments. Gives `to`.
    Tensor launch_average(const opdock::Op &op, const Tensor &from, const Tensor &to, bool count_padding,
                          std::optional<int64_t> divisor) const {
        require(divisor != 0);
        const int64_t flags = flags_ | (count_padding ? OPDOCK_POOL_COUNT_PADDING : 0);
        launch(op, {batched(from), window_, stride_, padding_, flags, divisor.value_or(0), batched(to)});
        return to;
    }

    Tensor batched(const Tensor &tensor) const { return input_.dim() == rank_ + 1 ? tensor.unsqueeze(0) : tensor; }

    Tensor new_output(c10::ScalarType type) const {
        const bool has_batch = input_.dim() == rank_ + 2;
        return new_in_format(output_sizes_, type,
                             has_batch ? input_.suggest_memory_format() : c10::MemoryFormat::Contiguous);
    }

    Tensor new_input_gradient(const Tensor &gradient) const {
        require(gradient.sizes() == IntArrayRef(output_sizes_));
        return new_like(input_);
    }

    Tensor input_;
    int64_t rank_;
    int64_t flags_;
    c10::IValue window_, stride_, padding_, dilation_;
    at::DimVector output_sizes_;
};

template <int64_t RANK>
TwoTensors lower_max_pool(const Tensor &self, IntArrayRef window, IntArrayRef stride, IntArrayRef padding,
                          IntArrayRef dilation, bool round_up) {
    return Pool(self, RANK, window, stride, padding, dilation, round_up).maximum();
}

template <int64_t RANK>
Tensor lower_max_pool_backward(const Tensor &gradient, const Tensor &self, IntArrayRef window, IntArrayRef stride,
                               IntArrayRef padding, IntArrayRef dilation, bool round_up, const Tensor &positions) {
    return Pool(self, RANK, window, stride, padding, dilation, round_up).maximum_backward(gradient, positions);
}

Pool average_pool_of(const Tensor &self, int64_t rank, IntArrayRef window, IntArrayRef stride, IntArrayRef padding,
                     bool round_up) {
    Pool pool(self, rank, window, stride, padding, {1}, round_up);
    // Only in three dimensions does torch refuse a window that is larger than the input.
    require(rank == 2 || std::ranges::equal(for_each_dim(window, rank), self.sizes().slice(self.dim() - rank),
                                            std::less_equal()));
    return pool;
}

template <int64_t RANK>
Tensor lower_average(const Tensor &self, IntArrayRef window, IntArrayRef stride, IntArrayRef padding, bool round_up,
                     bool count_padding, std::optional<int64_t> divisor) {
    return average_pool_of(self, RANK, window, stride, padding, round_up).average(count_padding, divisor);
}

template <int64_t RANK>
Tensor lower_average_backward(const Tensor &gradient, const Tensor &self, IntArrayRef window, IntArrayRef stride,
                              IntArrayRef padding, bool round_up, bool count_padding, std::optional<int64_t> divisor) {
    const Pool pool = average_pool_of(self, RANK, window, stride, padding, round_up);
    return pool.average_backward(gradient, count_padding, divisor);
}

Pool adaptive_pool_of(const Tensor &gradient, const Tensor &self, int64_t rank) {
    require(gradient.dim() > rank);
    return Pool(self, rank, gradient.sizes().slice(gradient.dim() - rank));
}

template <int64_t RANK> TwoTensors lower_adaptive_max(const Tensor &self, IntArrayRef sizes) {
    return Pool(self, RANK, sizes).maximum();
}

template <int64_t RANK>
Tensor lower_adaptive_max_backward(const Tensor &gradient, const Tensor &self, const Tensor &positions) {
    return adaptive_pool_of(gradient, self, RANK).maximum_backward(gradient, positions);
}

template <int64_t RANK> Tensor lower_adaptive_average(const Tensor &self, IntArrayRef sizes) {
    return Pool(self, RANK, sizes).average();
}

template <int64_t RANK> Tensor lower_adaptive_average_backward(const Tensor &gradient, const Tensor &self) {
    return adaptive_pool_of(gradient, self, RANK).average_backward(gradient);
}

template <int64_t RANK> void add_pools(Table &table) {
    const std::string pool = c10::str("_pool", RANK, "d");
    table.add("aten::max" + pool + "_with_indices", lower_max_pool<RANK>);
    table.add("aten::max" + pool + "_with_indices_backward", lower_max_pool_backward<RANK>);
    table.add("aten::avg" + pool, lower_average<RANK>);
    table.add("aten::avg" + pool + "_backward", lower_average_backward<RANK>);
    table.add("aten::adaptive_max" + pool, lower_adaptive_max<RANK>);
    table.add("aten::adaptive_max" + pool + "_backward", lower_adaptive_max_backward<RANK>);
    table.add("aten::_adaptive_avg" + pool, lower_adaptive_average<RANK>);
    table.add("aten::_adaptive_avg" + pool + "_backward", lower_adaptive_average_backward<RANK>);
}

} // namespace

void add_pool_rows(Table &table) {
    add_pools<2>(table);
    add_pools<3>(table);
}

} // namespace opdock_torch

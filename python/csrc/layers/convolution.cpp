// Convolutions. A transposed one is the input's gradient of a plain one, so the two share three operators.
#include "layers/named.h"
#include "layers/rows.h"

namespace opdock_torch {
namespace {

class Convolution {
  public:
    Convolution(const Tensor &input, const Tensor &weight, IntArrayRef stride, IntArrayRef padding,
                IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups)
        : groups_(groups) {
        const int64_t rank = weight.dim() - 2;
        require(rank >= 1 && rank <= 3 && input.dim() == weight.dim() && groups > 0 && weight.numel() != 0);
        require(input.is_floating_point() && (input.numel() != 0 || input.size(0) == 0));
        stride_ = for_each_dim(stride, rank);
        padding_ = padding_after_ = for_each_dim(padding, rank);
        dilation_ = for_each_dim(dilation, rank);
        const std::vector<int64_t> extra = for_each_dim(output_padding, rank);
        output_sizes_ = {input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
        for (int64_t dim = 0; dim < rank; ++dim) {
            require(stride_[dim] > 0 && dilation_[dim] > 0 && padding_[dim] >= 0 && extra[dim] >= 0);
            const int64_t reach = dilation_[dim] * (weight.size(dim + 2) - 1) + 1 - 2 * padding_[dim];
            const int64_t size = input.size(dim + 2);
            if (transposed) {
                require(extra[dim] < std::max(stride_[dim], dilation_[dim]));
                padding_after_[dim] -= extra[dim];
                output_sizes_.push_back((size - 1) * stride_[dim] + reach + extra[dim]);
            } else {
                output_sizes_.push_back(size < reach ? 0 : (size - reach) / stride_[dim] + 1);
            }
            require(output_sizes_.back() > 0);
        }
        const c10::MemoryFormat of_input = input.suggest_memory_format();
        format_ = of_input == c10::MemoryFormat::Contiguous ? weight.suggest_memory_format() : of_input;
    }

    IntArrayRef output_sizes() const { return output_sizes_; }

    // Takes `data` from a plain convolution's input to its output, or `backwards`. `sizes` are the result's.
    Tensor apply(const Tensor &data, const Tensor &weight, const Tensor &bias, bool backwards,
                 IntArrayRef sizes) const {
        static const opdock::Op forward_op("convolution");
        static const opdock::Op backward_op("convolution_backward_input");
        const Tensor result = new_in_format(sizes, data.scalar_type(), format_);
        launch(backwards ? backward_op : forward_op,
               {data, weight, bias, stride_, padding_, padding_after_, dilation_, groups_, result});
        return result;
    }

    // The weight's gradient, from the tensors on each side of a plain convolution.
    Tensor weight_gradient(const Tensor &output_side, const Tensor &input_side, const Tensor &weight) const {
        static const opdock::Op op("convolution_backward_weight");
        const Tensor result = new_like(weight);
        launch(op, {output_side, input_side, stride_, padding_, padding_after_, dilation_, groups_, result});
        return result;
    }

  private:
    std::vector<int64_t> stride_, padding_, padding_after_, dilation_, output_sizes_;
    int64_t groups_;
    c10::MemoryFormat format_;
};

Tensor lower_convolution(const Tensor &input, const Tensor &weight, const OptionalTensor &bias, IntArrayRef stride,
                         IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
                         int64_t groups) {
    const Convolution convolution(input, weight, stride, padding, dilation, transposed, output_padding, groups);
    return convolution.apply(input, weight, or_undefined(bias), transposed, convolution.output_sizes());
}

ThreeTensors lower_convolution_backward(const Tensor &gradient, const Tensor &input, const Tensor &weight,
                                        at::OptionalIntArrayRef /*bias_sizes*/, IntArrayRef stride, IntArrayRef padding,
                                        IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
                                        int64_t groups, std::array<bool, 3> wanted) {
    const Convolution convolution(input, weight, stride, padding, dilation, transposed, output_padding, groups);
    require(gradient.sizes() == convolution.output_sizes());
    Tensor grad_input, grad_weight, grad_bias;
    if (wanted[0]) {
        grad_input = convolution.apply(gradient, weight, {}, !transposed, input.sizes());
    }
    if (wanted[1]) {
        grad_weight = convolution.weight_gradient(transposed ? input : gradient, transposed ? gradient : input, weight);
    }
    if (wanted[2]) {
        grad_bias = new_tensor({gradient.size(1)}, gradient.scalar_type());
        Pass pass;
        pass.store(along(grad_bias, 1, gradient.dim()), pass.load(gradient));
        const uint64_t all_but_channels = ((uint64_t{1} << gradient.dim()) - 1) & ~uint64_t{2};
        pass.reduce(OPDOCK_REDUCE_SUM, all_but_channels);
    }
    return {grad_input, grad_weight, grad_bias};
}

// What traced models call: `convolution`, with hints for cuDNN after its arguments.
void lower_traced_convolution(const Operator &op, Stack &stack) {
    static const Operator plain = c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", "");
    const std::span<const c10::IValue> arguments = arguments_of(op, stack).first(plain.schema().arguments().size());
    Stack call(arguments.begin(), arguments.end());
    run_lowerings(plain, call);
    finish(op, stack, std::move(call));
}

} // namespace

void add_convolution_rows(Table &table) {
    table.add("aten::convolution", lower_convolution);
    table.add("aten::_convolution", Lowering(lower_traced_convolution));
    table.add("aten::convolution_backward", lower_convolution_backward);
}

} // namespace opdock_torch

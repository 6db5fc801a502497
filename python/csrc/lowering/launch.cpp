#include "lowering/launch.h"

#include "core/context.h"
#include "core/tensor.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/strides.h>

namespace opdock_torch {
namespace {

// `map_reduce` needs one of its own.
constexpr int64_t MOST_DIMS = OPDOCK_MAX_DIMS - 1;

int32_t next_slot(const auto &list) { return static_cast<int32_t>(list.size()); }

c10::Scalar value_on_host(const at::Tensor &tensor) {
    const void *data = tensor.const_data_ptr();
    switch (tensor.scalar_type()) {
    case c10::kDouble:
        return *static_cast<const double *>(data);
    case c10::kLong:
        return *static_cast<const int64_t *>(data);
    default:
        return tensor.item();
    }
}

template <class Item> opdock_list list_of(const c10::SmallVectorImpl<Item> &items) {
    return {sizeof(opdock_list), static_cast<int64_t>(items.size()), items.data()};
}

// Borrows the tensors.
class DescribedTensors {
  public:
    explicit DescribedTensors(at::TensorList tensors) {
        for (const at::Tensor &tensor : tensors) {
            views_.push_back(describe(tensor));
        }
        for (const opdock_tensor &view : views_) {
            addresses_.push_back(&view);
        }
        list_ = list_of(addresses_);
    }
    DescribedTensors(const DescribedTensors &) = delete;

    const opdock_list *get() const { return &list_; }

  private:
    c10::SmallVector<opdock_tensor, 4> views_;
    c10::SmallVector<const opdock_tensor *, 4> addresses_;
    opdock_list list_;
};

} // namespace

void require_on_device(const at::Tensor &tensor) {
    require(tensor.is_privateuseone());
    if (tensor.dim() > MOST_DIMS) {
        decline(c10::str("the primitives take at most ", MOST_DIMS, " dimensions"));
    }
    // A storage can be shrunk under its tensors, as sharded training does.
    const size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                           tensor.storage_offset());
    TORCH_CHECK(needed <= tensor.storage().nbytes(), "opdock: a tensor reaches past the end of its storage");
}

opdock_dtype element_of(c10::ScalarType type) {
    switch (type) {
    case c10::kFloat:
    case c10::kDouble:
    case c10::kHalf:
    case c10::kBFloat16:
    case c10::kLong:
    case c10::kInt:
    case c10::kShort:
    case c10::kChar:
    case c10::kByte:
    case c10::kBool:
        return dtype_of(type);
    default:
        decline(c10::str("the primitives have no ", type));
    }
}

at::Tensor new_tensor(at::IntArrayRef sizes, c10::ScalarType type, at::IntArrayRef strides) {
    constexpr c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
    c10::Allocator *allocator = c10::GetAllocator(c10::kPrivateUse1);
    if (strides.empty()) {
        return at::detail::empty_generic(sizes, allocator, keys, type, std::nullopt);
    }
    return at::detail::empty_strided_generic(sizes, strides, allocator, keys, type);
}

at::Tensor view_of(const at::Tensor &tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                                               tensor.key_set(), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, tensor.storage_offset() + offset);
    return view;
}

void dispatch(const opdock::Op &op, c10::Device device, const void *args) {
    const opdock_status status = Context(device).dispatch(op, args);
    // Nothing was written. Torch allows overlaps that opdock does not.
    if (status == OPDOCK_INVALID_ARGUMENT) {
        decline(api().opdock_last_error());
    }
    check(status);
}

Expr Pass::load(const at::Tensor &tensor) { return load(tensor, tensor.scalar_type()); }

Expr Pass::load(const at::Tensor &tensor, c10::ScalarType type) {
    if (tensor.is_cpu() && tensor.dim() == 0) {
        return scalar(value_on_host(tensor), type);
    }
    const Expr element = element_of_tensor(tensor);
    return tensor.scalar_type() == type ? element : element.cast(element_of(type));
}

Expr Pass::element_of_tensor(const at::Tensor &tensor) {
    for (auto known = known_.rbegin(); known != known_.rend(); ++known) {
        if (known->first.is_same(tensor)) {
            return known->second;
        }
    }
    require_on_device(tensor);
    const Expr element = builder_.load(next_slot(inputs_), element_of(tensor.scalar_type()));
    inputs_.push_back(tensor);
    if (shares_loads_) {
        define(tensor, element);
    }
    return element;
}

Expr Pass::scalar(const c10::Scalar &value, opdock_dtype type) {
    if (value.isComplex()) {
        decline("the primitives have no complex numbers");
    }
    const bool is_real = opdock::widened(type).code == OPDOCK_DTYPE_FLOAT;
    const int32_t slot = is_real ? next_slot(reals_) : next_slot(integers_);
    if (is_real) {
        reals_.push_back(value.toDouble());
    } else if (type.code == OPDOCK_DTYPE_BOOL) {
        integers_.push_back(value.toBool());
    } else {
        integers_.push_back(value.type() == c10::kUInt64 ? static_cast<int64_t>(value.toUInt64()) : value.toLong());
    }
    return builder_.scalar(slot, type);
}

Expr Pass::counter(at::IntArrayRef steps, int64_t start) {
    counters_.push_back(start);
    counters_.append(steps.begin(), steps.end());
    return builder_.counter(counter_count_++);
}

Expr Pass::position(int64_t dim, int64_t ndim) {
    std::vector<int64_t> steps(ndim, 0);
    steps[dim] = 1;
    return counter(steps);
}

Expr Pass::flat_position(at::IntArrayRef sizes) { return counter(c10::contiguous_strides(sizes)); }

void Pass::store(const at::Tensor &tensor, const Expr &value) {
    require_on_device(tensor);
    builder_.store(next_slot(outputs_), element_of(tensor.scalar_type()), value);
    outputs_.push_back(tensor);
}

void Pass::map() const { launch(0, 0, {}); }

void Pass::reduce(int64_t reduction, uint64_t dims, const at::Tensor &positions) const {
    launch(reduction, dims, positions);
}

void Pass::launch(int64_t reduction, uint64_t dims, const at::Tensor &positions) const {
    static const opdock::Op map_op("map");
    static const opdock::Op reduce_op("map_reduce");
    const opdock_program *program = builder_.finish().get();
    const DescribedTensors inputs(inputs_);
    const DescribedTensors outputs(outputs_);
    const opdock_list integers = list_of(integers_);
    const opdock_list reals = list_of(reals_);
    const opdock_list counters = list_of(counters_);
    if (reduction == 0) {
        const opdock_map_args args{sizeof args, program, inputs.get(), &integers, &reals, &counters, outputs.get()};
        return dispatch(map_op, outputs_[0].device(), &args);
    }
    const Borrowed where(positions);
    const opdock_map_reduce_args args{sizeof args, program,   inputs.get(),  &integers,     &reals,
                                      &counters,   reduction, int64_t(dims), outputs.get(), where.get()};
    dispatch(reduce_op, outputs_[0].device(), &args);
}

void launch_matmul(const at::Tensor &output, const at::Tensor &a, const at::Tensor &b, const at::Tensor &c,
                   double alpha, double beta) {
    static const opdock::Op op("matmul");
    element_of(output.scalar_type());
    for (const at::Tensor *tensor : {&output, &a, &b, &c}) {
        if (tensor->defined()) {
            require_on_device(*tensor);
        }
    }
    const Borrowed views[] = {Borrowed(a), Borrowed(b), Borrowed(c), Borrowed(output)};
    const opdock_matmul_args args{sizeof args, views[0], views[1], views[2], alpha, beta, views[3]};
    dispatch(op, output.device(), &args);
}

} // namespace opdock_torch

#include "distributed/collectives.h"

#include "core/tensor.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

namespace opdock_torch {
namespace {

bool needs_no_copy(const at::Tensor &tensor) { return tensor.is_contiguous() && !is_lazy(tensor); }

// The values of `input` in contiguous memory: its own if it can be.
at::Tensor send_buffer(const at::Tensor &input) {
    return needs_no_copy(input) ? input : input.clone(at::MemoryFormat::Contiguous);
}

// Contiguous memory for the values of `output`: its own if it can be. `store_result` finishes the job.
at::Tensor receive_buffer(const at::Tensor &output) {
    return needs_no_copy(output) ? output : at::empty(output.sizes(), output.options());
}

void store_result(const at::Tensor &result, const at::Tensor &output) {
    if (!result.is_same(output)) {
        output.copy_(result);
    }
}

at::Tensor concatenated(const Tensors &parts) {
    Tensors flat;
    for (const at::Tensor &part : parts) {
        flat.push_back(part.reshape(-1));
    }
    return at::cat(flat);
}

void store_parts(const at::Tensor &flat, const Tensors &outputs) {
    int64_t start = 0;
    for (const at::Tensor &output : outputs) {
        output.copy_(flat.narrow(0, start, output.numel()).view(output.sizes()));
        start += output.numel();
    }
}

bool all_equal(const std::vector<int64_t> &counts) { return std::ranges::min(counts) == std::ranges::max(counts); }

template <class Item> opdock_list list_of(const std::vector<Item> &items) {
    return {sizeof(opdock_list), static_cast<int64_t>(items.size()), items.data()};
}

struct Reduction {
    c10d::ReduceOp::RedOpType in_torch;
    int64_t in_opdock;
};

constexpr Reduction REDUCTIONS[] = {
    {c10d::ReduceOp::SUM, OPDOCK_REDUCE_SUM},         {c10d::ReduceOp::AVG, OPDOCK_REDUCE_AVERAGE},
    {c10d::ReduceOp::PRODUCT, OPDOCK_REDUCE_PRODUCT}, {c10d::ReduceOp::MIN, OPDOCK_REDUCE_MIN},
    {c10d::ReduceOp::MAX, OPDOCK_REDUCE_MAX},         {c10d::ReduceOp::BAND, OPDOCK_REDUCE_AND},
    {c10d::ReduceOp::BOR, OPDOCK_REDUCE_OR},          {c10d::ReduceOp::BXOR, OPDOCK_REDUCE_XOR},
};

bool is_premultiplied(const c10d::ReduceOp &op) { return op.op_ == c10d::ReduceOp::PREMUL_SUM; }

const c10d::NCCLPreMulSumSupplement &factor_of(const c10d::ReduceOp &op) {
    TORCH_CHECK_VALUE(op.supplement_, "opdock: ReduceOp.PREMUL_SUM needs a factor");
    return static_cast<const c10d::NCCLPreMulSumSupplement &>(*op.supplement_);
}

// What this rank adds to a reduction, in contiguous memory. `input` stays as it is.
at::Tensor contribution(const at::Tensor &input, const c10d::ReduceOp &op) {
    if (!is_premultiplied(op)) {
        return send_buffer(input);
    }
    TORCH_CHECK_VALUE(input.is_floating_point() || input.is_complex(),
                      "opdock: ReduceOp.PREMUL_SUM takes floating-point tensors, got ", input.scalar_type());
    const at::Tensor &factor = factor_of(op).tensor_factor;
    if (!factor.defined()) {
        return send_buffer(input * factor_of(op).double_factor);
    }
    // With no dimension, a factor on the host suits any device.
    const at::Tensor number = factor.reshape({});
    return send_buffer((input * (number.is_cpu() ? number : number.to(input.device()))).to(input.scalar_type()));
}

int64_t reduction_of(const c10d::ReduceOp &op) {
    if (is_premultiplied(op)) {
        return OPDOCK_REDUCE_SUM;
    }
    const Reduction *found = std::ranges::find(REDUCTIONS, op.op_, &Reduction::in_torch);
    TORCH_CHECK_NOT_IMPLEMENTED(found != std::end(REDUCTIONS), "opdock: ReduceOp number ", +op.op_,
                                " is not supported");
    return found->in_opdock;
}

// Complex numbers are summed as pairs of real ones. Other tensors stay as they are.
at::Tensor as_real(const at::Tensor &tensor, const c10d::ReduceOp &op) {
    const bool linear = op.op_ == c10d::ReduceOp::SUM || op.op_ == c10d::ReduceOp::AVG || is_premultiplied(op);
    return tensor.is_complex() && linear ? at::view_as_real(tensor) : tensor;
}

// The sends or the receives of a batch, as opdock's three lists.
struct MessageLists {
    MessageLists(const std::vector<Message> &messages, at::Tensor (*buffer_for)(const at::Tensor &)) {
        // `pointers` point into it.
        views.reserve(messages.size());
        for (const Message &message : messages) {
            buffers.push_back(buffer_for(message.tensor));
            views.push_back(describe(buffers.back()));
            pointers.push_back(&views.back());
            peers.push_back(message.peer);
            tags.push_back(message.tag);
        }
        tensor_list = list_of(pointers);
        peer_list = list_of(peers);
        tag_list = list_of(tags);
    }

    Tensors buffers;
    std::vector<opdock_tensor> views;
    std::vector<const opdock_tensor *> pointers;
    std::vector<int64_t> peers, tags;
    opdock_list tensor_list, peer_list, tag_list;
};

} // namespace

c10d::ReduceOp reduce_op_of(int64_t reduction) {
    const Reduction *found = std::ranges::find(REDUCTIONS, reduction, &Reduction::in_opdock);
    TORCH_CHECK_NOT_IMPLEMENTED(found != std::end(REDUCTIONS), "opdock: torch has no reduction number ", reduction);
    return found->in_torch;
}

at::Tensor factor_tensor_of(const c10d::ReduceOp &op) {
    return is_premultiplied(op) && op.supplement_ ? factor_of(op).tensor_factor : at::Tensor();
}

Collectives::Collectives(opdock_group *group, c10::Device device) : group_(group), context_(device) {
    check(api().opdock_group_rank(group, &rank_));
    check(api().opdock_group_size(group, &size_));
}

void Collectives::all_reduce(const at::Tensor &data, const c10d::ReduceOp &op) const {
    if (data.is_sparse()) {
        TORCH_CHECK_NOT_IMPLEMENTED(op.op_ == c10d::ReduceOp::SUM, "opdock: sparse tensors can only be summed");
        return sparse_sum(data);
    }
    const at::Tensor dense = contribution(data, op);
    const at::Tensor numbers = as_real(dense, op);
    const Borrowed view(numbers);
    check(api().opdock_all_reduce(context_, group_, view, view, reduction_of(op)));
    store_result(dense, data);
}

void Collectives::sparse_sum(const at::Tensor &data) const {
    const at::Tensor own = data.coalesce();
    const at::Tensor counts = at::empty({size_}, own._indices().options());
    all_gather(at::full({1}, own._nnz(), counts.options()), counts);
    const at::Tensor host_counts = counts.cpu();
    const c10::IntArrayRef entries(host_counts.const_data_ptr<int64_t>(), size_);
    const auto gathered = [&](const at::Tensor &rows) {
        std::vector<int64_t> shape = rows.sizes().vec();
        shape[0] = c10::sum_integers(entries);
        const at::Tensor all = at::empty(shape, rows.options());
        all_gather(rows, all.split_with_sizes(entries));
        return all;
    };
    const at::Tensor indices = gathered(own._indices().t()).t();
    const at::Tensor values = gathered(own._values());
    data.copy_(at::_sparse_coo_tensor_unsafe(indices, values, data.sizes(), data.options()).coalesce());
}

void Collectives::reduce(const at::Tensor &input, const at::Tensor &output, const c10d::ReduceOp &op,
                         int64_t root) const {
    const at::Tensor sent = as_real(contribution(input, op), op);
    if (rank_ != root) {
        return check(api().opdock_reduce(context_, group_, Borrowed(sent), nullptr, reduction_of(op), root));
    }
    const at::Tensor result = receive_buffer(output);
    const at::Tensor received = as_real(result, op);
    check(api().opdock_reduce(context_, group_, Borrowed(sent), Borrowed(received), reduction_of(op), root));
    store_result(result, output);
}

void Collectives::broadcast(const at::Tensor &data, int64_t root) const {
    const at::Tensor dense = rank_ == root ? send_buffer(data) : receive_buffer(data);
    check(api().opdock_broadcast(context_, group_, Borrowed(dense), root));
    if (rank_ != root) {
        store_result(dense, data);
    }
}

void Collectives::all_gather(const at::Tensor &input, const at::Tensor &output) const {
    const at::Tensor result = receive_buffer(output);
    check(api().opdock_all_gather(context_, group_, Borrowed(send_buffer(input)), Borrowed(result), nullptr));
    store_result(result, output);
}

void Collectives::all_gather(const at::Tensor &input, const Tensors &outputs) const {
    const Counts counts = counts_of(outputs, input);
    const opdock_list uneven = list_of(counts);
    const at::Tensor flat = at::empty({c10::sum_integers(counts)}, input.options());
    check(api().opdock_all_gather(context_, group_, Borrowed(send_buffer(input)), Borrowed(flat),
                                  all_equal(counts) ? nullptr : &uneven));
    store_parts(flat, outputs);
}

void Collectives::gather(const at::Tensor &input, const Tensors &outputs, int64_t root) const {
    const Counts received = rank_ == root ? counts_of(outputs, input) : Counts(size_);
    const at::Tensor flat = at::empty({c10::sum_integers(received)}, input.options());
    exchange(input, flat, counts_for_one(root, input.numel()), received);
    if (rank_ == root) {
        store_parts(flat, outputs);
    }
}

void Collectives::scatter(const Tensors &inputs, const at::Tensor &output, int64_t root) const {
    const Counts sent = rank_ == root ? counts_of(inputs, output) : Counts(size_);
    const at::Tensor flat = rank_ == root ? concatenated(inputs) : at::empty({0}, output.options());
    exchange(flat, output, sent, counts_for_one(root, output.numel()));
}

void Collectives::reduce_scatter(const at::Tensor &input, const at::Tensor &output, const c10d::ReduceOp &op) const {
    const at::Tensor result = receive_buffer(output);
    check(api().opdock_reduce_scatter(context_, group_, Borrowed(as_real(contribution(input, op), op)),
                                      Borrowed(as_real(result, op)), reduction_of(op)));
    store_result(result, output);
}

void Collectives::reduce_scatter(const Tensors &inputs, const at::Tensor &output, const c10d::ReduceOp &op) const {
    if (all_equal(counts_of(inputs, output))) {
        return reduce_scatter(concatenated(inputs), output, op);
    }
    // The output may be one of the inputs that are yet to be read.
    const at::Tensor result = at::empty(output.sizes(), output.options());
    for (int64_t root = 0; root < size_; root++) {
        reduce(inputs[root], result, op, root);
    }
    store_result(result, output);
}

void Collectives::all_to_all(const at::Tensor &input, const at::Tensor &output, c10::IntArrayRef input_rows,
                             c10::IntArrayRef output_rows) const {
    // Always with counts: torch lets one rank leave out its sizes while another gives them.
    exchange(input, output, counts_of(input, input_rows), counts_of(output, output_rows));
}

void Collectives::all_to_all(const Tensors &inputs, const Tensors &outputs) const {
    const Counts sent = counts_of(inputs, inputs.at(0));
    const Counts received = counts_of(outputs, inputs[0]);
    const at::Tensor flat = at::empty({c10::sum_integers(received)}, inputs[0].options());
    exchange(concatenated(inputs), flat, sent, received);
    store_parts(flat, outputs);
}

void Collectives::send_receive(const std::vector<Message> &sends, const std::vector<Message> &receives) const {
    const MessageLists out(sends, send_buffer);
    const MessageLists in(receives, receive_buffer);
    check(api().opdock_send_receive(context_, group_, &out.tensor_list, &out.peer_list, &out.tag_list, &in.tensor_list,
                                    &in.peer_list, &in.tag_list));
    for (size_t index = 0; index < receives.size(); index++) {
        store_result(in.buffers[index], receives[index].tensor);
    }
}

void Collectives::barrier() const { check(api().opdock_barrier(context_, group_)); }

void Collectives::exchange(const at::Tensor &input, const at::Tensor &output, const Counts &sent,
                           const Counts &received) const {
    const at::Tensor result = receive_buffer(output);
    const opdock_list send_counts = list_of(sent);
    const opdock_list receive_counts = list_of(received);
    check(api().opdock_all_to_all(context_, group_, Borrowed(send_buffer(input)), Borrowed(result), &send_counts,
                                  &receive_counts));
    store_result(result, output);
}

Collectives::Counts Collectives::counts_of(const Tensors &parts, const at::Tensor &like) const {
    TORCH_CHECK_VALUE(std::ssize(parts) == size_, "opdock: expected ", size_, " tensors, one for each rank, got ",
                      parts.size());
    Counts counts;
    for (const at::Tensor &part : parts) {
        TORCH_CHECK_VALUE(part.dtype() == like.dtype(), "opdock: expected tensors of one dtype, got ", like.dtype(),
                          " and ", part.dtype());
        counts.push_back(part.numel());
    }
    return counts;
}

Collectives::Counts Collectives::counts_of(const at::Tensor &whole, c10::IntArrayRef rows) const {
    TORCH_CHECK_VALUE(whole.dim() > 0, "opdock: a tensor with no dimension cannot be split among ranks");
    if (rows.empty()) {
        TORCH_CHECK_VALUE(whole.size(0) % size_ == 0, "opdock: ", whole.size(0), " rows do not divide among ", size_,
                          " ranks");
        return Counts(size_, whole.numel() / size_);
    }
    TORCH_CHECK_VALUE(c10::sum_integers(rows) == whole.size(0), "opdock: the split sizes ", rows, " add up to ",
                      c10::sum_integers(rows), ", but the tensor has ", whole.size(0), " rows");
    Counts counts = rows.vec();
    for (int64_t &count : counts) {
        count *= c10::multiply_integers(whole.sizes().slice(1));
    }
    return counts;
}

Collectives::Counts Collectives::counts_for_one(int64_t rank, int64_t count) const {
    TORCH_CHECK_VALUE(0 <= rank && rank < size_, "opdock: expected a root from 0 to ", size_ - 1, ", got ", rank);
    Counts counts(size_);
    counts[rank] = count;
    return counts;
}

} // namespace opdock_torch

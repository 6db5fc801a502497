// Torch's interface of a backend. Where a method has two names, torch 2.14 forwards the newer to the older.
#include "distributed/backend.h"

#include "core/torch_release.h"
#include "distributed/interrupts.h"
#include "distributed/monitored_barrier.h"
#include "distributed/subgroups.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/utils/pybind.h>

namespace opdock_torch {
namespace {

using c10d::OpType;
using AnyWork = c10::intrusive_ptr<c10d::Work>;
using TensorLists = std::vector<Tensors>;

// `SHRINK_ABORT` of torch.distributed.
constexpr int SHRINK_ABORT = 1;

template <class Item> const Item &sole(const std::vector<Item> &items) {
    TORCH_CHECK_VALUE(items.size() == 1, "opdock: expected one tensor or list for each rank, got ", items.size());
    return items[0];
}

Tensors flattened(const TensorLists &lists) {
    Tensors all;
    for (const Tensors &list : lists) {
        all.insert(all.end(), list.begin(), list.end());
    }
    return all;
}

void expect_pairs(const Tensors &inputs, const Tensors &outputs) {
    TORCH_CHECK_VALUE(inputs.size() == outputs.size(), "opdock: got ", inputs.size(), " inputs for ", outputs.size(),
                      " outputs");
}

class Backend final : public c10d::Backend {
  public:
    Backend(const Rendezvous &rendezvous, std::vector<uint64_t> global_ranks)
        : c10d::Backend(rendezvous.rank, rendezvous.size), monitored_barrier(rendezvous), shrinker(rendezvous),
          communicator(Communicator::connect(rendezvous)), global_ranks_(std::move(global_ranks)) {}

    ~Backend() override {
        without_gil([this] { communicator->abandon(); });
    }

    const std::string getBackendName() const override { return BACKEND_NAME; }

    c10::intrusive_ptr<Options> getBackendOptions() override {
        const auto options = c10::make_intrusive<Options>(getBackendName(), communicator->timeout());
        options->global_ranks_in_group = global_ranks_;
        return options;
    }

    void setTimeout(std::chrono::milliseconds timeout) override { communicator->set_timeout(timeout); }

    bool supportsSplitting() const override { return true; }

    // Gives NULL on a rank that is not among `members`.
    c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store> &store,
                                            const std::vector<int> &members,
                                            const c10::intrusive_ptr<Options> &options) override {
        c10::intrusive_ptr<c10d::Backend> child;
        without_gil([&] {
            // Torch may ask again for each type of device, with the same store, and not equally often on all ranks.
            if (std::exchange(store_of_last_split_, store) != store) {
                // First, since only some ranks may refuse the split.
                splits_++;
                agree_on_split(*communicator, members);
            }
            if (const auto own = std::ranges::find(members, rank_); own != members.end()) {
                const Rendezvous rendezvous{.store = store_of_split(store, members),
                                            .rank = static_cast<int>(own - members.begin()),
                                            .size = static_cast<int>(members.size()),
                                            .timeout = timeout_in(options),
                                            .serves_devices = communicator->rendezvous().serves_devices};
                child = make_backend(rendezvous, global_ranks_of(members));
            }
        });
        return child;
    }

    bool supportsShrinking() const override { return true; }

    // It uses only the store, so it works after the group has failed.
    c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t> &excluded, int flags,
                                             const c10::intrusive_ptr<Options> &options) override {
        communicator->expect_same_process();
        const std::vector<int> survivors = shrinker.survivors(excluded);
        c10::intrusive_ptr<c10d::Backend> child;
        try {
            without_gil([&] {
                if (flags & SHRINK_ABORT) {
                    communicator->abort("the process group is being shrunk");
                }
                child = make_backend(shrinker.begin(survivors, timeout_in(options)), global_ranks_of(survivors));
            });
        } catch (const c10::DistBackendError &error) {
            C10_THROW_ERROR(DistBackendError, c10::str("opdock: shrinking to the ranks [", c10::Join(", ", survivors),
                                                       "], numbered anew from 0: ", message_of(error)));
        }
        return child;
    }

    void setSequenceNumberForGroup() override {}
    uint64_t getSequenceNumberForGroup() override { return communicator->calls_issued(); }
    void abort() override { communicator->abort("the process group was aborted"); }

    void shutdown() override {
        without_gil([this] { communicator->shut_down(); });
    }

    c10d::ErrorType getError() override {
        switch (communicator->status()) {
        case OPDOCK_OK:
            return c10d::ErrorType::SUCCESS;
        case OPDOCK_TIMEOUT:
            return c10d::ErrorType::TIMEOUT;
        case OPDOCK_PEER_FAILED:
            return c10d::ErrorType::REMOTE_ERROR;
        default:
            return c10d::ErrorType::COMM_ERROR;
        }
    }

    AnyWork allreduce(Tensors &data, const c10d::AllreduceOptions &options) override {
        return submit(OpType::ALLREDUCE, {}, data, options,
                      [=](const Collectives &on) { on.all_reduce(sole(data), options.reduceOp); });
    }

    AnyWork allreduce_sparse(Tensors &data, const c10d::AllreduceOptions &options) override {
        return allreduce(data, options);
    }

    AnyWork allreduce_coalesced(Tensors &data, const c10d::AllreduceCoalescedOptions &options) override {
        return submit(OpType::ALLREDUCE_COALESCED, {}, data, options, [=](const Collectives &on) {
            for (const at::Tensor &tensor : data) {
                on.all_reduce(tensor, options.reduceOp);
            }
        });
    }

    AnyWork reduce(Tensors &data, const c10d::ReduceOptions &options) override {
        return submit(OpType::REDUCE, {}, data, options, [=](const Collectives &on) {
            on.reduce(sole(data), sole(data), options.reduceOp, options.rootRank);
        });
    }

    AnyWork broadcast(Tensors &data, const c10d::BroadcastOptions &options) override {
        return submit(OpType::BROADCAST, {}, data, options,
                      [=](const Collectives &on) { on.broadcast(sole(data), options.rootRank); });
    }

    AnyWork allgather(TensorLists &outputs, Tensors &inputs, const c10d::AllgatherOptions &options) override {
        return submit(OpType::ALLGATHER, inputs, flattened(outputs), options,
                      [=](const Collectives &on) { on.all_gather(sole(inputs), sole(outputs)); });
    }

    AnyWork _allgather_base(at::Tensor &output, at::Tensor &input, const c10d::AllgatherOptions &options) override {
        return submit(OpType::_ALLGATHER_BASE, {input}, {output}, options,
                      [=](const Collectives &on) { on.all_gather(input, output); });
    }

    AnyWork allgather_coalesced(TensorLists &by_rank, Tensors &inputs, const c10d::AllgatherOptions &options) override {
        return submit(OpType::ALLGATHER_COALESCED, inputs, flattened(by_rank), options, [=](const Collectives &on) {
            for (size_t index = 0; index < inputs.size(); index++) {
                Tensors parts;
                for (const Tensors &outputs : by_rank) {
                    expect_pairs(inputs, outputs);
                    parts.push_back(outputs[index]);
                }
                on.all_gather(inputs[index], parts);
            }
        });
    }

    AnyWork allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::AllgatherOptions &options) override {
        return submit(OpType::ALLGATHER_COALESCED, inputs, outputs, options, [=](const Collectives &on) {
            expect_pairs(inputs, outputs);
            for (size_t index = 0; index < inputs.size(); index++) {
                on.all_gather(inputs[index], outputs[index]);
            }
        });
    }

    AnyWork gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &options) override {
        const Tensors parts = flattened(outputs);
        return submit(OpType::GATHER, inputs, parts, options,
                      [=](const Collectives &on) { on.gather(sole(inputs), parts, options.rootRank); });
    }

#if TORCH_IS_AT_LEAST(2, 14)
    AnyWork gather_single(at::Tensor &output, at::Tensor &input, const c10d::GatherOptions &options) override {
        const Tensors outputs = rank_ == options.rootRank ? Tensors{output} : Tensors{};
        return submit(OpType::GATHER, {input}, outputs, options, [=, size = size_](const Collectives &on) {
            const Tensors parts = outputs.empty() ? outputs : output.view({size, input.numel()}).unbind();
            on.gather(input, parts, options.rootRank);
        });
    }
#endif

    AnyWork scatter(Tensors &outputs, TensorLists &inputs, const c10d::ScatterOptions &options) override {
        const Tensors parts = flattened(inputs);
        return submit(OpType::SCATTER, parts, outputs, options,
                      [=](const Collectives &on) { on.scatter(parts, sole(outputs), options.rootRank); });
    }

    AnyWork reduce_scatter(Tensors &outputs, TensorLists &inputs, const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::REDUCE_SCATTER, flattened(inputs), outputs, options,
                      [=](const Collectives &on) { on.reduce_scatter(sole(inputs), sole(outputs), options.reduceOp); });
    }

    AnyWork _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::_REDUCE_SCATTER_BASE, {input}, {output}, options,
                      [=](const Collectives &on) { on.reduce_scatter(input, output, options.reduceOp); });
    }

    AnyWork reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::ReduceScatterOptions &options) override {
        return submit(OpType::REDUCE_SCATTER, inputs, outputs, options, [=](const Collectives &on) {
            expect_pairs(inputs, outputs);
            for (size_t index = 0; index < inputs.size(); index++) {
                on.reduce_scatter(inputs[index], outputs[index], options.reduceOp);
            }
        });
    }

    AnyWork alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_rows,
                          std::vector<int64_t> &input_rows, const c10d::AllToAllOptions &options) override {
        return submit(OpType::ALLTOALL_BASE, {input}, {output}, options,
                      [=](const Collectives &on) { on.all_to_all(input, output, input_rows, output_rows); });
    }

    AnyWork alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &options) override {
        return submit(OpType::ALLTOALL, inputs, outputs, options,
                      [=](const Collectives &on) { on.all_to_all(inputs, outputs); });
    }

    AnyWork barrier(const c10d::BarrierOptions &options) override {
        communicator->synchronize(communicator->device_streams());
        return submit(OpType::BARRIER, {}, {}, options, [](const Collectives &on) { on.barrier(); });
    }

    void monitoredBarrier(const c10d::BarrierOptions &options, bool wait_all_ranks) override {
        const TracePtr trace = begin_trace(OpType::BARRIER, {}, {});
        monitored_barrier.run(*communicator, options.timeout, wait_all_ranks);
        finish_trace(trace, /*succeeded=*/true);
    }

    AnyWork send(Tensors &data, int peer, int tag) override {
        const Message message{sole(data), peer, tag};
        TracePtr trace = begin_trace(OpType::SEND, data, {});
        if (message.tensor.is_cuda()) {
            return submit_cuda_message(message, &Messages::sends, std::move(trace));
        }
        return add_to_batch(communicator->mailbox().send(message, std::move(trace)));
    }

    AnyWork recv(Tensors &data, int peer, int tag) override {
        const Message message{sole(data), peer, tag};
        TracePtr trace = begin_trace(peer == Mailbox::ANY_RANK ? OpType::RECVANYSOURCE : OpType::RECV, {}, data);
        if (message.tensor.is_cuda()) {
            return submit_cuda_message(message, &Messages::receives, std::move(trace));
        }
        return add_to_batch(communicator->mailbox().receive(message, std::move(trace)));
    }

    AnyWork recvAnysource(Tensors &data, int tag) override {
        TORCH_CHECK_NOT_IMPLEMENTED(!sole(data).is_cuda(), "opdock: receiving a CUDA tensor needs the sender's rank");
        return recv(data, Mailbox::ANY_RANK, tag);
    }

    bool supportsCoalescing() const override { return true; }
    void startCoalescing() override { batch_.emplace(); }

    AnyWork endCoalescing() override {
        TORCH_CHECK(batch_, "opdock: no batch of calls was started");
        Batch batch = *std::exchange(batch_, std::nullopt);
        if (!batch.cuda.sends.empty() || !batch.cuda.receives.empty()) {
            batch.works.push_back(exchange(*communicator, batch.cuda, nullptr));
        }
        return c10::make_intrusive<Work>(std::move(batch.works));
    }

    // In this order: the first two must be made before the ranks join.
    MonitoredBarrier monitored_barrier;
    Shrinker shrinker;
    const std::shared_ptr<Communicator> communicator;

  private:
    struct Messages {
        std::vector<Message> sends;
        std::vector<Message> receives;
    };
    struct Batch {
        std::vector<WorkPtr> works;
        Messages cuda;
    };

    std::chrono::milliseconds timeout_in(const c10::intrusive_ptr<Options> &options) const {
        return options ? options->timeout : communicator->timeout();
    }

    // Before torch 2.14, the ranks are given different stores once a split has left some of them out.
    c10::intrusive_ptr<c10d::Store> store_of_split(const c10::intrusive_ptr<c10d::Store> &given,
                                                   const std::vector<int> &members) const {
        if (TORCH_IS_AT_LEAST(2, 14)) {
            return given;
        }
        const std::string prefix = c10::str("split/", splits_, "/", std::ranges::min(members));
        return c10::make_intrusive<c10d::PrefixStore>(prefix, communicator->rendezvous().store);
    }

    std::vector<uint64_t> global_ranks_of(const std::vector<int> &members) const {
        std::vector<uint64_t> global;
        for (const int member : members) {
            global.push_back(global_ranks_.at(member));
        }
        return global;
    }

    TracePtr begin_trace(OpType type, const Tensors &inputs, const Tensors &outputs) {
        // A forked child may have inherited the recorder's lock in any state.
        communicator->expect_same_process();
        return tracer_.begin(type, inputs, outputs);
    }

    template <class CallOptions>
    AnyWork submit(OpType type, Tensors inputs, Tensors outputs, const CallOptions &options,
                   std::function<void(const Collectives &)> run) {
        TracePtr trace = begin_trace(type, inputs, outputs);
        if constexpr (requires { options.reduceOp; }) {
            // The call reads it on the side stream too.
            const at::Tensor factor = factor_tensor_of(options.reduceOp);
            if (factor.defined() && !outputs.empty() && factor.device() == outputs[0].device()) {
                inputs.push_back(factor);
            }
        }
        return add_to_batch(communicator->submit({.type = type,
                                                  .inputs = std::move(inputs),
                                                  .outputs = std::move(outputs),
                                                  .asynchronous = options.asyncOp,
                                                  .timeout = options.timeout,
                                                  .run = std::move(run),
                                                  .is_control = type == OpType::BARRIER,
                                                  .trace = std::move(trace)}));
    }

    // Does nothing outside a batch. Gives `work` back.
    AnyWork add_to_batch(WorkPtr work) {
        if (batch_) {
            batch_->works.push_back(work);
        }
        return work;
    }

    // As with NCCL, a batch goes through the whole group, and a lone message through that of its two ranks.
    AnyWork submit_cuda_message(const Message &message, std::vector<Message> Messages::*direction, TracePtr trace) {
        if (batch_) {
            finish_trace(std::move(trace), /*succeeded=*/true);
            (batch_->cuda.*direction).push_back(message);
            return c10::make_intrusive<Work>(std::vector<WorkPtr>{});
        }
        const int peer_in_pair = message.peer > rank_ ? 1 : 0;
        Messages lone;
        (lone.*direction).push_back({message.tensor, peer_in_pair, message.tag});
        return exchange(communicator->pair_with(message.peer), lone, std::move(trace));
    }

    static WorkPtr exchange(Communicator &over, const Messages &messages, TracePtr trace) {
        const auto tensors_of = [](const std::vector<Message> &list) {
            Tensors tensors;
            std::ranges::transform(list, std::back_inserter(tensors), &Message::tensor);
            return tensors;
        };
        return over.submit({.type = OpType::COALESCED,
                            .inputs = tensors_of(messages.sends),
                            .outputs = tensors_of(messages.receives),
                            .asynchronous = true,
                            .timeout = c10d::kUnsetTimeout,
                            .run = [=](const Collectives &on) { on.send_receive(messages.sends, messages.receives); },
                            .trace = std::move(trace)});
    }

    const std::vector<uint64_t> global_ranks_;
    c10::intrusive_ptr<c10d::Store> store_of_last_split_;
    int64_t splits_ = 0;
    Tracer tracer_{*this};
    std::optional<Batch> batch_;
};

} // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(const Rendezvous &rendezvous, std::vector<uint64_t> global_ranks) {
    return c10::make_intrusive<Backend>(rendezvous, std::move(global_ranks));
}

void bind_backend_class(pybind11::module_ &module) {
    pybind11::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "ProcessGroupOpdock")
#if !TORCH_IS_AT_LEAST(2, 14)
        // Its `split_group` copies these for the child, and takes None to mean the parent's.
        .def_property_readonly("options", [](const Backend &) { return pybind11::none(); })
#endif
        // With `device_id`, `new_group` calls this on the ranks that it leaves out. The others join without their help.
        .def("perform_nocolor_split", [](const Backend &, const pybind11::object & /*device*/) {});
}

c10::intrusive_ptr<c10d::Backend> backend_of(c10d::ProcessGroup &ranks, c10::DeviceType type) {
    const bool served = std::ranges::count(ranks.getDeviceTypes(), type, &c10::Device::type) != 0;
    return served ? ranks.getBackend(type) : nullptr;
}

std::shared_ptr<Communicator> communicator_of(c10d::ProcessGroup &ranks, c10::DeviceType type) {
    const auto *own = dynamic_cast<Backend *>(backend_of(ranks, type).get());
    return own ? own->communicator : nullptr;
}

} // namespace opdock_torch

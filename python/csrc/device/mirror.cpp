#include "device/mirror.h"

#include "device/runtime.h"
#include "device/transfer.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>

namespace opdock_torch {
namespace {

// The widest element. A host storage starts at a multiple of it, so that views of any type have a whole offset.
constexpr size_t REGION_ALIGNMENT = 16;

at::Tensor view_like(const at::Tensor &layout, c10::Storage storage, size_t byte_offset, c10::DispatchKey key) {
    at::Tensor view =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), layout.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides(),
                                                      static_cast<int64_t>(byte_offset / layout.itemsize()));
    view._set_conj(layout.is_conj());
    view._set_neg(layout.is_neg());
    return view;
}

// Equal for tensors in the same allocation. An empty tensor shares with none, so that it can be resized freely.
std::pair<c10::DeviceIndex, uintptr_t> allocation_of(const at::Tensor &tensor) {
    return {tensor.device().index(), tensor.numel() == 0 ? 0 : reinterpret_cast<uintptr_t>(tensor.storage().data())};
}

} // namespace

Mirror::~Mirror() {
    guarded([&] { std::ranges::for_each(busy_streams_, drain); });
}

void Mirror::add(const at::Tensor &tensor, Use use) {
    if (tensor.defined() && tensor.is_privateuseone()) {
        Entry &entry = entries_[tensor.unsafeGetTensorImpl()];
        entry.device = tensor;
        entry.read |= use != Use::Overwrite;
        entry.written |= use != Use::Read;
    }
}

void Mirror::fetch() {
    std::vector<Entry *> dense;
    for (auto &[_, entry] : entries_) {
        if (entry.device.is_sparse()) {
            entry.host = entry.device.cpu();
        } else {
            dense.push_back(&entry);
        }
    }
    const auto address_of = [](Entry *entry) {
        return std::pair(allocation_of(entry->device), first_byte(entry->device));
    };
    std::ranges::sort(dense, {}, address_of);

    std::vector<Region> regions;
    for (Entry *entry : dense) {
        const at::Tensor &tensor = entry->device;
        if (regions.empty() || !regions.back().reaches(tensor)) {
            regions.emplace_back();
        }
        Region &region = regions.back();
        region.entries.push_back(entry);
        region.end = std::max(region.end, first_byte(tensor) + span_bytes(tensor));
    }
    for (const Region &region : regions) {
        fetch(region);
    }
    wait();
}

bool Mirror::Region::reaches(const at::Tensor &tensor) const {
    return tensor.numel() != 0 && allocation_of(tensor) == allocation_of(entries[0]->device) &&
           first_byte(tensor) < end;
}

void Mirror::fetch(const Region &region) {
    const at::Tensor &first = region.entries[0]->device;
    const size_t start = first_byte(first);
    const size_t origin = start - start % REGION_ALIGNMENT;
    const c10::Storage storage(c10::Storage::use_byte_size_t(), region.end - origin, c10::GetCPUAllocator(),
                               /*resizable=*/true);
    bool read = false;
    bool rewrites_gaps = false;
    for (Entry *entry : region.entries) {
        entry->origin = origin;
        entry->host = view_like(entry->device, storage, first_byte(entry->device) - origin, c10::DispatchKey::CPU);
        read |= entry->read;
        rewrites_gaps |= entry->written && !entry->device.is_non_overlapping_and_dense();
    }
    if (rewrites_gaps) {
        // The gaps go back as they were read, so no other stream may still be writing them.
        drain_all_streams(first.device());
    }
    if (read || rewrites_gaps) {
        busy_streams_.push_back(queue_copy(storage, start - origin, first.storage(), start, region.end - start));
    }
}

at::Tensor Mirror::host(const at::Tensor &tensor) const {
    const auto found = entries_.find(tensor.unsafeGetTensorImpl());
    return found == entries_.end() ? tensor : found->second.host;
}

at::Tensor Mirror::result(const at::Tensor &host, c10::Device device) {
    if (!host.defined()) {
        return host;
    }
    const Entry *viewed = nullptr;
    for (const auto &[_, entry] : entries_) {
        if (host.is_same(entry.host)) {
            return entry.device;
        }
        if (host.has_storage() && entry.host.has_storage() && host.is_alias_of(entry.host)) {
            viewed = &entry;
        }
    }
    if (viewed) {
        return view_like(host, viewed->device.storage(), viewed->origin + first_byte(host),
                         c10::DispatchKey::PrivateUse1);
    }
    TORCH_CHECK_NOT_IMPLEMENTED(!host.is_nested() && !host.is_quantized() &&
                                    (host.layout() == c10::kStrided || host.is_sparse()),
                                "opdock: the device holds only dense and sparse COO tensors, not a ", host.toString());
    if (host.is_sparse()) {
        return host.to(device);
    }
    results_.push_back(host._is_zerotensor() ? host.new_zeros(host.sizes()) : host);
    busy_streams_.push_back(current_stream(device));
    return queue_clone(results_.back(), device);
}

void Mirror::write_back() {
    for (const auto &[_, entry] : entries_) {
        if (entry.written) {
            write_back(entry);
        }
    }
    wait();
}

void Mirror::write_back(const Entry &entry) {
    const at::Tensor &device = entry.device;
    const at::Tensor &host = entry.host;
    if (host.is_sparse()) {
        device.sparse_resize_and_clear_(host.sizes(), host.sparse_dim(), host.dense_dim());
        device.copy_(host);
        return;
    }
    if (device.sizes() != host.sizes() || device.strides() != host.strides()) {
        reshape_in_place(device, host.sizes(), host.strides());
    }
    device._set_conj(host.is_conj());
    device._set_neg(host.is_neg());
    busy_streams_.push_back(queue_copy(device, host));
}

void Mirror::wait() {
    while (!busy_streams_.empty()) {
        const c10::Stream stream = busy_streams_.back();
        std::erase(busy_streams_, stream);
        synchronize(stream);
    }
}

} // namespace opdock_torch

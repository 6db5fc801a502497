#include "device/hooks.h"

#include "device/generator.h"
#include "device/host_memory.h"
#include "device/memory.h"
#include "device/runtime.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace opdock_torch {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
    using Index = c10::DeviceIndex;

    static c10::Device numbered(Index index) { return {c10::kPrivateUse1, index}; }
    static auto &guard() { return *c10::impl::getDeviceGuardImpl(c10::kPrivateUse1); }

    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(Index) const override { return true; }

    Index deviceCount() const override { return device_count(); }
    Index getCurrentDevice() const override { return guard().getDevice().index(); }
    void setCurrentDevice(Index index) const override { guard().setDevice(numbered(index)); }
    Index exchangeDevice(Index index) const override { return guard().exchangeDevice(numbered(index)).index(); }
    Index maybeExchangeDevice(Index index) const override { return exchangeDevice(index); }

    const at::Generator &getDefaultGenerator(Index index) const override { return default_generator(numbered(index)); }
    at::Generator getNewGenerator(Index index) const override { return new_generator(numbered(index)); }

    c10::Allocator *getPinnedMemoryAllocator() const override { return pinned_allocator(); }
    bool isPinnedPtr(const void *address) const override { return is_pinned(address); }

    void resizePrivateUse1Bytes(const c10::Storage &storage, size_t bytes) const override {
        resize_storage(storage, bytes);
    }
};

} // namespace

void install_hooks() { at::RegisterPrivateUse1HooksInterface(new Hooks); }

} // namespace opdock_torch

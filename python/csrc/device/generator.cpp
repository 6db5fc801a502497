#include "device/generator.h"

#include "device/runtime.h"

#include <ATen/CPUGeneratorImpl.h>

namespace opdock_torch {
namespace {

[[noreturn]] void refuse_offset() {
    C10_THROW_ERROR(NotImplementedError, "opdock: the device's generator has no offset; use get_state and set_state");
}

struct DeviceGenerator final : c10::GeneratorImpl {
    DeviceGenerator(c10::Device device, at::Generator source)
        : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), host(std::move(source)) {}

    // Callers hold this generator's lock, but kernels hold the host's.
    template <class Body> auto locked(Body &&body) const {
        c10::GeneratorImpl &source = *host.unsafeGetGeneratorImpl();
        const std::lock_guard lock(source.mutex_);
        return body(source);
    }

    void set_current_seed(uint64_t seed) override {
        locked([&](GeneratorImpl &source) { source.set_current_seed(seed); });
    }

    uint64_t seed() override {
        return locked([](GeneratorImpl &source) { return source.seed(); });
    }

    void set_state(const c10::TensorImpl &state) override {
        locked([&](GeneratorImpl &source) { source.set_state(state); });
    }

    c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
        return locked([](GeneratorImpl &source) { return source.get_state(); });
    }

    uint64_t current_seed() const override { return host.current_seed(); }
    void set_offset(uint64_t) override { refuse_offset(); }
    uint64_t get_offset() const override { refuse_offset(); }
    GeneratorImpl *clone_impl() const override { return new DeviceGenerator(device_, host.clone()); }

    at::Generator host;
};

} // namespace

at::Generator new_generator(c10::Device device) {
    return at::make_generator<DeviceGenerator>(resolved(device), at::detail::createCPUGenerator());
}

const at::Generator &default_generator(c10::Device device) {
    static const auto *generators = [] {
        auto *made = new std::vector<at::Generator>;
        for (c10::DeviceIndex index = 0; index < device_count(); ++index) {
            made->push_back(new_generator({c10::kPrivateUse1, index}));
        }
        return made;
    }();
    return (*generators)[resolved(device).index()];
}

at::Generator host_generator(const std::optional<at::Generator> &generator, c10::Device device) {
    const at::Generator &chosen = generator && generator->defined() ? *generator : default_generator(device);
    TORCH_CHECK(chosen.device().is_privateuseone(), "Expected an '", device.type(),
                "' device type for generator but found '", chosen.device().type(), "'");
    return chosen.get<DeviceGenerator>()->host;
}

uint64_t draw_seed(const std::optional<at::Generator> &generator, c10::Device device) {
    at::Generator host = host_generator(generator, device);
    const std::lock_guard lock(host.mutex());
    return host.get<at::CPUGeneratorImpl>()->random64();
}

} // namespace opdock_torch

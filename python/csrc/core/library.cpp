#include "core/library.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>

namespace opdock_torch {
namespace {

Api functions;

} // namespace

void open_library(const std::string &path) {
    void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(library, "opdock: ", dlerror());
#define OPDOCK_TORCH_LOAD(name)                                                                                        \
    functions.name = reinterpret_cast<decltype(&::name)>(dlsym(library, #name));                                       \
    TORCH_CHECK(functions.name, "opdock: ", dlerror());
    OPDOCK_FUNCTIONS(OPDOCK_TORCH_LOAD)
#undef OPDOCK_TORCH_LOAD
}

const Api &api() { return functions; }

void throw_last_error(opdock_status status) {
    const std::string message = std::string("opdock: ") + api().opdock_last_error();
    switch (status) {
    case OPDOCK_INVALID_ARGUMENT:
    case OPDOCK_NOT_FOUND:
        C10_THROW_ERROR(ValueError, message);
    case OPDOCK_UNSUPPORTED:
        C10_THROW_ERROR(NotImplementedError, message);
    case OPDOCK_OUT_OF_RANGE:
        C10_THROW_ERROR(IndexError, message);
    case OPDOCK_OUT_OF_MEMORY:
        C10_THROW_ERROR(OutOfMemoryError, message);
    case OPDOCK_TIMEOUT:
    case OPDOCK_PEER_FAILED:
    case OPDOCK_MISMATCH:
    case OPDOCK_ABORTED:
        C10_THROW_ERROR(DistBackendError, message);
    default:
        C10_THROW_ERROR(Error, message);
    }
}

opdock_status report(std::exception_ptr exception) noexcept {
    try {
        std::rethrow_exception(exception);
    } catch (const c10::OutOfMemoryError &error) {
        return api().opdock_fail(OPDOCK_OUT_OF_MEMORY, error.what_without_backtrace());
    } catch (const c10::Error &error) {
        return api().opdock_fail(OPDOCK_SYSTEM_ERROR, error.what_without_backtrace());
    } catch (const std::exception &error) {
        return api().opdock_fail(OPDOCK_SYSTEM_ERROR, error.what());
    } catch (...) {
        return api().opdock_fail(OPDOCK_INTERNAL, "an unknown C++ exception");
    }
}

} // namespace opdock_torch

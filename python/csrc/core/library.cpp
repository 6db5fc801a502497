#include "core/library.h"

#include <c10/util/Exception.h>

namespace opdock_torch {
namespace {

const std::string PREFIX = "opdock: ";

} // namespace

void throw_last_error(opdock_status status) {
    const std::string message = PREFIX + api().opdock_last_error();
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

std::string message_of(const std::exception &error) {
    const auto *torch_error = dynamic_cast<const c10::Error *>(&error);
    const std::string message = torch_error ? torch_error->what_without_backtrace() : error.what();
    return message.starts_with(PREFIX) ? message.substr(PREFIX.size()) : message;
}

opdock_status report(std::exception_ptr exception) noexcept {
    try {
        std::rethrow_exception(exception);
    } catch (const opdock::Error &error) {
        return api().opdock_fail(error.status(), error.what());
    } catch (const c10::OutOfMemoryError &error) {
        return api().opdock_fail(OPDOCK_OUT_OF_MEMORY, message_of(error).c_str());
    } catch (const c10::DistError &error) {
        return api().opdock_fail(OPDOCK_PEER_FAILED, message_of(error).c_str());
    } catch (const std::exception &error) {
        return api().opdock_fail(OPDOCK_SYSTEM_ERROR, message_of(error).c_str());
    } catch (...) {
        return api().opdock_fail(OPDOCK_INTERNAL, "an unknown C++ exception");
    }
}

} // namespace opdock_torch

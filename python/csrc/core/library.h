// libopdock's functions, and its failures as torch's exceptions.
#pragma once

#include <c10/util/Exception.h>
#include <opdock.hpp>

namespace opdock_torch {

using opdock::api;
using opdock::sized;

// Throws the c10 error that becomes the fitting Python exception.
[[noreturn]] void throw_for_torch(opdock_status status, const char *cause);

// Unlike `opdock::check`, this keeps the kind of a failure on its way through torch's dispatcher and futures.
inline void check(opdock_status status) {
    if (status != OPDOCK_OK) {
        throw_for_torch(status, api().opdock_last_error());
    }
}

// Without the backtrace that c10 appends, or the prefix that says whose error it is.
std::string message_of(const std::exception &error);

opdock_status status_of(const c10::Error &error);

// `opdock::guard`, for a callback that calls torch.
template <class Body> opdock_status guarded(Body &&body) noexcept {
    return opdock::guard([&] {
        try {
            body();
        } catch (const c10::Error &error) {
            throw opdock::Error(status_of(error), message_of(error));
        }
    });
}

} // namespace opdock_torch

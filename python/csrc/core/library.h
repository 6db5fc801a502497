// libopdock's functions, and its failures as torch's exceptions.
#pragma once

#include <opdock.hpp>

#include <exception>

namespace opdock_torch {

using opdock::api;
using opdock::sized;

// Throws this thread's last failure as the c10 error that becomes the fitting Python exception.
[[noreturn]] void throw_last_error(opdock_status status);

inline void check(opdock_status status) {
    if (status != OPDOCK_OK) {
        throw_last_error(status);
    }
}

// Without the backtrace that c10 appends, or the prefix that says whose error it is.
std::string message_of(const std::exception &error);

// Makes an exception this thread's failure, and gives its status.
opdock_status report(std::exception_ptr exception) noexcept;

// Runs the body of a callback, which no exception may leave.
template <class Body> opdock_status guarded(Body &&body) noexcept {
    try {
        body();
        return OPDOCK_OK;
    } catch (...) {
        return report(std::current_exception());
    }
}

} // namespace opdock_torch

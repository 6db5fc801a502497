// libopdock's functions, and its failures as torch's exceptions.
#pragma once

#include <opdock.h>

#include <exception>
#include <string>

namespace opdock_torch {

struct Api {
#define OPDOCK_TORCH_MEMBER(name) decltype(&::name) name;
    OPDOCK_FUNCTIONS(OPDOCK_TORCH_MEMBER)
#undef OPDOCK_TORCH_MEMBER
};

// Called once, when the package is imported.
void open_library(const std::string &path);

const Api &api();

// Throws this thread's last failure as the c10 error that becomes the fitting Python exception.
[[noreturn]] void throw_last_error(opdock_status status);

inline void check(opdock_status status) {
    if (status != OPDOCK_OK) {
        throw_last_error(status);
    }
}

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

// A zeroed ABI struct with its size set.
template <class Struct> Struct sized() {
    Struct value{};
    value.struct_size = sizeof(Struct);
    return value;
}

} // namespace opdock_torch

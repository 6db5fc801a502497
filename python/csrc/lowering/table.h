// The table of lowerings: one row for each operator.
#pragma once

#include "device/lowered.h"

#include <ATen/core/boxing/impl/make_boxed_from_unboxed_functor.h>

#include <map>

namespace opdock_torch {

class Table {
  public:
    Table();

    // A row for one overload, such as "aten::flip" or "aten::max.dim". If that returns new tensors, the row also serves
    // its `out=` and in-place forms, through a copy, unless they have rows of their own.
    void add(const std::string &name, Lowering lowering);

    // The same for a function with the operator's C++ signature: `int64_t` for `SymInt`, `at::IntArrayRef` for lists.
    template <class Result, class... Parameters> void add(const std::string &name, Result (*function)(Parameters...)) {
        check_argument_count(name, sizeof...(Parameters));
        add(name, Lowering([function](const Operator &, Stack &stack) {
                call_unboxed(function, stack, std::index_sequence_for<Parameters...>());
            }));
    }

    // The overloads of `add` and `add_` for "add", but for those that torch differentiates by calling others.
    std::vector<Operator> family(const std::string &name) const;

    // Call it after the last row.
    void add_other_forms();

  private:
    static void check_argument_count(const std::string &name, size_t count);

    template <class Result, class... Parameters, size_t... INDEX>
    static void call_unboxed(Result (*function)(Parameters...), Stack &stack, std::index_sequence<INDEX...>) {
        using namespace c10::impl;
        c10::IValue *arguments = stack.data() + stack.size() - sizeof...(INDEX);
        // From copies, since unboxing moves from a value and the function may yet decline.
        c10::IValue copies[] = {arguments[INDEX]...};
        const auto call = [&]() -> Result {
            return function(
                ivalue_to_arg<typename decay_if_not_tensor<Parameters>::type, true>::call(copies[INDEX])...);
        };
        if constexpr (std::is_void_v<Result>) {
            call();
            torch::jit::drop(stack, sizeof...(INDEX));
        } else {
            std::decay_t<Result> result = call();
            torch::jit::drop(stack, sizeof...(INDEX));
            push_outputs<std::decay_t<Result>, true>::call(std::move(result), &stack);
        }
    }

    std::map<std::string, std::vector<Operator>, std::less<>> families_;
    std::vector<Operator> rows_;
};

} // namespace opdock_torch

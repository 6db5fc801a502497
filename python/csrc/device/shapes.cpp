#include "device/shapes.h"

#include "device/argument_checks.h"
#include "device/dry_run.h"
#include "device/memory_formats.h"

#include <ATen/ops/empty_strided.h>

#include <bit>
#include <set>

namespace opdock_torch {
namespace {

constexpr size_t MAX_KNOWN_SHAPES = 1024;

// Equal for calls that are equally valid, and whose results look the same.
class Signature {
  public:
    Signature(const Operator &op, std::span<const c10::IValue> arguments, std::span<const Alias> aliases) {
        words.reserve(USUAL_WORDS);
        // The default dtype decides the result of integer division, for one.
        words.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
        // In a factory, such as `arange`, a `Scalar` sets the size.
        const bool has_input = !arguments.empty() && arguments[0].isTensor();
        const bool only_factors = op.hasTag(at::Tag::pointwise) || (!arguments.empty() && arguments[0].isTensorList());
        for (size_t index = 0; index < arguments.size(); ++index) {
            const bool is_scalar = op.schema().arguments()[index].type()->kind() == c10::TypeKind::NumberType;
            if (arguments[index].isDouble() && (only_factors || (has_input && is_scalar))) {
                add_factor(arguments[index]);
            } else if (only_factors && arguments[index].isList()) {
                add(Kind::List, {static_cast<int64_t>(arguments[index].toListRef().size())});
                for (const c10::IValue &item : arguments[index].toListRef()) {
                    item.isDouble() ? add_factor(item) : add(item);
                }
            } else {
                add(arguments[index]);
            }
        }
        for (const auto &[written, input] : aliases) {
            words.insert(words.end(), {static_cast<int64_t>(written.argument), static_cast<int64_t>(written.item),
                                       static_cast<int64_t>(input.argument), static_cast<int64_t>(input.item)});
        }
    }

    std::vector<int64_t> words;

  private:
    static constexpr size_t USUAL_WORDS = 64;

    enum class Kind { Tensor, List, String, Integer, Bool, Real, Factor, Complex, Other };

    void add(Kind kind, c10::IntArrayRef details) {
        words.push_back(static_cast<int64_t>(kind));
        words.insert(words.end(), details.begin(), details.end());
    }

    // A factor such as the learning rate changes with every step, and only its sign is ever checked.
    void add_factor(const c10::IValue &value) { add(Kind::Factor, {value.toDouble() < 0}); }

    void add(const c10::IValue &value) {
        if (value.isTensor() && value.toTensor().defined()) {
            const at::Tensor &tensor = value.toTensor();
            add(Kind::Tensor, {static_cast<int64_t>(tensor.scalar_type()), tensor.dim(), tensor.is_cpu(),
                               tensor.unsafeGetTensorImpl()->is_wrapped_number()});
            words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
            words.insert(words.end(), tensor.strides().begin(), tensor.strides().end());
        } else if (value.isList()) {
            add(Kind::List, {static_cast<int64_t>(value.toListRef().size())});
            for (const c10::IValue &item : value.toListRef()) {
                add(item);
            }
        } else if (value.isString()) {
            add(Kind::String, {static_cast<int64_t>(value.toStringRef().size())});
            words.insert(words.end(), value.toStringRef().begin(), value.toStringRef().end());
        } else if (value.isInt()) {
            add(Kind::Integer, {value.toInt()});
        } else if (value.isBool()) {
            add(Kind::Bool, {value.toBool()});
        } else if (value.isDouble()) {
            add(Kind::Real, {std::bit_cast<int64_t>(value.toDouble())});
        } else {
            add(value.isComplexDouble() ? Kind::Complex : Kind::Other, {});
        }
    }
};

// A `_foreach` call for one position of its lists.
Stack foreach_call_for(std::span<const c10::IValue> arguments, size_t item) {
    Stack call;
    for (const c10::IValue &value : arguments) {
        if (value.isTensorList()) {
            call.emplace_back(c10::List<at::Tensor>({value.toListRef()[item].toTensor()}));
        } else if (value.isList() && value.toListRef().size() == arguments[0].toListRef().size()) {
            c10::impl::GenericList scalar(value.toList().elementType());
            scalar.push_back(value.toListRef()[item]);
            call.emplace_back(std::move(scalar));
        } else if (value.isTensor() && value.toTensor().dim() == 1 && value.toTensor().is_cpu()) {
            // One factor for each position.
            call.emplace_back(value.toTensor().narrow(0, static_cast<int64_t>(item), 1));
        } else {
            call.push_back(value);
        }
    }
    return call;
}

// For lists of one length. A dry run of the whole call stops at the data of their first position.
void check_later_positions(const Operator &op, std::span<const c10::IValue> arguments) {
    std::set<std::vector<int64_t>> checked;
    for (size_t item = 1; item < arguments[0].toListRef().size(); ++item) {
        const Stack call = foreach_call_for(arguments, item);
        if (checked.insert(Signature(op, call, {}).words).second) {
            check_as_on_cpu(op, call, {});
        }
    }
}

at::Tensor meta_like(const at::Tensor &tensor) {
    return tensor.is_cpu() ? tensor
                           : at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
}

Shapes run_meta_kernel(const Operator &op, std::span<const c10::IValue> arguments) {
    Stack stack;
    for (const c10::IValue &value : arguments) {
        if (value.isGenerator()) {
            stack.emplace_back();
        } else if (value.isDevice()) {
            stack.emplace_back(c10::Device(c10::kMeta));
        } else {
            stack.push_back(map_tensors(value, meta_like));
        }
    }
    // The profiler would take this for the real call, and drop that one's device time.
    const at::DisableRecordFunctionGuard unprofiled;
    try {
        op.callBoxed(stack);
    } catch (const std::exception &error) {
        const std::string_view message = error.what();
        const std::string_view first_line = message.substr(0, message.find('\n'));
        return {{}, c10::str("torch's meta kernel could not shape the result: ", first_line)};
    }
    if (stack[0].isTensorList()) {
        return {{at::Tensor()}, {}, stack[0]};
    }
    Shapes shapes;
    std::ranges::transform(stack, std::back_inserter(shapes.results), tensor_or_none);
    use_memory_formats_of_cpu(op, arguments, shapes.results);
    return shapes;
}

Shapes examine(const Operator &op, std::span<const c10::IValue> arguments, std::span<const Alias> aliases,
               bool depends_on_data) {
    if (const std::optional<std::string> complaint = check_as_on_cpu(op, arguments, aliases)) {
        return {{}, *complaint};
    }
    if (const std::optional<std::string> mixed_types = check_what_the_dry_run_misses(op, arguments)) {
        return {{}, *mixed_types};
    }
    if (is_foreach(op) && arguments[0].isTensorList()) {
        check_later_positions(op, arguments);
    }
    const size_t result_count = op.schema().returns().size();
    if (depends_on_data || result_count == 0) {
        return {std::vector<at::Tensor>(result_count), {}};
    }
    return run_meta_kernel(op, arguments);
}

} // namespace

Shapes ShapeCache::check_and_shape(const Operator &op, std::span<const c10::IValue> arguments,
                                   std::span<const Alias> aliases) {
    Signature signature(op, arguments, aliases);
    {
        const std::lock_guard lock(mutex_);
        if (const auto found = known_.find(signature.words); found != known_.end()) {
            return found->second;
        }
    }
    const Shapes shapes = examine(op, arguments, aliases, depends_on_data_);
    // Freed after the lock is released, because freeing a tensor can need Python's lock.
    decltype(known_) forgotten;
    const std::lock_guard lock(mutex_);
    if (known_.size() == MAX_KNOWN_SHAPES) {
        forgotten.swap(known_);
    }
    known_.emplace(std::move(signature.words), shapes);
    return shapes;
}

} // namespace opdock_torch

#include "core/arguments.h"

#include "core/tensor.h"

#include <bit>

namespace opdock_torch {
namespace {

// Stores `item` where it will not move, and gives its address as a slot.
template <class Item> uint64_t keep(std::list<Item> &items, Item item) {
    return reinterpret_cast<uint64_t>(&items.emplace_back(std::move(item)));
}

opdock_scalar scalar_of(const c10::Scalar &value) {
    auto scalar = sized<opdock_scalar>();
    if (value.isIntegral(true)) {
        scalar.kind = value.isBoolean() ? OPDOCK_SCALAR_BOOL : OPDOCK_SCALAR_INTEGER;
        scalar.integer = value.toLong();
    } else {
        scalar.kind = value.isComplex() ? OPDOCK_SCALAR_COMPLEX : OPDOCK_SCALAR_REAL;
        scalar.real = value.toComplexDouble().real();
        scalar.imaginary = value.toComplexDouble().imag();
    }
    return scalar;
}

} // namespace

void PackedArguments::push(int32_t type, c10::IValue value) {
    const bool absent = value.isNone() || (value.isTensor() && !value.toTensor().defined());
    values_.push_back(std::move(value));
    words_.push_back(absent ? 0 : slot_of(type, values_.back()));
    words_[0] += sizeof(uint64_t);
}

uint64_t PackedArguments::slot_of(int32_t type, const c10::IValue &value) {
    switch (type) {
    case OPDOCK_TYPE_I64:
        return value.isBool() ? value.toBool() : value.toInt();
    case OPDOCK_TYPE_F64:
        return std::bit_cast<uint64_t>(value.toScalar().toDouble());
    case OPDOCK_TYPE_TENSOR:
        return keep(tensors_, describe(value.toTensor()));
    case OPDOCK_TYPE_SCALAR:
        return keep(scalars_, scalar_of(value.toScalar()));
    case OPDOCK_TYPE_STRING:
        return reinterpret_cast<uint64_t>(value.toStringRef().c_str());
    case OPDOCK_TYPE_TENSOR_LIST:
        return list_of(OPDOCK_TYPE_TENSOR, value);
    default:
        return list_of(type == OPDOCK_TYPE_I64_LIST ? OPDOCK_TYPE_I64 : OPDOCK_TYPE_F64, value);
    }
}

uint64_t PackedArguments::list_of(int32_t item_type, const c10::IValue &value) {
    std::vector<uint64_t> &items = list_items_.emplace_back();
    for (const c10::IValue &item : value.toListRef()) {
        items.push_back(slot_of(item_type, item));
    }
    return keep(lists_, {sizeof(opdock_list), static_cast<int64_t>(items.size()), items.data()});
}

} // namespace opdock_torch

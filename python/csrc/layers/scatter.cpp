// Writing by indices and masks.
#include "layers/indexed.h"
#include "layers/rows.h"

namespace opdock_torch {
namespace {

// Does `self[..., mask] = number`, which needs no count of the mask, and so no wait. False for any other indices.
bool try_fill_by_mask(const Tensor &self, const OptionalIndices &indices, const Tensor &number) {
    Tensor mask;
    int64_t first_dim = 0;
    for (const OptionalTensor item : indices) {
        const Tensor index = or_undefined(item);
        if (!index.defined()) {
            first_dim += !mask.defined();
        } else if (mask.defined() || !is_mask(index) || index.is_cpu()) {
            return false;
        } else {
            mask = index;
        }
    }
    require(mask.defined() && std::ssize(indices) - 1 + mask.dim() <= self.dim());
    require(mask.sizes() == self.sizes().slice(first_dim, mask.dim()));
    for (int64_t dim = first_dim + mask.dim(); dim < self.dim(); ++dim) {
        mask = mask.unsqueeze(-1);
    }
    Pass pass;
    pass.store(self, where(pass.load(mask, c10::kBool), pass.load(number, self.scalar_type()), pass.load(self)));
    pass.map();
    return true;
}

Tensor lower_index_put(const Tensor &self, const OptionalIndices &indices, const Tensor &values, bool accumulate,
                       bool /*unsafe*/) {
    require(values.scalar_type() == self.scalar_type());
    if (!accumulate && values.dim() == 0 && try_fill_by_mask(self, indices, values)) {
        return self;
    }
    const Indexed chosen = Indexed::by_indices(self, indices);
    const bool is_number = values.is_cpu() && values.dim() == 0;
    const Tensor on_device = is_number ? new_filled({}, self.scalar_type(), values.item()) : values;
    chosen.write(on_device, accumulate ? OPDOCK_REDUCE_SUM : 0);
    return self;
}

void write_slices(const Tensor &self, int64_t dim, const Tensor &index, const Tensor &source, int64_t reduction) {
    const Indexed slices = Indexed::by_slice(self, dim, index);
    require(at_least_1d(source).sizes() == slices.sizes());
    slices.write(source, reduction);
}

Tensor lower_index_add(const Tensor &self, int64_t dim, const Tensor &index, const Tensor &source,
                       const c10::Scalar &alpha) {
    require(source.dim() == self.dim() && source.scalar_type() == self.scalar_type());
    const bool is_scaled = alpha.isComplex() || alpha.toDouble() != 1;
    const Tensor terms = is_scaled ? source.mul(new_filled({}, self.scalar_type(), alpha)) : source;
    write_slices(self, dim, index, terms, OPDOCK_REDUCE_SUM);
    return self;
}

Tensor lower_index_copy(const Tensor &self, int64_t dim, const Tensor &index, const Tensor &source) {
    require(index.scalar_type() == c10::kLong);
    write_slices(self, dim, index, source, 0);
    return self;
}

// The part of a source that `scatter` reads.
Tensor part_for(const Tensor &index, const Tensor &source) {
    const Tensor places = at_least_1d(index);
    const Tensor values = at_least_1d(source);
    require(std::ranges::equal(places.sizes(), values.sizes(), std::less_equal()));
    return view_of(values, places.sizes(), values.strides());
}

Tensor scatter_elements(const Tensor &self, int64_t dim, const Tensor &index, const Tensor &source, int64_t reduction) {
    dim = dim_of(self, dim);
    require(source.scalar_type() == self.scalar_type());
    if (index.numel() != 0) {
        Indexed::by_element(self, dim, index).write(part_for(index, source), reduction);
    }
    return self;
}

Tensor number_for(const Tensor &self, const Tensor &index, const c10::Scalar &value) {
    return new_filled({}, self.scalar_type(), value).expand(index.sizes());
}

template <int64_t REDUCTION>
Tensor lower_scatter(const Tensor &self, int64_t dim, const Tensor &index, const Tensor &source) {
    return scatter_elements(self, dim, index, source, REDUCTION);
}

Tensor lower_scatter_value(const Tensor &self, int64_t dim, const Tensor &index, const c10::Scalar &value) {
    return scatter_elements(self, dim, index, number_for(self, index, value), 0);
}

Tensor lower_scatter_combining(const Tensor &self, int64_t dim, const Tensor &index, const Tensor &source,
                               std::string_view how) {
    require(how == "add" || how == "multiply");
    return scatter_elements(self, dim, index, source, how == "add" ? OPDOCK_REDUCE_SUM : OPDOCK_REDUCE_PRODUCT);
}

Tensor lower_scatter_value_combining(const Tensor &self, int64_t dim, const Tensor &index, const c10::Scalar &value,
                                     std::string_view how) {
    return lower_scatter_combining(self, dim, index, number_for(self, index, value), how);
}

Tensor lower_scatter_reduce(const Tensor &self, int64_t dim, const Tensor &index, const Tensor &source,
                            std::string_view how, bool include_self) {
    static const std::map<std::string_view, int64_t> reductions{
        {"sum", OPDOCK_REDUCE_SUM},  {"mean", OPDOCK_REDUCE_SUM}, {"prod", OPDOCK_REDUCE_PRODUCT},
        {"amax", OPDOCK_REDUCE_MAX}, {"max", OPDOCK_REDUCE_MAX},  {"amin", OPDOCK_REDUCE_MIN},
        {"min", OPDOCK_REDUCE_MIN}};
    require(reductions.contains(how) && !(how == "mean" && self.scalar_type() == c10::kBool));
    const int64_t reduction = reductions.at(how);
    if (!include_self) {
        // Any of the values will do as the start of a minimum or maximum.
        const bool is_extreme = reduction == OPDOCK_REDUCE_MIN || reduction == OPDOCK_REDUCE_MAX;
        require(source.scalar_type() == self.scalar_type() && !source.is_alias_of(self));
        const Tensor part = index.numel() == 0 ? source : part_for(index, source);
        scatter_elements(self, dim, index, is_extreme ? part : number_for(self, index, how == "prod"), 0);
    }
    scatter_elements(self, dim, index, source, reduction);
    if (how == "mean") {
        const Tensor counts = new_filled(self.sizes(), c10::kInt, int{include_self});
        scatter_elements(counts, dim, index, number_for(counts, index, 1), OPDOCK_REDUCE_SUM).clamp_min_(1);
        if (self.is_floating_point()) {
            self.div_(counts);
        } else {
            self.div_(counts, "floor");
        }
    }
    return self;
}

Tensor lower_embedding_backward(const Tensor &gradient, const Tensor &indices, int64_t rows, int64_t padding_row,
                                bool scale_by_frequency) {
    require(gradient.dim() >= 1 && gradient.is_floating_point() && rows >= 0);
    require(gradient.numel() == indices.numel() * gradient.size(-1));
    // A 16-bit sum would stop growing for a frequent token.
    const c10::ScalarType wide = wide_type_of(gradient);
    Tensor terms = gradient.reshape({indices.numel(), gradient.size(-1)}).to(wide);
    Tensor targets = indices.reshape({-1});
    if (scale_by_frequency) {
        const Indexed counts = Indexed::by_slice(new_filled({rows}, c10::kInt, 0), 0, targets);
        counts.write(new_filled({}, c10::kInt, 1), OPDOCK_REDUCE_SUM);
        terms = terms.div(counts.read().unsqueeze(1));
    }
    if (padding_row >= 0) {
        targets = targets.masked_fill(targets.eq(padding_row), -1);
    }
    const Tensor sums = new_filled({rows, gradient.size(-1)}, wide, 0);
    Indexed::by_slice(sums, 0, targets).with(OPDOCK_INDEX_SKIP).write(terms, OPDOCK_REDUCE_SUM);
    return sums.to(gradient.scalar_type());
}

// Adds the in-place row `aten::NAME_.OVERLOAD`, and the form that runs it on a copy.
template <class Function> void add_in_place(Table &table, const std::string &name, const char *overload, Function row) {
    const std::string suffix = *overload ? std::string(".") + overload : "";
    table.add(name + "_" + suffix, row);
    const Operator in_place = c10::Dispatcher::singleton().findSchemaOrThrow((name + "_").c_str(), overload);
    table.add(name + suffix, Lowering([in_place](const Operator &op, Stack &stack) {
                  const std::span<const c10::IValue> arguments = arguments_of(op, stack);
                  Stack call(arguments.begin(), arguments.end());
                  call[0] = call[0].toTensor().clone();
                  run_lowerings(in_place, call);
                  finish(op, stack, std::move(call));
              }));
}

} // namespace

void add_scatter_rows(Table &table) {
    table.add("aten::_index_put_impl_", lower_index_put);
    table.add("aten::embedding_dense_backward", lower_embedding_backward);
    add_in_place(table, "aten::index_add", "", lower_index_add);
    add_in_place(table, "aten::index_copy", "", lower_index_copy);
    add_in_place(table, "aten::scatter", "src", lower_scatter<0>);
    add_in_place(table, "aten::scatter", "value", lower_scatter_value);
    add_in_place(table, "aten::scatter", "reduce", lower_scatter_combining);
    add_in_place(table, "aten::scatter", "value_reduce", lower_scatter_value_combining);
    add_in_place(table, "aten::scatter_add", "", lower_scatter<OPDOCK_REDUCE_SUM>);
    add_in_place(table, "aten::scatter_reduce", "two", lower_scatter_reduce);
}

} // namespace opdock_torch

// The lowerings of indexing, and of the operators that opdock has a named operator for.
#pragma once

#include "lowering/table.h"

namespace opdock_torch {

void add_arranging_rows(Table &table);
void add_convolution_rows(Table &table);
void add_gather_rows(Table &table);
void add_loss_rows(Table &table);
void add_norm_rows(Table &table);
void add_order_rows(Table &table);
void add_pool_rows(Table &table);
void add_scatter_rows(Table &table);
void add_softmax_rows(Table &table);

// These two need only the operators of their name, so they also serve an adapter that has those but no primitives.
void add_attention_rows(Table &table);
void add_rms_norm_rows(Table &table);

inline void add_layer_rows(Table &table) {
    for (const auto add : {add_arranging_rows, add_attention_rows, add_convolution_rows, add_gather_rows, add_loss_rows,
                           add_norm_rows, add_order_rows, add_pool_rows, add_rms_norm_rows, add_scatter_rows,
                           add_softmax_rows}) {
        add(table);
    }
}

} // namespace opdock_torch

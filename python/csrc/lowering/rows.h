// The parts of the table, each in the file of its name.
#pragma once

#include "lowering/table.h"

namespace opdock_torch {

void add_activation_rows(Table &table);
void add_arithmetic_rows(Table &table);
void add_filling_rows(Table &table);
void add_pointwise_loss_rows(Table &table);
void add_optimizer_rows(Table &table);
void add_product_rows(Table &table);
void add_random_rows(Table &table);
void add_reduction_rows(Table &table);
void add_special_rows(Table &table);

} // namespace opdock_torch

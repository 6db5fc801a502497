// The parts of the table, each in the file of its name.
#pragma once

#include "lowering/table.h"

namespace opdock_torch {

void add_copy_rows(Table &table);

} // namespace opdock_torch

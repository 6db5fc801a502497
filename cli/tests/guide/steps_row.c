        {.op = "map", .run = map_step, .args_size = sizeof(opdock_map_args), .opcodes = OPDOCK_OPCODES_BASIC,
         .flags = OPDOCK_KERNEL_SINGLE_STEPS},

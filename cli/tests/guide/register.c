        {.op = "batch_norm_stats", .run = batch_norm_stats, .args_size = sizeof(opdock_batch_norm_stats_args)},

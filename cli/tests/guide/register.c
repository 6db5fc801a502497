    opdock_kernel_desc stats = {
        .struct_size = sizeof stats,
        .op = "batch_norm_stats",
        .device_kind = "acme",
        .run = batch_norm_stats,
        .args_size = sizeof(opdock_batch_norm_stats_args),
    };
    status = host->kernel_register(registrar, &stats);
    if (status != OPDOCK_OK) return status;

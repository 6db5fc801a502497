    registrar.kernel::<ops::BatchNormStats>("acme", batch_norm_stats)?;

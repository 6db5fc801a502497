//! Operators as types: each ties a name and a schema to the struct of its arguments.

use std::ffi::CStr;

/// # Safety
/// `Args` is `#[repr(C)]`: a `u64` size, then one field for each argument of `SCHEMA`, of the matching type.
pub unsafe trait Operator: 'static {
    const NAME: &'static CStr;
    const SCHEMA: &'static str;
    type Args<'a>: Copy;
    /// The value of `struct_size`.
    const ARGS_SIZE: u64 = size_of::<Self::Args<'static>>() as u64;
}

macro_rules! operators {
    ($($marker:ident, $args:ident, $name:literal, $arguments:literal;)*) => {
        $(
            #[doc = concat!("`", $name, "(", $arguments, ")`")]
            pub struct $marker;

            // SAFETY: a test compares each struct in the C header with its schema, field by field.
            unsafe impl super::Operator for $marker {
                const NAME: &'static CStr = match CStr::from_bytes_with_nul(concat!($name, "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                };
                const SCHEMA: &'static str = concat!($name, "(", $arguments, ")");
                type Args<'a> = $args<'a>;
            }
        )*
    };
}

/// The built-in operators.
pub mod ops {
    use crate::abi::*;
    use std::ffi::CStr;

    operators! {
        BatchNormStats, opdock_batch_norm_stats_args, "batch_norm_stats",
        "tensor input, f64 eps, out tensor mean, out tensor invstd";

        BatchNormGatherStatsWithCounts, opdock_batch_norm_gather_stats_with_counts_args,
        "batch_norm_gather_stats_with_counts",
        "tensor means, tensor invstds, tensor counts, f64 momentum, f64 eps, inout tensor? running_mean, \
         inout tensor? running_var, out tensor mean, out tensor invstd";

        BatchNormElemt, opdock_batch_norm_elemt_args, "batch_norm_elemt",
        "tensor input, tensor? weight, tensor? bias, tensor mean, tensor invstd, out tensor output aliases input";

        BatchNormBackwardReduce, opdock_batch_norm_backward_reduce_args, "batch_norm_backward_reduce",
        "tensor grad_output, tensor input, tensor mean, tensor invstd, out tensor? sum_dy, out tensor? sum_dy_xmu, \
         out tensor? grad_weight, out tensor? grad_bias";

        BatchNormBackwardElemt, opdock_batch_norm_backward_elemt_args, "batch_norm_backward_elemt",
        "tensor grad_output, tensor input, tensor mean, tensor invstd, tensor? weight, tensor sum_dy, \
         tensor sum_dy_xmu, tensor counts, out tensor grad_input aliases grad_output";

        BatchNormMoments, opdock_batch_norm_moments_args, "batch_norm_moments",
        "tensor input, out tensor moments, out tensor count";

        BatchNormMergeMoments, opdock_batch_norm_merge_moments_args, "batch_norm_merge_moments",
        "tensor moments, tensor counts, f64 momentum, f64 eps, inout tensor? running_mean, inout tensor? running_var, \
         out tensor mean, out tensor invstd, out tensor count";

        SyncBatchNormForward, opdock_sync_batch_norm_forward_args, "sync_batch_norm_forward",
        "group? group, tensor input, tensor? weight, tensor? bias, inout tensor? running_mean, \
         inout tensor? running_var, f64 momentum, f64 eps, out tensor output aliases input, out tensor mean, \
         out tensor invstd, out tensor count";

        SyncBatchNormBackward, opdock_sync_batch_norm_backward_args, "sync_batch_norm_backward",
        "group? group, tensor grad_output, tensor input, tensor? weight, tensor mean, tensor invstd, tensor count, \
         out tensor? grad_input aliases grad_output, out tensor? grad_weight, out tensor? grad_bias";
    }

    operators! {
        AllReduce, opdock_all_reduce_args, "all_reduce",
        "group group, tensor input, out tensor output aliases input, i64 reduction";

        Reduce, opdock_reduce_args, "reduce",
        "group group, tensor input, inout tensor? output aliases input, i64 reduction, i64 root";

        Broadcast, opdock_broadcast_args, "broadcast", "group group, inout tensor data, i64 root";

        AllGather, opdock_all_gather_args, "all_gather",
        "group group, tensor input, out tensor output overlaps input, i64[]? counts";

        ReduceScatter, opdock_reduce_scatter_args, "reduce_scatter",
        "group group, tensor input, out tensor output overlaps input, i64 reduction";

        AllToAll, opdock_all_to_all_args, "all_to_all",
        "group group, tensor input, out tensor output, i64[]? send_counts, i64[]? receive_counts";

        Barrier, opdock_barrier_args, "barrier", "group group";

        SendReceive, opdock_send_receive_args, "send_receive",
        "group group, tensor[]? sends, i64[]? send_peers, i64[]? send_tags, out tensor[]? receives, \
         i64[]? receive_peers, i64[]? receive_tags";
    }

    operators! {
        EmbeddingBagsForward, opdock_embedding_bags_forward_args, "embedding_bags_forward",
        "tensor[] weights, i64[]? feature_table_map, i64[]? batch_sizes, i64 pooling, tensor indices, tensor offsets, \
         tensor? per_sample_weights, out tensor? skipped, out tensor output";

        EmbeddingBagsBackward, opdock_embedding_bags_backward_args, "embedding_bags_backward",
        "tensor[] weights, i64[]? feature_table_map, i64[]? batch_sizes, i64 pooling, tensor indices, tensor offsets, \
         tensor? per_sample_weights, out tensor? skipped, tensor grad_output, f64 max_gradient, \
         out tensor? grad_per_sample_weights, out host tensor row_counts, new tensor rows, new tensor gradients";

        EmbeddingBagsApply, opdock_embedding_bags_apply_args, "embedding_bags_apply",
        "inout tensor[] weights, i64[]? piece_table_map, tensor[] rows, tensor[] gradients, i64 optimizer, \
         inout tensor[]? states, f64 learning_rate, f64 eps, i64 rounding, i64 seed, i64 step";

        EmbeddingBagsBackwardApply, opdock_embedding_bags_backward_apply_args, "embedding_bags_backward_apply",
        "inout tensor[] weights, i64[]? feature_table_map, i64[]? batch_sizes, i64 pooling, tensor indices, \
         tensor offsets, tensor? per_sample_weights, out tensor? skipped, tensor grad_output, f64 max_gradient, \
         out tensor? grad_per_sample_weights, i64 optimizer, inout tensor[]? states, f64 learning_rate, f64 eps, \
         i64 rounding, i64 seed, i64 step";
    }
}

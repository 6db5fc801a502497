use super::operator::operator;
use crate::tensor::{Output, Tensor};

/// Attention flag: query `i` sees only the keys `j <= i`.
pub const OPDOCK_ATTENTION_CAUSAL: i64 = 1;
/// Attention flag, in place of that one: query `i` sees only the keys `j <= i + S - L`, so the last query sees them
/// all.
pub const OPDOCK_ATTENTION_CAUSAL_FROM_END: i64 = 2;

/// `attention`: `output = dropout(softmax(scale * query @ transpose(key) + mask)) @ value`. Query, key, value and
/// output have one dtype. A query that sees no key gives zeros, and a `log_sum_exp` of -infinity. A key or value that
/// is not finite may spoil the results even of queries that do not see it. A kernel may round the weights, and the
/// scores' gradients, to that dtype before it multiplies by them.
///
/// Dropout zeroes a weight if `r < floor(dropout * 2^24)`, and divides it by `1 - dropout` otherwise. `r` is the low 24
/// bits of `OPDOCK_OPCODE_PHILOX` of `dropout_seed`, `dropout_offset` and the weight's row-major position in
/// `[B, H, L, S]`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_attention_args<'a> {
    pub struct_size: u64,
    /// `[B, H, L, E]`.
    pub query: &'a Tensor,
    /// `[B, G, S, E]`, where `G` divides `H`. Head `h` uses the keys and values `h / (H / G)`.
    pub key: &'a Tensor,
    /// `[B, G, S, V]`.
    pub value: &'a Tensor,
    /// Optional, broadcast to `[B, H, L, S]`: floats to add, with the query's dtype or that type widened; or bool,
    /// which is true where the key is seen. It may be combined with a causal flag.
    pub mask: Option<&'a Tensor>,
    pub scale: f64,
    /// `OPDOCK_ATTENTION_*` flags.
    pub flags: i64,
    /// A probability, from 0 to 1.
    pub dropout: f64,
    pub dropout_seed: i64,
    pub dropout_offset: i64,
    /// Out, `[B, H, L, V]`.
    pub output: &'a Output,
    /// Optional, out, `[B, H, L]` in the widened type: the logarithm of each softmax's denominator.
    pub log_sum_exp: Option<&'a Output>,
}

operator!(
    Attention,
    opdock_attention_args,
    "attention",
    "tensor query, tensor key, tensor value, tensor? mask, f64 scale, i64 flags, f64 dropout, i64 dropout_seed, \
     i64 dropout_offset, out tensor output, out tensor? log_sum_exp"
);

/// `attention_backward`: the gradients that are asked for, from the arguments and results of `attention`. Each has the
/// shape and dtype of its tensor.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct opdock_attention_backward_args<'a> {
    pub struct_size: u64,
    pub grad_output: &'a Tensor,
    pub query: &'a Tensor,
    pub key: &'a Tensor,
    pub value: &'a Tensor,
    /// Optional.
    pub mask: Option<&'a Tensor>,
    pub output: &'a Tensor,
    pub log_sum_exp: &'a Tensor,
    pub scale: f64,
    pub flags: i64,
    pub dropout: f64,
    pub dropout_seed: i64,
    pub dropout_offset: i64,
    /// Optional, out.
    pub grad_query: Option<&'a Output>,
    /// Optional, out.
    pub grad_key: Option<&'a Output>,
    /// Optional, out.
    pub grad_value: Option<&'a Output>,
    /// Optional, out, for a mask of floats.
    pub grad_mask: Option<&'a Output>,
}

operator!(
    AttentionBackward,
    opdock_attention_backward_args,
    "attention_backward",
    "tensor grad_output, tensor query, tensor key, tensor value, tensor? mask, tensor output, tensor log_sum_exp, \
     f64 scale, i64 flags, f64 dropout, i64 dropout_seed, i64 dropout_offset, out tensor? grad_query, \
     out tensor? grad_key, out tensor? grad_value, out tensor? grad_mask"
);

"""The losses that torch has no usable decomposition for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._helpers import counting, gradients_of, uploaded, widened
from ._table import KERNELS, lowers


@lowers("multi_margin_loss_backward")
def _multi_margin_loss_backward(gradient: Tensor, input: Tensor, *options: Any) -> Tensor:
    return gradients_of(lambda it: KERNELS["aten::multi_margin_loss"](it, *options), [input], gradient)[0]


@lowers("multilabel_margin_loss_backward")
def _multilabel_margin_loss_backward(gradient: Tensor, input: Tensor, target: Tensor, reduction: int, _: Any) -> Tensor:
    forward = KERNELS["aten::multilabel_margin_loss_forward"]
    return gradients_of(lambda it: forward(it, target, reduction)[0], [input], gradient)[0]


def _lengths(lengths: Any, beside: Tensor) -> Tensor:
    return uploaded(torch.as_tensor(lengths).flatten().long(), beside)


def _alignment_labels(targets: Tensor, lengths: Tensor, longest: int, blank: int) -> Tensor:
    """Each target with a blank around every label, and padded with blanks."""
    places = counting(longest, targets)
    present = places < lengths[:, None]
    if targets.dim() == 1:
        targets = targets.take((places + (lengths.cumsum(0) - lengths)[:, None]) * present)
    labels = lengths.new_full((len(lengths), 2 * longest + 1), blank)
    labels[:, 1::2] = torch.where(present, targets[:, :longest], blank)
    return labels


def _alphas(emitted: Tensor, labels: Tensor) -> Tensor:
    """The log-probability of every path that is at each label at each time. Both are `[batch, time, labels]`."""
    may_not_skip = labels == F.pad(labels, (2, 0), value=-1)[:, :-2]
    padded = emitted.new_full((len(emitted), emitted.shape[1] + 1, labels.shape[1] + 2), -torch.inf)
    padded[:, 0, 2] = 0
    for time in range(emitted.shape[1]):
        last = padded[:, time]
        skipped = last[:, :-2].masked_fill(may_not_skip, -torch.inf)
        padded[:, time + 1, 2:] = last[:, 2:].logaddexp(last[:, 1:-1]).logaddexp(skipped) + emitted[:, time]
    return padded[:, 1:, 2:]


def _emitted(log_probs: Tensor, labels: Tensor) -> Tensor:
    return widened(log_probs).transpose(0, 1).gather(2, labels[:, None].expand(-1, len(log_probs), -1))


@lowers("_ctc_loss", "_ctc_loss.Tensor")
def _ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, blank: int = 0, *_zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    times, lengths = _lengths(input_lengths, log_probs), _lengths(target_lengths, log_probs)
    labels = _alignment_labels(targets, lengths, int(torch.as_tensor(target_lengths).max()), blank)
    alphas = _alphas(_emitted(log_probs, labels), labels)
    last = alphas[counting(len(times), times), times - 1]
    # A path ends at the last label, or at the blank after it.
    final = (counting(labels.shape[1], labels) - 2 * lengths[:, None] + 1) >> 1 == 0
    likelihoods = last.masked_fill(~final, -torch.inf).logsumexp(1)
    likelihoods = torch.where(times > 0, likelihoods, (lengths == 0).to(last.dtype).log())
    return -likelihoods.to(log_probs.dtype), alphas.contiguous().to(log_probs.dtype)


@lowers("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def _ctc_loss_backward(
    gradient: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    losses: Tensor,
    alphas: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    times, lengths = _lengths(input_lengths, log_probs), _lengths(target_lengths, log_probs)
    labels = _alignment_labels(targets, lengths, alphas.shape[2] // 2, blank)
    emitted = _emitted(log_probs, labels)
    # The betas are the alphas of each sample reversed, in time and in its labels.
    back_in_time = times[:, None] - 1 - counting(len(log_probs), times)
    back_in_labels = 2 * lengths[:, None] - counting(labels.shape[1], labels)
    reverse = counting(len(times), times)[:, None, None], back_in_time[:, :, None], back_in_labels[:, None]
    betas = _alphas(emitted[reverse], labels[reverse[0][:, 0], back_in_labels])[reverse]
    possible = (back_in_labels >= 0)[:, None] & (emitted > -torch.inf)
    shares = torch.where(possible, (alphas + betas - emitted + losses[:, None, None]).exp(), 0)
    # As on the CPU, the probabilities are added, since a log-softmax is taken to come first.
    result = widened(log_probs).exp()
    result.transpose(0, 1).scatter_add_(2, labels[:, None].expand_as(shares), -shares)
    counted = (back_in_time >= 0) & ((losses != torch.inf)[:, None] | (not zero_infinity))
    return torch.where(counted.t()[:, :, None], result * gradient[:, None], 0).to(log_probs.dtype)

"""Attention kernels that cannot run on meta, flex attention and the flash-attention packages, as the fused operator.

Both take their mask as a rule, not a tensor. The rule is recorded as inlined operators, which move no bytes.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import bias
from torch.nn.attention import flex_attention as flex

from tracer.capture import private
from tracer.capture.fused import fused_attention
from tracer.capture.records import INLINED
from tracer.capture.redirect import redirected
from tracer.capture.sites import Locator


def flex_attention_seen(locator: Locator) -> AbstractContextManager[None]:
    return redirected(flex.flex_attention, partial(_flex_attention, locator))


@contextmanager
def attention_packages(locator: Locator) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(flex_attention_seen(locator))
        stack.enter_context(redirected(flex.create_mask, partial(_inlined, locator)))
        stack.enter_context(redirected(bias.causal_upper_left, partial(_causal_bias, locator, False)))
        stack.enter_context(redirected(bias.causal_lower_right, partial(_causal_bias, locator, True)))
        if "transformers.modeling_utils" in sys.modules:
            from transformers.integrations.flash_attention import flash_attention_forward

            stack.enter_context(redirected(flash_attention_forward, partial(_flash_attention, locator)))
        yield


def _inlined(locator: Locator, function: Any, *args: Any, **kwargs: Any) -> Any:
    with locator.during(INLINED), torch.no_grad():
        return function(*args, **kwargs)


def _causal_bias(locator: Locator, ends_aligned: bool, _: Any, queries: int, keys: int) -> Tensor:
    with locator.during(INLINED):
        return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if ends_aligned else 0)


def _flex_attention(
    locator: Locator,
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    shape = (*query.shape[:3], key.shape[2])
    if query.is_meta:
        mask = _inlined(locator, lambda: _flex_scores(query.new_zeros(shape), score_mod, block_mask))
        out, log_sums = fused_attention(query, key, value, mask, scale=scale, skips_masked=block_mask is not None)
    else:  # written out, as torch runs it when it is not compiled
        key, value = (each.repeat_interleave(shape[1] // each.shape[1], 1) for each in (key, value))
        scores = _flex_scores(query @ key.mT * (scale or query.shape[-1] ** -0.5), score_mod, block_mask)
        out, log_sums = private.safe_softmax(scores, -1) @ value, scores.logsumexp(-1)
    if return_aux is not None:
        return out, flex.AuxOutput(*(log_sums if wanted else None for wanted in return_aux))
    return (out, log_sums) if return_lse else out


def _flex_scores(scores: Tensor, score_mod: Any, block_mask: Any) -> Tensor:
    """[batch, heads, queries, keys]: the modified scores where the mask allows a pair, else -inf."""
    if score_mod is not None:
        scores = private.over_scores(score_mod, scores)
    if block_mask is None:
        return scores
    if block_mask.mask_mod is not flex.noop_mask:
        batch, heads, queries, keys = scores.shape
        allowed = flex.create_mask(block_mask.mask_mod, batch, heads, queries, keys, scores.device)
    else:  # built from blocks alone
        sizes = zip(scores.shape[2:], block_mask.BLOCK_SIZE, strict=True)
        rows, columns = (torch.arange(length, device=scores.device) // block for length, block in sizes)
        allowed = block_mask.to_dense().bool()[:, :, rows[:, None], columns]
    return torch.where(allowed, scores, -torch.inf)


def _flash_attention(
    locator: Locator,
    _: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: Any = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """In place of transformers' call into the package. Tensors are [batch, heads, tokens, width]."""
    is_causal = module.is_causal if is_causal is None else is_causal
    lengths = query.shape[2], key.shape[2]
    mask = _inlined(locator, _flash_mask, *lengths, is_causal, sliding_window, attention_mask, options)
    out, _ = fused_attention(query, key, value, mask, dropout_p=dropout, scale=scaling, skips_masked=True)
    return out.transpose(1, 2).contiguous(), None


def _flash_mask(
    q_len: int, kv_len: int, is_causal: bool, window: Any, padding: Tensor | None, options: dict[str, Any]
) -> Tensor:
    keys = torch.arange(kv_len)
    ahead = keys - keys[-q_len:, None]  # [queries, keys]; the queries are the last tokens
    allowed = ahead <= (0 if is_causal else kv_len)
    if window is not None:
        before, after = window if isinstance(window, tuple) else (window - 1, window - 1)
        allowed = allowed & (ahead >= -before) & (ahead <= after) if before >= 0 else allowed
    if padding is not None:
        return allowed & padding.bool()[:, None, None, :kv_len]
    positions, starts = options.get("position_ids"), options.get("cu_seq_lens_q")
    if q_len == kv_len and starts is not None:
        documents = torch.searchsorted(starts.long(), keys, right=True)
    elif q_len == kv_len and positions is not None and positions.shape == (1, q_len):
        documents = (positions[0] == positions.min()).cumsum(0)
    else:
        return allowed
    return allowed & (documents[:, None] == documents)

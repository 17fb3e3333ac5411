"""Recurrent layers on a CPU. transformers' own versions pass over each state many times, and copy it each time."""

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange

from ....runtime import vectors as v
from ....runtime.threads import launch, parallel, serial
from ....runtime.vectors import LANES, as_array


def with_cpu_kernels(module: Any) -> Callable[..., torch.Tensor]:
    """The module's own `forward`, in which these kernels stand for transformers' functions. No other model changes."""
    stock = inspect.unwrap(type(module).forward)
    names = dict(stock.__globals__)
    names["torch_chunk_gated_delta_rule"] = names["torch_recurrent_gated_delta_rule"] = gated_delta_rule
    names["causal_conv1d_forward"] = partial(_convolution, names.get("causal_conv1d_forward"))
    forward = types.FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    return partial(forward, module)


def gated_delta_rule(
    query: torch.Tensor,  # (sequence, token, key head, key feature)
    key: torch.Tensor,
    value: torch.Tensor,  # (sequence, token, head, value feature)
    g: torch.Tensor,  # (sequence, token, head), the logarithm of the decay
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,  # (sequence, head, key feature, value feature), changed in place
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gated DeltaNet (arXiv 2412.06464), token by token."""
    shape = len(value), value.shape[2], key.shape[3], value.shape[3]
    state = value.new_zeros(shape, dtype=torch.float32) if initial_state is None else initial_state.float()
    output, state = value.new_empty(value.shape), state.contiguous()
    rates = [rate.float().view(value.shape[:3]).contiguous().numpy() for rate in (g.exp(), beta)]
    arrays = [as_array(tensor.contiguous()) for tensor in (output, query, key, value, state)]
    launch(_delta_rule, *arrays, *rates, use_qk_l2norm_in_kernel)
    return output, state


def _convolution(
    stock: Any,
    conv: Any,
    hidden: torch.Tensor,  # (sequence, channel, token)
    cache: Any,
    layer: int,
    activation: str | None = None,
    state_idx: int = 0,
    **options: Any,
) -> torch.Tensor:
    """A causal convolution of each channel. It keeps its past inputs as (token, channel), whatever their shape says."""
    past = cache.get_conv_state(layer, state_idx)
    if past is None or options or activation not in (None, "silu", "swish"):
        return stock(conv, hidden, cache, layer, activation=activation, state_idx=state_idx, **options)
    past = past.view(len(past), past.shape[2], past.shape[1])
    inputs = torch.cat([past, hidden.transpose(1, 2)], 1)
    past.copy_(inputs[:, -past.shape[1] :])
    weight = conv.weight.detach()[:, 0].T.float().contiguous()
    bias = torch.zeros_like(weight[0]) if conv.bias is None else conv.bias.detach().float()
    output = inputs.new_empty(len(hidden), hidden.shape[2], hidden.shape[1])
    launch(_convolve, as_array(output), as_array(inputs), weight.numpy(), bias.numpy(), bool(activation))
    return output.transpose(1, 2)


@parallel
def _convolve(_: int, output: Any, inputs: Any, weight: Any, bias: Any, silu: bool) -> None:
    n_sequences, n_tokens = output.shape[:2]
    for job in prange(n_sequences * n_tokens):
        sequence, token = divmod(np.int64(job), n_tokens)
        _convolve_token(output, inputs, weight, bias, silu, sequence, token)


@serial
def _convolve_token(output: Any, inputs: Any, weight: Any, bias: Any, silu: bool, sequence: int, token: int) -> None:
    first = inputs.shape[1] - output.shape[1] + token + 1 - len(weight)
    for at in range(0, len(bias), LANES):
        left = len(bias) - at
        total = v.load(bias, (at,), left)
        for tap in range(len(weight)):
            total = v.fma(v.load(weight, (tap, at), left), v.load(inputs, (sequence, first + tap, at), left), total)
        if silu:
            total = v.divide(total, v.add(v.exp2(v.multiply(total, -v.LOG2_E)), 1))
        v.store(output, (sequence, token, at), left, total)


@parallel
def _delta_rule(
    _: int, output: Any, query: Any, key: Any, value: Any, state: Any, decays: Any, betas: Any, normalise: bool
) -> None:
    for job in prange(state.shape[0] * state.shape[1]):
        sequence, head = divmod(np.int64(job), state.shape[1])
        _run_head(output, query, key, value, state, decays, betas, normalise, sequence, head)


@serial
def _run_head(
    output: Any,
    query: Any,
    key: Any,
    value: Any,
    state: Any,
    decays: Any,
    betas: Any,
    normalise: bool,
    sequence: int,
    head: int,
) -> None:
    """With S decayed, S gains k * beta * (v - k S), and the output is q S. One read of S gives both products."""
    _, n_heads, key_size, value_size = state.shape
    key_head = head // (n_heads // key.shape[2])
    pair = np.empty((2, key_size + LANES), np.float32)  # the token's query and key
    for token in range(value.shape[1]):
        _widen(pair, 0, query, (sequence, token, key_head), normalise, key_size**-0.5)
        _widen(pair, 1, key, (sequence, token, key_head), normalise, 1.0)
        products = v.fill(0)
        for at in range(0, key_size, LANES):
            products = v.fma(v.load(pair, (0, at), LANES), v.load(pair, (1, at), LANES), products)
        overlap, decay, beta = v.total(products), decays[sequence, token, head], betas[sequence, token, head]

        for at in range(0, value_size, LANES):
            left, asked, recalled = value_size - at, v.fill(0), v.fill(0)
            for row in range(key_size):
                stored = v.load(state, (sequence, head, row, at), left)
                asked = v.fma(v.broadcast(pair, (0, row)), stored, asked)
                recalled = v.fma(v.broadcast(pair, (1, row)), stored, recalled)
            change = v.multiply(v.fma(recalled, -decay, v.load(value, (sequence, token, head, at), left)), beta)
            v.store(output, (sequence, token, head, at), left, v.fma(change, overlap, v.multiply(asked, decay)))
            for row in range(key_size):
                v.prefetch(state, (sequence, head + 1, row, at))  # the next job's, which lies right after
                v.prefetch(state, (sequence, head + 1, row, at + LANES // 2))
                decayed = v.multiply(v.load(state, (sequence, head, row, at), left), decay)
                v.store(state, (sequence, head, row, at), left, v.fma(v.broadcast(pair, (1, row)), change, decayed))


@serial
def _widen(pair: Any, line: int, source: Any, place: Any, normalise: bool, scale: float) -> None:
    size, squares = source.shape[3], v.fill(0)
    for at in range(0, size, LANES):
        features = v.load(source, (*place, at), size - at)
        squares = v.fma(features, features, squares)
    factor = scale / np.sqrt(v.total(squares) + 1e-6) if normalise else scale
    for at in range(0, size, LANES):
        v.store(pair, (line, at), LANES, v.multiply(v.load(source, (*place, at), size - at), factor))

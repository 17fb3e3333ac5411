"""Choosing the linear layer that is fastest on this CPU. Each kind is tried against torch's before it is used."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..fusion import is_hooked
from . import linear
from .onednn import PackedLinear


class _SwiGLU(nn.Module):
    def __init__(self, mlp: Any, pack: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.gated_proj, self.down_proj = pack(mlp.up_proj, mlp.gate_proj), pack(mlp.down_proj)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.gated_proj(hidden))


def packed(module: Any) -> nn.Module | None:
    """A faster linear layer or SwiGLU, if `module` is one."""
    if pack := _packer_of(module):
        return pack(module)
    packers = {_packer_of(getattr(module, name, None)) for name in ("gate_proj", "up_proj", "down_proj")}
    if len(packers) == 1 and (pack := packers.pop()) and _is_plain_swiglu(module):
        return _SwiGLU(module, pack)
    return None


def _packer_of(module: Any) -> Callable[..., nn.Module] | None:
    if type(module) is not nn.Linear or type(module.weight) is not nn.Parameter or is_hooked(module):
        return None
    weight = module.weight
    return _packer(weight.dtype, linear.can_pack(weight)) if weight.is_cpu and module.in_features % 2 == 0 else None


@functools.cache
def _packer(dtype: torch.dtype, has_own: bool) -> Callable[..., nn.Module] | None:
    """The fastest kind of layer that works here. oneDNN's operators are private to torch, and not in every build."""
    with torch.random.fork_rng(devices=[]):
        up, gate = (nn.Linear(40, 72, dtype=torch.bfloat16, device="cpu").to(dtype) for _ in range(2))
        hidden = torch.randn(7, 40, dtype=dtype, device="cpu")
    expected = torch.cat([up(hidden), functional.silu(gate(hidden)) * up(hidden)])
    for pack in [linear.PanelLinear, PackedLinear] if has_own else [PackedLinear]:
        try:
            found = torch.cat([pack(up)(hidden), pack(up, gate)(hidden)])
        except (AttributeError, RuntimeError):
            continue
        if torch.allclose(found, expected, rtol=0, atol=16 * torch.finfo(dtype).eps):
            return pack
    return None


def _is_plain_swiglu(mlp: Any) -> bool:
    """By its code, since a trial might not reach a clamp on large values."""
    names = set(type(mlp).forward.__code__.co_names)
    return names == {"gate_proj", "up_proj", "down_proj", "act_fn"} and "SiLU" in type(mlp.act_fn).__name__

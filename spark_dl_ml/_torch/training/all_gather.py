"""An all-gather of rows through which gradients flow back."""

from typing import Any

import torch
from torch import Tensor

from spark_dl_ml._torch.training.group import Group


class AllGather(torch.autograd.Function):
    """Each rank fills its own part of a tensor of zeros, so one sum serves for unequal parts."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, counts: bool) -> Tensor:
        sizes = torch.zeros(group.world, dtype=torch.int64)
        sizes[group.rank] = len(tensor) * counts
        ends = group.sum(sizes).cumsum(0).tolist()
        ctx.group, ctx.counts, ctx.rows, ctx.total = group, counts, len(tensor), ends[-1]
        ctx.start, ctx.stop = start, stop = [0, *ends][group.rank], ends[group.rank]
        whole = tensor.new_zeros(ctx.total, *tensor.shape[1:])
        whole[start:stop] = tensor[: stop - start]
        group.sum(whole)
        return torch.cat([tensor, whole[:start], whole[stop:]])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        own, others = gradient[: ctx.rows], gradient[ctx.rows :]
        if not ctx.counts:
            ctx.group.sum(gradient.new_zeros(ctx.total, *gradient.shape[1:]))
            return torch.zeros_like(own), None, None
        whole = torch.cat([others[: ctx.start], own, others[ctx.start :]])
        return ctx.group.sum(whole)[ctx.start : ctx.stop], None, None

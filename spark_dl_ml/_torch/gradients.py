"""Adds up the ranks' gradients, and clips them."""

from collections import Counter

import torch
from torch import Tensor, nn

from spark_dl_ml._torch.group import Group


class GradientSum:
    """Leaves on every rank the gradients that one process would have got from all the rows.

    They travel in one flat buffer for each float type, since on a small network the cost of an
    all-reduce is in the call. A parameter that no rank used keeps no gradient, so the optimizer
    skips it as it would in one process.
    """

    def __init__(self, network: nn.Module, group: Group, keep_sparse: bool) -> None:
        self._group = group
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        sparse = _sparse_parameters(network) if keep_sparse else set()
        self._sparse = [parameter for parameter in trainable if id(parameter) in sparse]
        self._dense = [parameter for parameter in trainable if id(parameter) not in sparse]
        dtypes = dict.fromkeys(p.dtype for p in self._dense) if group.world > 1 else ()
        self._buckets = [_Bucket([p for p in self._dense if p.dtype == dtype]) for dtype in dtypes]

    def __call__(self) -> None:
        for parameter in self._dense:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        for bucket in self._buckets:
            bucket.sum(self._group)
        if self._group.world > 1:
            for parameter in self._sparse:
                self._sum_sparse(parameter)

    def clip(self, max_norm: float) -> None:
        gradients = [p.grad for p in self._dense if p.grad is not None]
        for parameter in self._sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.coalesce()
                gradients.append(parameter.grad.values())
        scale = (max_norm / (nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(scale)

    def _sum_sparse(self, parameter: nn.Parameter) -> None:
        gradient = parameter.grad
        if gradient is None:
            no_rows = torch.empty(1, 0, dtype=torch.int64)
            no_values = parameter.new_empty(0, *parameter.shape[1:], device="cpu")
            gradient = torch.sparse_coo_tensor(
                no_rows, no_values, parameter.shape, check_invariants=False
            )
        # Only gloo adds sparse tensors.
        total = self._group.sum(gradient.cpu()).coalesce()
        parameter.grad = total.to(parameter.device) if total.values().numel() else None


class _Bucket:
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        # After the gradients comes, for each parameter, the number of ranks that used it.
        self._buffer = parameters[0].new_zeros(sum(sizes) + len(parameters))
        *flat, self._users = self._buffer.split([*sizes, len(parameters)])
        self._views = [view.view_as(p) for view, p in zip(flat, parameters, strict=True)]

    def sum(self, group: Group) -> None:
        self._users.fill_(1)
        unused = []
        for index, (parameter, view) in enumerate(zip(self._parameters, self._views, strict=True)):
            if parameter.grad is None:
                unused.append(index)
                view.zero_()
                self._users[index] = 0
            else:
                view.copy_(parameter.grad)
            parameter.grad = view
        group.sum(self._buffer)
        if unused:  # Reading the counts waits for a GPU, so it is done only in case of doubt.
            users = self._users.tolist()
            for index in unused:
                if not users[index]:
                    self._parameters[index].grad = None


def _sparse_parameters(network: nn.Module) -> set[int]:
    """Sparse embeddings' weights, unless a tie to another layer makes their gradient dense."""
    owners: Counter[int] = Counter()
    weights: list[Tensor] = []
    for module in network.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            weights.append(module.weight)
        else:
            owners.update(id(parameter) for parameter in module.parameters(recurse=False))
    return {id(weight) for weight in weights if not owners[id(weight)]}

"""Multi-gate mixture of experts (Ma et al., 2018), with the gate dropout of Zhao et al. (2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Stack(nn.Module):
    """Several networks of one shape, each layer of them a single batched product."""

    def __init__(self, copies: int, sizes: Sequence[int], relu_last: bool) -> None:
        super().__init__()
        self.relu_last = relu_last
        shapes = list(zip(sizes, sizes[1:], strict=False))
        self.weights = nn.ParameterList(
            torch.empty(copies, i, o).uniform_(-(i**-0.5), i**-0.5) for i, o in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(copies, 1, o) for _, o in shapes)

    def forward(self, x: Tensor) -> Tensor:  # [copies, batch, in] -> [copies, batch, out]
        last = len(self.weights) - 1
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x, weight)
            if layer < last or self.relu_last:
                x = x.relu_()
        return x


class MixtureOfExperts(nn.Module):
    """With one expert there is nothing to gate, and this is the shared-bottom model."""

    def __init__(
        self,
        inputs: int,
        tasks: int,
        experts: int,
        expert: Sequence[int],
        tower: Sequence[int],
        gate_dropout: float,
    ) -> None:
        super().__init__()
        self.tasks, self.count, self.gate_dropout = tasks, experts, gate_dropout
        self.experts = Stack(experts, [inputs, *expert], relu_last=True)
        self.gate = nn.Linear(inputs, tasks * experts) if experts > 1 else None
        self.towers = Stack(tasks, [[inputs, *expert][-1], *tower, 1], relu_last=False)

    def gates(self, x: Tensor) -> Tensor:  # [batch, tasks, experts]
        if self.gate is None:
            return x.new_ones(len(x), self.tasks, 1)
        # Batch last, because a softmax over a short last axis does not vectorise.
        logits = torch.addmm(self.gate.bias[:, None], self.gate.weight, x.T)
        if self.training and self.gate_dropout:
            logits = logits - 1e3 * (torch.rand_like(logits) < self.gate_dropout)
        return logits.view(self.tasks, self.count, len(x)).softmax(1).permute(2, 0, 1)

    def forward(self, x: Tensor) -> Tensor:  # [batch, inputs] -> [batch, tasks]
        outputs = self.experts(x.expand(self.count, -1, -1))  # [experts, batch, width]
        if self.gate is None:
            mixed = outputs.expand(self.tasks, -1, -1)
        else:
            mixed = torch.bmm(self.gates(x).contiguous(), outputs.transpose(0, 1)).transpose(0, 1)
        logits: Tensor = self.towers(mixed).squeeze(2).T
        return logits

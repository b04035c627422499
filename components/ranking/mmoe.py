"""Multi-gate mixture of experts (Ma et al., 2018), with the gate dropout of Zhao et al. (2019).

The batch is the last axis throughout, because work along a short axis does not vectorise.
"""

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
            torch.empty(copies, o, i).uniform_(-(i**-0.5), i**-0.5) for i, o in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(copies, o, 1) for _, o in shapes)

    def forward(self, x: Tensor) -> Tensor:  # [copies, in, batch] -> [copies, out, batch]
        layers = list(zip(self.weights.parameters(), self.biases.parameters(), strict=True))
        for done, (weight, bias) in enumerate(layers, start=1):
            if x.dim() == 2:  # one input for all copies, and so one plain product
                x = torch.addmm(bias.view(-1, 1), weight.flatten(0, 1), x)
                x = x.view(*weight.shape[:2], x.shape[1])
            else:
                x = torch.baddbmm(bias, weight, x)
            if done < len(layers) or self.relu_last:
                x = x.relu()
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

    def gates(self, x: Tensor) -> Tensor:  # [batch, inputs] -> [tasks, experts, batch]
        if self.gate is None:
            return x.new_ones(self.tasks, 1, len(x))
        logits = torch.addmm(self.gate.bias[:, None], self.gate.weight, x.T)
        if self.training and self.gate_dropout:
            logits = logits - 1e3 * (torch.rand_like(logits) < self.gate_dropout)
        return logits.view(self.tasks, self.count, len(x)).softmax(1)

    def forward(self, x: Tensor) -> Tensor:  # [batch, inputs] -> [batch, tasks]
        outputs = self.experts(x.T)  # [experts, width, batch]
        if self.gate is None:
            mixed = outputs.expand(self.tasks, -1, -1)
        else:
            (gate, output), *rest = zip(self.gates(x)[:, :, None].unbind(1), outputs, strict=True)
            mixed = gate * output  # [tasks, width, batch]
            for gate, output in rest:
                mixed.addcmul_(gate, output)
        logits: Tensor = self.towers(mixed).squeeze(1).T
        return logits

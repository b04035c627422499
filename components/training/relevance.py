"""Fits the relevance head. Its loss is convex, so there is no rate or stopping point to choose."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from watchnext.components.ranking.relevance import Relevance, with_squares
from watchnext.components.training.listwise import ListExamples

# The pull towards the weights as they were, in watches of evidence.
PRIOR = 20.0
STEPS = 8
# About this many queries estimate the curvature.
CURVATURE_QUERIES = 2_500


def fit(head: Relevance, examples: Sequence[ListExamples], memory: float = 0.0) -> list[float]:
    """Earlier examples hold the weights back through `head.evidence`, times `memory`.

    Gives the loss for each query after each step.
    """
    if not examples:
        return []
    start = head.weight.flatten()
    held = PRIOR * torch.eye(len(start))
    earlier = memory * head.evidence if len(head.evidence) else 0 * held
    held += earlier
    curvature = _curvature(head.weight, examples)
    # In these coordinates the loss is nearly round, and a few steps reach its lowest point.
    root = torch.linalg.cholesky((held + curvature).double()).float()
    step, losses = torch.zeros(len(start), 1, requires_grad=True), []

    def change() -> Tensor:
        moved: Tensor = torch.linalg.solve_triangular(root.T, step, upper=True)[:, 0]
        return moved

    def loss() -> float:
        step.grad, moved = None, change()
        weight = (start + moved).detach().view_as(head.weight).requires_grad_()
        total = 0.0
        for part in examples:
            torch.autograd.backward(value := _loss(_logits(weight, part)[0], part))
            total += value.item()
        assert weight.grad is not None
        pull = moved @ held @ moved / 2
        torch.autograd.backward(pull + moved @ weight.grad.flatten())
        losses.append(total / sum(map(len, examples)))
        return total + pull.item()

    search = torch.optim.LBFGS([step], max_iter=STEPS, line_search_fn="strong_wolfe")
    search.step(loss)  # type: ignore[no-untyped-call]
    head.weight = (start + change().detach()).view_as(head.weight)
    head.evidence = earlier + curvature
    return losses


def _logits(weight: Tensor, part: ListExamples) -> tuple[Tensor, Tensor]:
    inputs = with_squares(part.inputs.float())
    return torch.bmm((part.situation @ weight)[:, None], inputs.mT)[:, 0], inputs


def _loss(logits: Tensor, part: ListExamples) -> Tensor:
    """Each watched video against its query's negatives."""
    others = logits.masked_fill(~part.negative, -1e4).logsumexp(1, keepdim=True)
    return (F.softplus(others - logits) * part.weight).sum()


def _curvature(weight: Tensor, examples: Sequence[ListExamples]) -> Tensor:
    """As a Kronecker product: how situations vary, times how inputs vary within a query."""
    stride = sum(map(len, examples)) // CURVATURE_QUERIES + 1
    by_situation, by_input = (torch.zeros(size, size) for size in weight.shape)
    sampled = 0.0
    for whole in examples:
        by_situation += (whole.situation.T * whole.weight.sum(1)) @ whole.situation
        part = whole.take(slice(0, None, stride))
        logits, inputs = _logits(weight, part)
        chance = logits.masked_fill(~part.negative & (part.weight == 0), -1e4).softmax(1)
        inputs -= torch.bmm(chance[:, None], inputs)
        inputs *= (chance * part.weight.sum(1, keepdim=True)).sqrt()[..., None]
        by_input += inputs.flatten(0, 1).T @ inputs.flatten(0, 1)
        sampled += part.weight.sum().item()
    return torch.kron(by_situation, by_input / sampled)

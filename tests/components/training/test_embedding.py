import numpy as np
import torch

from watchnext.components.training.embedding import IdTable
from watchnext.features.ids import Ids, Lists, keys_of


def table_of(*names):
    torch.manual_seed(0)
    table = IdTable(4, spread=1.0)
    table.adopt(keys_of(names))
    return table.eval()


def test_a_new_vocabulary_carries_rows_over_by_id_and_retired_ids_embed_as_zero():
    table, asked = table_of("a", "b", "c"), Lists.of([["a"], ["b"], ["d"]])
    before = table(asked)
    table.adopt(keys_of(["d", "b"]))
    after = table(asked)
    assert before[0].any() and not before[2].any()
    assert not after[0].any() and torch.equal(after[1], before[1]) and after[2].any()
    assert len(table.weight) == 2


def test_the_sparse_step_is_adagrad_on_the_gradient_that_torch_finds():
    table, names = table_of("a", "b", "c").train(), [["a", "b", "a"], [], ["b", "unknown"]]
    target, weight = torch.randn(3, 4), table.weight.clone().requires_grad_()
    a, b = weight[table.find(keys_of(["a", "b"]))]
    (torch.stack([(2 * a + b) / 3, 0 * a, b / 2]) - target).square().sum().backward()
    (table(Lists.of(names)) - target).square().sum().backward()
    table.step(rate=0.1, scale=1.0, damping=0.5)
    size = (weight.grad.square().mean(1, keepdim=True) + 0.5).sqrt()
    assert torch.allclose(table.weight, weight - 0.1 * weight.grad / size, atol=1e-6)


def test_retrieval_pools_only_the_entries_nearest_the_target():
    table = table_of("a", "b", "c")
    vectors = table(Lists.of([["a"], ["b"], ["c"]]))
    nearest = vectors[(vectors @ vectors[1]).argsort(descending=True)[:2]].mean(0)
    pooled = table.attend(Lists.of([["a", "b", "c"], []]), vectors[[1, 1]], softmax=False, keep=2)
    assert torch.allclose(pooled[0], nearest) and not pooled[1].any()


def test_a_hashed_table_keeps_its_size_and_reports_collisions():
    keys = Ids([str(number) for number in range(1_000)]).keys
    rate = IdTable(4, spread=1.0, hashed=4_000).collision_rate(keys)
    assert abs(rate - (1 - np.exp(-0.25))) < 0.05


def test_attention_has_the_gradients_that_torch_finds():
    table = table_of("a", "b", "c").train()
    targets = [torch.ones(1, 4, requires_grad=True) for _ in range(2)]
    weight = table.weight.clone().requires_grad_()
    rows = weight[table.find(keys_of(["a", "c", "a"]))]
    ((rows @ targets[0][0]).softmax(0) @ rows).square().sum().backward()
    table.attend(Lists.of([["a", "c", "a"]]), targets[1], True, 8).square().sum().backward()
    table.step(rate=0.1, scale=1.0, damping=0.5)
    size = (weight.grad.square().mean(1, keepdim=True) + 0.5).sqrt()
    assert torch.allclose(targets[0].grad, targets[1].grad, atol=1e-5)
    assert torch.allclose(table.weight, weight - 0.1 * weight.grad / size, atol=1e-5)

import torch

from watchnext.components.ranking.relevance import Relevance
from watchnext.components.recommender.fallback import trending_model
from watchnext.components.training import relevance
from watchnext.components.training.listwise import ListExamples


def new_head():
    return Relevance(trending_model().facts.shape, sources=0, matches=[])


def examples(queries, slope):
    """Input 0 raises a watch's odds by `slope`, and input 1 does so only during a video."""
    inputs, during = torch.rand(queries, 20, 6), (torch.rand(queries) < 0.5).float()
    odds = slope * inputs[..., 0] + 3 * inputs[..., 1] * during[:, None]
    watched = torch.zeros(queries, 20).scatter(1, odds.softmax(1).multinomial(1), 1.0)
    situation = torch.stack([during * 0 + 1, during * 0, during * 0, during], dim=1)
    return [ListExamples(inputs.half(), situation, watched, watched == 0)]


def effect(head, column, during):
    inputs = torch.zeros(2, 6).index_put((torch.tensor(1), torch.tensor(column)), torch.tensor(1.0))
    low, high = head(inputs, torch.tensor([[1.0, 0, 0, during]] * 2))
    return float(high - low)


def test_the_head_finds_each_situations_weights():
    torch.manual_seed(0)
    relevance.fit(head := new_head(), examples(8_000, slope=2.0))
    assert abs(effect(head, 0, 0) - 2) < 0.3
    assert abs(effect(head, 1, 0)) < 0.4 and abs(effect(head, 1, 1) - 3) < 0.4


def test_fitting_in_two_steps_is_like_fitting_once_unless_the_first_is_forgotten():
    torch.manual_seed(0)
    old, new = examples(4_000, slope=2.0), examples(2_000, slope=0.0)
    once, remembering, forgetting = new_head(), new_head(), new_head()
    relevance.fit(once, old + new)
    for head, memory in ((remembering, 1.0), (forgetting, 0.0)):
        relevance.fit(head, old)
        relevance.fit(head, new, memory)
    assert abs(effect(remembering, 0, 0) - effect(once, 0, 0)) < 0.15
    assert effect(forgetting, 0, 0) < 0.7 < effect(once, 0, 0)

"""Whether a retrain may continue from the champion."""

from watchnext.components.plugins.parts import is_learnt
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.model import Model
from watchnext.components.training.timeline import Timeline
from watchnext.core.settings import Settings
from watchnext.features.log import Log

# These change how a model is used, or how long it trains, and not what its arrays mean.
_FREE = {
    "objectives": {"__all__": {"weight"}},
    "ranker": {"relevance_weight"},
    "training": {"warm_start", "device"},
}


def parent_model(
    champion: Bundle | None, settings: Settings, log: Log, timeline: Timeline, revision: int
) -> Model | str:
    """The champion's latest state from before the gate window, or why the retrain is a full one."""
    if champion is None:
        return "there is no champion"
    if not settings.training.warm_start:
        return "training.warm_start is off"
    if changed := changed_blocks(champion.settings, settings):
        return f"the settings under {', '.join(changed)} changed"
    if champion.manifest.revision != revision:
        return "data was taken out of the lake"
    if (state := champion.state_before(timeline.gate)) is None:
        return "the champion has seen the gate window"
    facts = champion.manifest.states[state]
    if not len(log.between(facts.seen_until, timeline.gate)):
        return "no events are new"
    # Late events and backfills land before `seen_until`, where a warm start would never look.
    if len(log.between(0, facts.seen_until)) > 1.05 * facts.seen_rows:
        return "many events arrived for days that the champion had already trained on"
    if len(log.time) > 1.5 * facts.span:
        return "the log has grown by half since the last full retrain"
    if log.catalog.embedding.shape[1] != facts.shape.embedding_width:
        return "the width of the embedding column changed"
    model = champion.model(state)
    model.settings = settings
    return model


def changed_blocks(before: Settings, after: Settings) -> list[str]:
    old, new = (s.model_dump(exclude=_FREE) for s in (before, after))  # type: ignore[arg-type]
    for dumped, settings in ((old, before), (new, after)):
        dumped["plugins"] = list(filter(is_learnt, settings.plugins))
    blocks = ("objectives", "plugins", "features", "retrieval", "ranker", "training")
    # Order matters too: it is the order of the model's outputs.
    return [
        block
        for block in blocks
        if old[block] != new[block] or list(old[block]) != list(new[block])
    ]

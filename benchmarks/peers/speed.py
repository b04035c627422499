"""The peers' side of benchmarks/speed.py, which starts it with a job's name and arguments."""

import contextlib
import io
import json
import sys
from itertools import islice

import faiss
import numpy as np
import torch
from torch import nn
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.basic.layers import MLP, EmbeddingLayer
from torch_rechub.models.matching import YoutubeDNN
from torch_rechub.models.multi_task import MMOE
from torch_rechub.trainers import MTLTrainer
from torch_rechub.utils.data import DataGenerator

from benchmarks.peers import list_models, lists
from benchmarks.splits import validation_split
from benchmarks.timing import median_seconds

USERS_A_BATCH = 32
TABLES = {"watched": "item", "liked": "item", "context_item": "item", "watchers": "user"}
TABLES |= {"likers": "user", "user_traits": "trait", "context": "trait"}
QUERY = ["watched", "liked", "context_item", "user", "user_traits", "context"]
CONTENT = ["item", "channel", "tag", "trait"]
MEETINGS = [("watched", "video"), ("liked", "video"), ("context_item", "video")]
MEETINGS += [("user", "video"), ("user", "watchers"), ("user", "likers")]


class Ranker(nn.Module):
    """watchnext's default architecture, from torch-rechub's layers. Ids start at 1; 0 pads."""

    def __init__(self, arrays: dict[str, np.ndarray], sizes: dict) -> None:
        super().__init__()
        width, self.features = sizes["width"], []
        for name in [*QUERY, *CONTENT, "watchers", "likers"]:
            rows = sizes["rows"][TABLES.get(name, name)] + 1
            options = {"shared_with": TABLES.get(name), "padding_idx": 0}
            if arrays[name].ndim == 1:
                self.features.append(SparseFeature(name, rows, width, **options))
            else:
                self.features.append(SequenceFeature(name, rows, width, "mean", **options))
        self.embedding = EmbeddingLayer(self.features)
        self.dense = [name for name in arrays if name.endswith("_dense")]
        inputs = sum(arrays[name].shape[1] for name in self.dense) + 15 * width
        self.shared = MLP(inputs, output_layer=False, dims=sizes["shared"])
        self.tasks = ["classification"] * sizes["tasks"]
        self.mmoe = MMOE(
            [DenseFeature("shared", sizes["shared"][-1])],
            self.tasks,
            sizes["experts"],
            {"dims": sizes["expert"]},
            [{"dims": sizes["tower"]}] * sizes["tasks"],
        )

    def forward(self, x: dict[str, torch.Tensor]) -> torch.Tensor:
        names = [feature.name for feature in self.features]
        e = dict(zip(names, self.embedding(x, self.features).unbind(1), strict=True))
        e["video"] = sum(e[name] for name in CONTENT)
        parts = [x[name] for name in self.dense] + [e[a] * e[b] for a, b in MEETINGS]
        parts += [e[name] for name in (*QUERY, "video", "watchers", "likers")]
        return self.mmoe({"shared": self.shared(torch.cat(parts, dim=1))})


def ranker(path: str, sizes: dict) -> dict[str, float]:
    arrays = dict(np.load(path))
    labels, size = arrays.pop("labels"), sizes["batch"]
    model = Ranker(arrays, sizes)
    trainer = MTLTrainer(model, model.tasks, optimizer_params={"lr": 1e-3})
    loader = DataGenerator(arrays, labels).generate_dataloader(
        arrays, labels, arrays, labels, batch_size=size
    )[0]
    cut = list(loader)
    return {
        "a second": len(labels) / median_seconds(lambda: trainer.train_one_epoch(loader)),
        "a second, batches cut beforehand": len(labels)
        / median_seconds(lambda: trainer.train_one_epoch(cut)),
    }


@torch.inference_mode()
def batch(path: str, sizes: dict) -> dict[str, float]:
    """Features come ready-made, and there is one source and no rule."""
    arrays = dict(np.load(path))
    index = faiss.deserialize_index(arrays.pop("index"))
    model, count = Ranker(arrays, sizes).eval(), sizes["candidates"]
    history = SequenceFeature("watched", sizes["rows"]["item"] + 1, index.d, "mean", padding_idx=0)
    towers = YoutubeDNN([history], [], [], {"dims": [*sizes["layers"], index.d]}).eval()
    towers.mode = "user"
    x = {name: torch.from_numpy(values) for name, values in arrays.items()}
    by_user, by_item = [*QUERY, "query_dense"], [*CONTENT, "watchers", "likers", "item_dense"]

    def recommend() -> None:
        for users in torch.arange(len(x["user"])).split(USERS_A_BATCH):
            vectors = towers({"watched": x["watched"][users]})
            found = torch.from_numpy(index.search(vectors.numpy(), count)[1]).clamp_min(0)
            rows = {name: x[name][users.repeat_interleave(count)] for name in by_user}
            rows |= {name: x[name][found.flatten()] for name in by_item}
            rows["pair_dense"] = x["pair_dense"].expand(found.numel(), -1)
            found.gather(1, model(rows).prod(1).view_as(found).topk(10).indices)

    return {"a second": len(x["user"]) / median_seconds(recommend)}


def sasrec(log: str, sizes: dict) -> dict[str, float]:
    """Its best NDCG@10 within the budget of benchmarks.peers.lists, and the time to reach it."""
    split, curve = validation_split(log), []
    popular = next(lists.epochs(list_models.popularity, split, "liked", days=7))[0]
    for recommend, seconds in islice(lists.epochs(list_models.sasrec, split, "liked"), 100):
        curve.append((split.ndcg(lists.unmet_lists(split, recommend, popular)), -seconds))
        if len(curve) - curve.index(max(curve)) > lists.PATIENCE or seconds > lists.SEARCH_SECONDS:
            break
    return {"ndcg": max(curve)[0], "seconds": -max(curve)[1]}


if __name__ == "__main__":
    job = {"ranker": ranker, "batch": batch, "sasrec": sasrec}[sys.argv[1]]
    with contextlib.redirect_stdout(io.StringIO()):
        result = job(sys.argv[2], json.loads(sys.argv[3]))
    print(json.dumps(result))

"""Run by check-install in a copy of docs/example, with version 2 on trial against version 1."""

import csv
import json
import shutil
from pathlib import Path

import httpx

from watchnext.flows.processes import background, free_port

run = json.loads(Path("run.json").read_text())
assert {gate["name"]: gate["outcome"] for gate in run["gates"]}["no_channel_dominates"] == "passed"
assert run["metrics"]["completed.auc.low"] > 0.5
with Path("logs/items.csv").open() as file:
    seconds = {row["item_id"]: float(row["duration_seconds"]) for row in csv.DictReader(file)}

# What is left of the champion and its plug-ins is then only what the Bento holds.
shutil.rmtree("plugins")
shutil.rmtree(".watchnext/models/1")
shutil.rmtree(".watchnext/mlflow")

port, log = free_port(), Path("serve.log")
with (
    background(["bentoml", "serve", run["bento"], f"--port={port}"], port, "/readyz", log),
    httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
):

    def lists(device):
        asks = [
            {"user_id": f"u{n}", "k": 40, "device": device, "explain": True} for n in range(300)
        ]
        return [http.post("/recommend", json=ask).raise_for_status().json() for ask in asks]

    on_phone, on_tv = lists("phone"), lists("tv")

assert not any(reply["degraded"] or len(reply["items"]) != 40 for reply in on_phone + on_tv)
for version in "12":
    phone, tv = (
        [
            video
            for reply in replies
            if reply["model_version"] == version
            for video in reply["items"]
        ]
        for replies in (on_phone, on_tv)
    )
    longest = [max(seconds[video["item_id"]] for video in videos) for videos in (phone, tv)]
    assert longest[0] <= 600 < longest[1], longest
    assert all("completed" in video["predictions"] for video in tv)
    assert any("new_from_liked_channels" in video["sources"] for video in tv)
print("The Bento served both versions with their plug-ins.")

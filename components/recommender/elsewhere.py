"""A recommender's model and items in a form that a Ray worker can answer from, with no store."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from watchnext.components.recommender.api import Recommender
from watchnext.components.recommender.binding import Binding, Progress
from watchnext.components.recommender.bundle import Bundle
from watchnext.core.settings.serving import RuleSettings
from watchnext.features.store import Snapshot


@dataclass
class Portable:
    files: dict[str, bytes]
    rules: RuleSettings
    snapshot: Snapshot
    progress: Progress

    @classmethod
    def of(cls, recommender: Recommender, bundle: Bundle) -> "Portable":
        files = {file.name: file.read_bytes() for file in bundle.folder.iterdir() if file.is_file()}
        binding = recommender.binding
        return cls(files, recommender.settings.serving.rules, binding.snapshot, binding.progress)

    @cached_property
    def binding(self) -> Binding:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files.items():
                Path(folder, name).write_bytes(content)
            model = Bundle.open(Path(folder)).model()
        return Binding(model, self.rules, self.snapshot, None, self.progress)

"""All that the files beside a model say about it: its settings, and what else a config.pbtxt gives."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opserve._models.prompts import Prompts
from opserve._models.settings import ModelSettings

_MAX_LABEL_BYTES = 1 << 26


class Configuration(NamedTuple):
    settings: ModelSettings = ModelSettings()
    folder: Path = Path()  # The files that it names are in this folder.
    triton: Any = None  # This is the `ModelConfig` message of a config.pbtxt that applies to the model.
    warnings: Sequence[str] = ()
    prompts: Prompts = Prompts()  # Only a tokenizer has any.

    @property
    def batch_axes(self) -> tuple[int, ...]:
        """Return the sizes that a config.pbtxt leaves out at the front of every shape."""
        return (-1,) if self.triton is not None and self.triton.max_batch_size > 0 else ()

    @property
    def is_ensemble(self) -> bool:
        return self.triton is not None and self.triton.platform == "ensemble"

    def read_labels(self) -> Mapping[str, list[bytes]]:
        labels = {}
        for output, name in self.settings.labels.items():
            file = self.folder / name
            if not file.is_file() or file.stat().st_size > _MAX_LABEL_BYTES:
                raise ValueError(f"labels names {name!r}, which must be a file of at most {_MAX_LABEL_BYTES} bytes")
            text = file.read_text("utf-8-sig", "surrogateescape")
            labels[output] = text.encode(errors="surrogateescape").splitlines()
        return labels

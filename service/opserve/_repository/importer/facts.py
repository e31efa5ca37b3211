"""Reads a model's task, labels, prompts and length from its Hugging Face configuration files."""

from typing import Any, NamedTuple

from opserve._models.prompts import Prompts
from opserve._models.text_encoder import DEFAULT_LENGTH
from opserve._repository.importer.choices import POOLINGS, TASKS, Choices
from opserve._repository.importer.source import CannotImportError, Source
from opserve._storage.formats.documents import validate

SENTENCE_CONFIG = "config_sentence_transformers.json"
POOLING_FILE = "1_Pooling/config.json"
COUNT_FROM_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")  # Their first two positions are never used.
NO_LIMIT = 1 << 20  # A tokenizer without a limit says 10^30.


class Facts(NamedTuple):
    """What is true of an import, wherever its graph comes from."""

    source: Source
    choices: Choices
    task: str
    config: dict[str, Any]
    prompts: Prompts

    @property
    def labels(self) -> list[str]:
        named = {int(number): label for number, label in (self.config.get("id2label") or {}).items()}
        labels = [str(named.get(at, f"LABEL_{at}")) for at in range(max(named, default=-1) + 1)]
        return [" ".join(label.splitlines()) for label in labels]

    @property
    def is_multi_label(self) -> bool:
        return bool(self.config.get("problem_type") == "multi_label_classification")

    @property
    def normalizes(self) -> bool:
        """Return whether embeddings get unit length: as the flag says, or the model, or else if --pooling is given."""
        if self.choices.normalize is not None:
            return self.choices.normalize
        modules = self.source.modules()
        if modules:
            return modules[-1].kind == "Normalize"
        return self.choices.pooling is not None

    def max_length(self, stated: int | None) -> int:
        """Return where text is cut. `stated` is what the model's library or its tokenizer's settings say."""
        positions = self.config.get("max_position_embeddings") or self.config.get("n_positions") or NO_LIMIT
        if positions < 0:
            positions = NO_LIMIT
        elif self.config.get("model_type") in COUNT_FROM_PADDING:
            positions -= 2
        chosen = self.choices.max_length
        if chosen is not None and chosen > positions:
            raise CannotImportError(f"--max-length is {chosen}, but the model has only {positions} positions")
        limit = chosen or min(stated or NO_LIMIT, positions)
        return int(limit) if limit < NO_LIMIT - 2 else DEFAULT_LENGTH


def _task_of_classifier(config: dict[str, Any]) -> str:
    is_cross_encoder = "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
    if config.get("problem_type") == "regression" and not is_cross_encoder:
        return "regress-text"
    has_one_label = len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
    if has_one_label and config.get("problem_type") != "multi_label_classification":
        return "rerank"
    if is_cross_encoder:
        raise CannotImportError(
            "it is a cross-encoder with several labels, which takes pairs, and no task does that;"
            " to score single texts all the same, give --task classify-text"
        )
    return "classify-text"


def _task_of(source: Source, config: dict[str, Any], pooling: str | None) -> str:
    architectures = config.get("architectures") or [""]
    library_class = source.json(SENTENCE_CONFIG).get("model_type", "SentenceTransformer")
    if library_class == "CrossEncoder" and len(config.get("id2label") or ()) < 2:
        return "rerank"
    if library_class not in ("SentenceTransformer", "CrossEncoder"):
        raise CannotImportError(f"it is a {library_class}, which no task covers; serve it with a pipeline of your own")
    if library_class == "SentenceTransformer" and (source.modules() or POOLING_FILE in source.names):
        return "embed"
    takes_images = "preprocessor_config.json" in source.names
    if pooling:
        return "embed-image" if takes_images else "embed"
    if "ForImageClassification" in architectures[0]:
        return "classify-image"
    if "ForSequenceClassification" in architectures[0]:
        return _task_of_classifier(config)
    if takes_images and architectures[0].endswith(("Model", "ModelWithProjection")):
        return "embed-image"
    found = f"its architecture {architectures[0]} does" if architectures[0] else "the files do"
    raise CannotImportError(f"{found} not say which task it is for; give --task {'|'.join(TASKS)}")


def _prompts_of(source: Source, choices: Choices) -> Prompts:
    config = source.json(SENTENCE_CONFIG)
    prompts = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
    members = {"prompts": prompts | dict(choices.prompts), "default_prompt_name": config.get("default_prompt_name")}
    return validate(Prompts, members, SENTENCE_CONFIG)


def read_facts(source: Source, choices: Choices) -> Facts:
    config = source.json("config.json")
    if "pretrained_cfg" in config:
        raise CannotImportError(
            "it is a timm model, which is not imported; import a transformers model, such as microsoft/resnet-50,"
            " or export it yourself and write a pipeline"
        )
    task = choices.task or _task_of(source, config, choices.pooling)
    flag = choices.flag_without_effect(task)
    if flag:
        raise CannotImportError(f"the task {task} takes no {flag}")
    if task.startswith("classify") and config.get("problem_type") == "regression":
        advice = "give --task regress-text" if task == "classify-text" else "write a pipeline of your own"
        raise CannotImportError(f"its problem_type is regression, so it has no classes; {advice}")
    return Facts(source, choices, task, config, _prompts_of(source, choices))


def needs_pooling(found: str = "the files do not say how tokens are pooled") -> CannotImportError:
    return CannotImportError(f"{found}; give --pooling {'|'.join(POOLINGS)}")

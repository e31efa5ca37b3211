"""Takes a model's graph from its own ONNX file. It refuses whatever it does not know how to reproduce."""

import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import onnx
from onnx.external_data_helper import ExternalDataInfo

from opserve._models.onnx_graph import read_graph
from opserve._models.onnx_weights import external_tensors
from opserve._models.settings import within_folder
from opserve._models.signature import Port
from opserve._repository.importer.choices import EMBEDDING_TASKS, POOLINGS, TEXT_TASKS
from opserve._repository.importer.facts import COUNT_FROM_PADDING, POOLING_FILE, SENTENCE_CONFIG, Facts, needs_pooling
from opserve._repository.importer.graph import EMBEDDING, Graph, ports_of, precision_of
from opserve._repository.importer.image_processors import known_preparation
from opserve._repository.importer.onnx_head import Head, ops_between
from opserve._repository.importer.source import CannotImportError, Module, Source
from opserve._repository.importer.tokenizing import known_tokenizer

_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_COUNT_FROM_ZERO = ("bert", "electra", "gpt2", "llama", "mistral", "qwen2", "qwen3")
_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
_IMAGE_VECTORS = ("image_embeds", "pooler_output")
_AVERAGING = {"ReduceSum", "ReduceMean"}
_NORMALIZING = {"ReduceL2", "LpNormalization"}


def _copy_weights(source: Source, name: str, model: onnx.ModelProto, folder: Path) -> None:
    for location in {within_folder(ExternalDataInfo(tensor).location) for tensor, _ in external_tensors(model)}:
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.file(str(PurePosixPath(name).parent / location)), folder / location)


def _stated_pooling(facts: Facts) -> list[str]:
    module = next((each for each in facts.source.modules() if each.kind == "Pooling"), None)
    config = facts.source.json(module.file("config.json") if module else POOLING_FILE)
    if config.get("include_prompt") is False and any(facts.prompts.prompts.values()):
        raise CannotImportError("its pooling sets include_prompt to false, which only an export reproduces")
    flagged = [name.removeprefix("pooling_mode_") for name, is_set in config.items() if is_set is True]
    named = config.get("pooling_mode") or [name for name in flagged if name != "include_prompt"]
    return [_MODES.get(mode, mode) for mode in ([named] if isinstance(named, str) else named)]


def _pooling(facts: Facts) -> str:
    modes = _stated_pooling(facts)
    if facts.choices.pooling:
        return facts.choices.pooling
    if not modes:
        raise needs_pooling()
    if len(modes) > 1 or modes[0] not in POOLINGS:
        raise CannotImportError(f"its pooling is {' and '.join(modes)}, which only an export reproduces")
    return modes[0]


def _dense_layers(modules: Sequence[Module]) -> Sequence[Module]:
    """Return the modules between the pooling and the normalising, all of which must be Dense."""
    rest = [each for each in modules if each.kind != "Dropout"]
    if rest and rest[-1].kind == "Normalize":
        rest.pop()
    for kind in ("Transformer", "Pooling"):
        if rest and rest[0].kind == kind:
            rest.pop(0)
    for module in rest:
        if module.kind != "Dense":
            raise CannotImportError(f"its module {module.kind} is not known here, at least in that place")
    return rest


def _hidden_states(outputs: Sequence[Port]) -> Port | None:
    fitting = [port for port in outputs if port.shape is None or len(port.shape) == 3]
    chosen = [port for port in fitting if port.name in _HIDDEN_STATES][:1] or fitting
    return chosen[0] if len(chosen) == 1 else None


def _check_own_pooling(model: onnx.ModelProto, facts: Facts, hidden: Port | None) -> bool:
    """Check the flags against a graph that pools by itself, as Optimum's exports do. Return whether to normalise."""
    choices = facts.choices
    _stated_pooling(facts)
    kinds = ops_between(model, [hidden.name], EMBEDDING) if hidden else set()
    if choices.pooling and (not kinds or (choices.pooling == "mean") == kinds.isdisjoint(_AVERAGING)):
        raise CannotImportError(f"its ONNX file pools by itself, and not clearly as --pooling {choices.pooling} says")
    if choices.normalize is False and not (kinds and kinds.isdisjoint(_NORMALIZING)):
        raise CannotImportError("its ONNX file may normalise by itself, which --no-normalize cannot undo")
    return facts.normalizes if facts.source.modules() else bool(choices.normalize)


def _add_embedding(model: onnx.ModelProto, facts: Facts) -> bool:
    """Give the graph the output `EMBEDDING`. Return whether the pipeline must normalise it."""
    _, outputs = ports_of(model)
    by_name = {port.name: port for port in outputs}
    hidden = _hidden_states(outputs)
    if facts.source.json(SENTENCE_CONFIG).get("truncate_dim"):
        raise CannotImportError(f"{SENTENCE_CONFIG} sets truncate_dim, which only an export reproduces")
    if EMBEDDING in by_name:
        return _check_own_pooling(model, facts, hidden)
    head = Head(model)
    if facts.task == "embed-image" and not facts.choices.pooling:
        vectors = next((by_name[name] for name in _IMAGE_VECTORS if name in by_name), None)
        if vectors is None:
            raise needs_pooling(f"its ONNX file gives no {' or '.join(_IMAGE_VECTORS)}")
        head.give(head.as_fp32(vectors.name), vectors.shape[1] if vectors.shape else None)
        return facts.normalizes
    if hidden is None:
        raise CannotImportError(
            f"this task needs an output 'last_hidden_state' of rank 3, but the model gives {', '.join(by_name)};"
            " check --task and --file"
        )
    layers = _dense_layers(facts.source.modules())
    pooled = head.pooled(hidden.name, "attention_mask" if facts.task == "embed" else None, _pooling(facts))
    width = hidden.shape[2] if hidden.shape else None
    for layer in layers:
        pooled, width = head.dense(pooled, facts.source, layer)
    head.give(pooled, width)
    return facts.normalizes


def _first_position(facts: Facts, inputs: Sequence[Port]) -> int:
    model_type = facts.config.get("model_type")
    if model_type in _COUNT_FROM_ZERO or all(port.name != "position_ids" for port in inputs):
        return 0
    if model_type in COUNT_FROM_PADDING:
        return int(facts.config.get("pad_token_id", 1)) + 1
    raise CannotImportError(f"it takes position_ids, and where those of a {model_type!r} start is not known here")


def _check_inputs(name: str, inputs: Sequence[Port], takes_text: bool) -> None:
    names = [port.name for port in inputs]
    if takes_text:
        for each in sorted(set(names) - {"input_ids", "attention_mask", "token_type_ids", "position_ids"}):
            raise CannotImportError(f"the model needs {each!r}, which no tokenizer gives; check --task and --file")
        if "attention_mask" not in names:
            raise CannotImportError(f"{name} takes no attention_mask, so padding would change its answers")
    elif len(inputs) != 1:
        raise CannotImportError(f"a model of images takes one input, not {', '.join(names)}; check --task and --file")
    if any(size != -1 for port in inputs for size in port.shown_shape[: 2 if takes_text else 1]):
        raise CannotImportError(f"{name} takes a fixed batch or length; export it with dynamic axes")


def copy_onnx(facts: Facts, path: Path, preprocessing: Graph | None) -> Graph:
    """Write the graph to `path`. `preprocessing` has the library's own tokenizer or preparation, if that is at hand."""
    source = facts.source
    name = source.onnx_name(facts.choices.file)
    takes_text = facts.task in TEXT_TASKS
    if preprocessing is not None:
        graph = preprocessing
    elif takes_text:
        graph = Graph(path, tokenizer=known_tokenizer(facts))
    else:
        source.file("preprocessor_config.json")  # This raises an error if it is missing, which `json` does not.
        config = source.json("preprocessor_config.json")
        graph = Graph(path, preparation=known_preparation(config, facts.config.get("model_type", "")))
    if facts.task == "rerank" and len(source.modules()) > 1:
        raise CannotImportError(f"its module {source.modules()[1].kind} is not known here, for a reranker")
    file = source.file(name)
    try:
        model = read_graph(file)
    except Exception as error:
        raise CannotImportError(f"{name} is not an ONNX file: {error}") from None
    if facts.choices.precision not in (None, precision_of(model)):
        raise CannotImportError(
            f"{name} is {precision_of(model)}, and only an export can make it {facts.choices.precision}"
        )
    inputs, _ = ports_of(model)
    _check_inputs(name, inputs, takes_text)
    needs_normalizing = facts.task in EMBEDDING_TASKS and _add_embedding(model, facts)
    path.write_bytes(model.SerializeToString())
    _copy_weights(source, name, model, path.parent)
    return graph._replace(needs_normalizing=needs_normalizing, first_position=_first_position(facts, inputs))

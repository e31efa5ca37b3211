"""Reads how an image is prepared for a model, by the rules of transformers' image processors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from opserve._repository.importer.source import CannotImportError

_FILE = "preprocessor_config.json"
_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_CROPS_BELOW = 384  # ConvNeXt's processor stretches images from this size on.
_HALVES = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_CROPPED = {"crop_size": 224, "do_center_crop": True}
# These are the processors' defaults. With `is_square`, a lone size is both sides, and otherwise the short one.
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "is_square": True, "resample": 2, **_HALVES},
    "DeiT": {"size": 256, "is_square": True, "resample": 3, **_CROPPED, **_HALVES},
    "Beit": {"size": 224, "is_square": True, "resample": 3, "crop_size": 224, **_HALVES},
    "Bit": {"size": 224, "resample": 3, **_CROPPED, **_OPENAI},
    "CLIP": {"size": 224, "resample": 3, **_CROPPED, **_OPENAI},
    "Siglip": {"size": {"height": 224, "width": 224}, "resample": 3, **_HALVES},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 224 / 256, **_HALVES},
    "Levit": {"size": 224, "resample": 3, **_CROPPED, **_IMAGENET},
    "MobileNetV1": {"size": 256, "resample": 2, **_CROPPED, **_HALVES},
    "MobileNetV2": {"size": 256, "resample": 2, **_CROPPED, **_HALVES},
}
_BY_MODEL_TYPE = {"resnet": "ConvNext", "regnet": "ConvNext", "swin": "ViT", "dinov2": "Bit"} | {
    name.lower(): name for name in PROCESSORS
}
_READ = {"size", "resample", "crop_size", "do_center_crop", "crop_pct", "do_resize", "do_rescale", "rescale_factor"}
_READ |= {"do_normalize", "image_mean", "image_std"}
_WITHOUT_EFFECT = {"image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb"}
_WITHOUT_EFFECT |= {"do_reduce_labels", "reduce_labels", "_valid_processor_keys", "data_format"}


class Preparation(NamedTuple):
    """An image is scaled to `size`, or its short side to `shortest_edge`. Then its centre is cropped."""

    size: list[int] | None
    shortest_edge: int | None
    crop: list[int] | None
    resample: str
    rescale_factor: float | None
    mean: list[float] | None
    deviation: list[float] | None


def _sides(size: Any) -> list[int]:
    if isinstance(size, Mapping):
        return [size["height"], size["width"]]
    return [size, size] if isinstance(size, int) else list(size)


def _by_channel(values: Any) -> list[float]:
    return [values] if isinstance(values, int | float) else list(values)


def _shortest_edge(settings: Mapping[str, Any]) -> int | None:
    size = settings["size"]
    if isinstance(size, int):
        return None if settings.get("is_square") else size
    if not isinstance(size, Mapping):
        return None
    given = {name: value for name, value in size.items() if value is not None}
    if given.keys() not in ({"shortest_edge"}, {"height", "width"}):
        raise CannotImportError(f"{_FILE} has the size {given}, which needs a pipeline of your own")
    return given.get("shortest_edge")


def preparation_of(processor: str, settings: Mapping[str, Any]) -> Preparation:
    """Read complete settings. A processor without rules of its own here is taken to follow the common ones."""
    if settings.get("resample", 2) not in _FILTERS or not settings.get("do_resize", True):
        raise CannotImportError(
            f"{_FILE} has a filter that is not offered, or no resizing; write a pipeline of your own"
        )
    edge = _shortest_edge(settings)
    size = None if edge else _sides(settings["size"])
    crop = _sides(settings["crop_size"]) if settings.get("do_center_crop") else None
    if processor == "ConvNext" and edge and not crop:
        if edge < _CROPS_BELOW:
            crop = [edge, edge]
            edge = int(edge / settings["crop_pct"])
        else:
            size = [edge, edge]
            edge = None
    elif processor == "ConvNext":
        raise CannotImportError(f"{_FILE} has a size or a crop that ConvNeXt's processor does not usually have")
    elif processor == "Levit" and edge:
        edge = int(256 / 224 * edge)
    if edge and not crop:
        raise CannotImportError(f"{_FILE} crops nothing, so its images differ in size; write a pipeline of your own")
    if size and crop and (crop[0] > size[0] or crop[1] > size[1]):
        raise CannotImportError(f"{_FILE} crops more than the image has; write a pipeline of your own")
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else None
    normalizes = settings.get("do_normalize", True)
    mean = _by_channel(settings["image_mean"]) if normalizes else None
    deviation = _by_channel(settings["image_std"]) if normalizes else None
    return Preparation(size, edge, crop, _FILTERS[settings.get("resample", 2)], factor, mean, deviation)


def processor_name(class_name: str) -> str:
    for ending in ("Fast", "Pil", "ImageProcessor", "FeatureExtractor"):
        class_name = class_name.removesuffix(ending)
    return class_name


def known_preparation(config: Mapping[str, Any], model_type: str) -> Preparation:
    """Read a preprocessor_config.json without its library. Refuse any class or setting that is not known here."""
    named = config.get("image_processor_type") or config.get("feature_extractor_type")
    processor = processor_name(named) if named else _BY_MODEL_TYPE.get(model_type, "")
    if processor not in PROCESSORS:
        raise CannotImportError(
            f"its image processor, {named or 'which it does not name'}, is not one of those known here"
        )
    given = {name: value for name, value in config.items() if value is not None}
    for name in sorted(given.keys() - _READ - _WITHOUT_EFFECT):
        if given[name] is not False:
            raise CannotImportError(f"{_FILE} sets {name}, which is not known here")
    return preparation_of(processor, PROCESSORS[processor] | given)

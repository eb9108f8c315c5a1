"""Find the Hugging Face tokenizers and processors that a task holds, to save them beside its model."""

import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

# Each kind's base class and the file that shows it was saved. A processor comes first, as it holds some of the others.
_KINDS = (
    ("processing_utils", "ProcessorMixin", "processor_config.json"),
    ("tokenization_utils_base", "PreTrainedTokenizerBase", "tokenizer_config.json"),
    ("video_processing_utils", "BaseVideoProcessor", "video_preprocessor_config.json"),
    ("image_processing_base", "ImageProcessingMixin", "preprocessor_config.json"),
    ("feature_extraction_utils", "FeatureExtractionMixin", "preprocessor_config.json"),
)
_LARGEST_CONTAINER = 16


def are_among(files: Collection[str]) -> bool:
    """Whether a folder of these files has a tokenizer or a processor."""
    return "tokenizer.json" in files or any(file in files for _, _, file in _KINDS)


def held_by(task: object, model_name: str | None) -> list[Any]:
    """Return at most one of each kind. Among several, such as a teacher's and a student's, it is the model's own."""
    values = {id(value): value for value in _reachable(task, depth=2)}
    chosen: list[Any] = []
    for module, name, _ in _KINDS:
        # A class that was never imported has no instances.
        kind = getattr(sys.modules.get(f"transformers.{module}"), name, ())
        found = [values.pop(key) for key, value in list(values.items()) if isinstance(value, kind)]
        if len(found) > 1:
            found = [each for each in found if model_name and _name_of(each) == model_name]
        if len(found) == 1:
            chosen += found
            if name == "ProcessorMixin":
                break
    return chosen


def _name_of(preprocessor: Any) -> str | None:
    return getattr(getattr(preprocessor, "tokenizer", preprocessor), "name_or_path", None)


def _reachable(holder: Any, depth: int) -> Iterator[Any]:
    """Yield attributes and items, and theirs, such as a collator's tokenizer. No property is evaluated."""
    if isinstance(holder, Mapping | list | tuple):
        if type(holder) not in (dict, list, tuple) or len(holder) > _LARGEST_CONTAINER:
            return
        values = list(holder.values() if isinstance(holder, Mapping) else holder)
    else:
        values = [each for owner in (holder, *type(holder).__mro__) for each in _attributes(owner)]
    yield from values
    if depth > 1:
        for value in values:
            yield from _reachable(value, depth - 1)


def _attributes(owner: object) -> list[Any]:
    return [value for name, value in getattr(owner, "__dict__", {}).items() if not name.startswith("__")]

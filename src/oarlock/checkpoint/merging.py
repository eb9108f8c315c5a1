"""Merge a peft adapter into its base, a layer at a time. peft does the sums, on a model that is otherwise empty."""

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import extras, transformers_private
from oarlock.checkpoint import adapters, hugging_face
from oarlock.checkpoint.hugging_face import Assets
from oarlock.checkpoint.tensor_files import Spec, read_whole
from oarlock.checkpoint.weights import Weights
from oarlock.errors import BadInput, listing
from oarlock.shards import Region


def merged(stored: Weights, assets: Assets) -> tuple["Merged", Assets]:
    """The tensors and the files of the base model's own folder."""
    if adapters.BASE_CONFIG not in assets.files:
        raise BadInput(
            f"{stored.path} is from an Oarlock that did not keep the base's config; load its adapter's folder "
            "with peft, which can generate from it and merge it"
        )
    extras.require("huggingface", "merging an adapter")
    extras.import_bitsandbytes()
    tensors = Merged(stored, assets)
    files = {
        name: each
        for name, each in assets.files.items()
        if name not in (adapters.CONFIG, adapters.BASE_CONFIG)
    }
    files["config.json"] = tensors.base.config.to_json_string().encode()
    return tensors, Assets(files, hugging_face.WEIGHTS, tensors.keys)


class Merged:
    """The `Tensors` of the base, under its own keys."""

    def __init__(self, stored: Weights, assets: Assets) -> None:
        import peft

        self._stored = stored
        self.base = empty_model(assets.files[adapters.BASE_CONFIG])
        config = peft.PeftConfig.from_peft_type(**json.loads(assets.files[adapters.CONFIG]))
        if config.is_prompt_learning:
            raise BadInput(
                "a tuned prompt is no change of weights, so it cannot be merged; leave out --merge"
            )
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            self._adapted = peft.get_peft_model(empty_model(assets.files[adapters.BASE_CONFIG]), config)
        plain = transformers_private.meta_state(self.base)
        # A trained copy of a module comes after its original, and so takes its place.
        self._sources = {transformers_private.without_peft(key): key for key in self._adapted.state_dict()}
        self._layers = {
            key: f"{name}."
            for name, module in reversed(list(self._adapted.named_modules()))
            if issubclass(type(module), peft.tuners.tuners_utils.BaseTunerLayer)
            for key in (transformers_private.without_peft(f"{name}.{each}") for each in module.state_dict())
            if key in plain
        }
        known = stored.tensors.specs.keys() | stored.aliases.keys()
        if lacking := [key for key in plain if self._sources.get(key) not in known]:
            raise BadInput(
                f"{stored.path} lacks {listing(lacking)}, which its base has; load its adapter with peft"
            )
        self.specs: dict[str, Spec] = {
            key: stored.tensors.specs[self._first(self._sources[key])] for key in plain
        }
        self._untie()
        self.keys = hugging_face.stored_keys(self.base, lambda _: None)

    def _first(self, key: str) -> str:
        return self._stored.aliases.get(key, key)

    def _untie(self) -> None:
        """Untie the head and the embedding, if the adapter has changed either."""
        ties = transformers_private.declared_ties(self.base).items()
        if any(
            self._first(self._sources[key]) != self._first(self._sources[other])
            or self._layers.keys() & {key, other}
            for key, other in ties
        ):
            for config in (self.base.config, self.base.config.get_text_config()):
                config.tie_word_embeddings = False
            self.base = empty_model(self.base.config.to_json_string().encode())

    def read_into(self, key: str, region: Region, local: Tensor) -> None:
        source = self._sources[key]
        if key not in self._layers:
            self._stored.tensors.read_into(self._first(source), region, local)
            return
        prefix = self._layers[key]
        layer: Any = self._adapted.get_submodule(prefix[:-1])
        empty = layer.state_dict()
        values = {
            name: _widened(read_whole(self._stored.tensors, self._first(prefix + name))) for name in empty
        }
        layer.load_state_dict(values, assign=True)
        with torch.no_grad():
            layer.merge()
        local.copy_(region.cut(layer.state_dict()[source.removeprefix(prefix)]))
        layer.load_state_dict(empty, assign=True)
        layer.merged_adapters.clear()


def _widened(tensor: Tensor) -> Tensor:
    """Cast half precision to float32, in which a small update is not lost."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def config_of(content: bytes) -> Any:
    """Parse a config.json. It may be untrusted, so no code or attention kernel that it names is run."""
    import transformers

    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        Path(folder, "config.json").write_bytes(content)
        try:
            return transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, attn_implementation=None
            )
        except (OSError, ValueError) as error:
            raise BadInput(
                f"transformers cannot read this model's config: {str(error).splitlines()[0]}"
            ) from None


def class_of(config: Any) -> Any:
    import transformers

    kind = getattr(transformers, name := (config.architectures or ["?"])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise BadInput(f"{name} is not one of transformers' own models; load the exported folder in Python")
    return kind


def empty_model(content: bytes) -> Any:
    with torch.device("meta"):
        model: nn.Module = class_of(config := config_of(content))(config)
    return model

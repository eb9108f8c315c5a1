"""Work out the classes, the model's input and its preprocessing: from a stored state, the arguments or the data."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from torch.utils.data import Dataset

import oarlock
from oarlock.tasks.images import classes, dali, folders, models, samples, sources
from oarlock.tasks.images import pretrained as libraries


class State(BaseModel):
    """What a run stores with its weights, so that they can be used without the training data or the hub."""

    format: Literal[1] = 1
    classes: list[str]
    model: str
    size: int | None
    stored_shape: samples.Shape | None
    pretrained: libraries.Description | None


class Preprocessed:
    """The base of `Images` that prepares its data. Each part is lazy, since a subclass may replace the data."""

    # Of the class too, for a subclass that does not call the constructor.
    _state: State | None = None
    _root: Path | None
    _dataset: str | None
    _given_classes: list[str] | None
    _model: str
    _is_published: bool
    _size: int | None
    _augment: bool | None
    _loader: str
    _randaugment: int | None

    def preprocessing_state(self) -> dict[str, Any] | None:
        if not (self._state or "_source" in vars(self) or "_classes" in vars(self)):
            return None  # a subclass with its own model and data
        state = State(
            classes=self._classes,
            model=self._model,
            size=self._size,
            stored_shape=self._stored_shape,
            pretrained=self._description,
        )
        return state.model_dump(mode="json")

    def _restore(self, state: Mapping[str, Any]) -> State:
        """Use a stored state in place of what the data would give, and return it parsed."""
        try:
            self._state = stored = State.model_validate(state)
        except ValidationError:
            raise oarlock.BadInput(
                "the weights were not stored by this version's images task; name the task that trained them, "
                "or upgrade Oarlock"
            ) from None
        for name in ("_classes", "_source", "_description", "_published", "_preprocessing"):
            vars(self).pop(name, None)
        if self._given_classes:
            classes.check_given(stored.classes, self._given_classes)
        if self._is_stored_model:
            self._size = self._size or stored.size
        return stored

    def _prepared(self, found: folders.Index | sources.Arrays, is_training: bool) -> Dataset[Any]:
        """Make the dataset that decodes, augments and normalises these images."""
        augment = is_training and self._augment is not False
        randaugment = self._randaugment if is_training else None
        if isinstance(found, folders.Index):
            if self._loader == "dali":
                return dali.DaliImages(found, self._shape[1], augment)
            return samples.FolderImages(found, self._preprocessing, augment, randaugment)
        augment &= isinstance(self._source, sources.Cifar10)
        images: Dataset[Any]
        if self._published:
            images = samples.ArrayPictures(
                found.images, found.labels, self._preprocessing, augment, randaugment
            )
        else:
            images = samples.from_arrays(found.images, found.labels, self._shape, augment, randaugment)
        if found.file:
            vars(images)["describe"] = partial(_same_file, found.file)
        return images

    @cached_property
    def _source(self) -> sources.Source:
        if self._state:
            source = sources.for_trained_model(self._dataset, self._root, self._state.classes)
        elif self._dataset:
            source = sources.by_name(self._dataset, self._root, self._given_classes)
        else:
            assert self._root is not None
            source = sources.in_folder(self._root, self._given_classes)
        if self._augment and isinstance(source, sources.IdxFiles | sources.NamedIdx):
            raise oarlock.BadInput(
                "augment=true is for class folders and CIFAR-10, not IDX files; leave it out"
            )
        if self._loader == "dali" and not isinstance(source, sources.ClassFolders):
            raise no_files_to_decode("IDX files")
        return source

    @cached_property
    def _classes(self) -> list[str]:
        return self._state.classes if self._state else self._given_classes or self._source.names

    @property
    def _class_names(self) -> list[str] | None:
        """The class names to store with the weights. None for a subclass that never opens the source."""
        source = vars(self).get("_source")
        return source.names if isinstance(source, sources.ClassFolders) else vars(self).get("_given_classes")

    @property
    def _is_stored_model(self) -> bool:
        """Whether the state is of this model. It ignores case, as a missing folder's name is lower-cased."""
        return bool(self._state and self._state.model.lower() == self._model.lower())

    @cached_property
    def _description(self) -> libraries.Description | None:
        if self._state and self._is_stored_model:
            return self._state.pretrained
        return libraries.describe(self._model) if self._is_published else None

    @cached_property
    def _published(self) -> libraries.Pretrained | None:
        return (
            libraries.from_description(self._model, self._description, self._size)
            if self._description
            else None
        )

    @cached_property
    def _preprocessing(self) -> samples.Preprocessing:
        """The transforms for image files, and for all data of a pretrained model."""
        if self._published:
            return self._published.preprocessing()
        if self._stored_shape:
            return samples.as_for_arrays(self._stored_shape, self._shape)
        return samples.as_for_imagenet(self._shape[1])

    @property
    def _stored_shape(self) -> samples.Shape | None:
        if self._state:
            return self._state.stored_shape
        return self._source.stored_shape if self._root or self._dataset else None

    @property
    def _shape(self) -> samples.Shape:
        """The (channels, height, width) of the input of a model that has no preprocessing of its own."""
        usual = models.usual_size(self._model)
        channels, height, width = self._stored_shape or (3, usual, usual)
        own = self._model in models.OWN
        side = self._size or models.fitting_size(self._model, max(height, width))
        if own and self._size is None and min(height, width) >= models.fitting_size(self._model, 1):
            return channels, height, width
        # Grey is repeated three times for torchvision, so that the weights load into its stock models.
        return channels if own else 3, side, side


def no_files_to_decode(data: str) -> oarlock.BadInput:
    return oarlock.BadInput(f"loader=dali decodes the images in class folders, not {data}; leave it out")


def _same_file(path: Path, position: int) -> str:
    return str(path)

"""What a checkpoint holds about the training data: its size, and how far each stream has been read."""

from contextlib import suppress

from oarlock.checkpoint import values
from oarlock.checkpoint.folder import Checkpoint
from oarlock.checkpoint.save import Snapshot
from oarlock.data.stream import Bookmark, StreamLoader
from oarlock.errors import BadInput
from oarlock.parallel.mesh import Mesh
from oarlock.training.loaders import Loaders
from oarlock.training.resolved_config import ResolvedConfig
from oarlock.training.state import Stateful, TrainState


class DataState(Stateful):
    """Saves the training data's size, to notice a change on resume. The position in the data is in `TrainState`."""

    def __init__(self, loaders: Loaders, config: ResolvedConfig, state: TrainState, mesh: Mesh) -> None:
        self._loaders, self._config, self._state, self._say = loaders, config, state, mesh.world.say
        self._group = mesh.data

    def save(self, snapshot: Snapshot) -> None:
        snapshot.training.update(
            train_samples=self._loaders.train_samples, train_streams=self._loaders.train_streams
        )
        snapshot.training["order"] = 1 if self._loaders.always_array else 2
        if isinstance(self._loaders.of("train"), StreamLoader):
            mine = None
            with suppress(BadInput):  # a state that only pickle could store
                mine = (
                    values.encode(tuple(self._loaders.bookmark_at(self._state) or ()), "a stream")
                    if self._loaders.bookmarks
                    else None
                )
            everyones = self._group.all_gather_json(mine)[: self._loaders.train_streams]
            snapshot.training["bookmarks"] = everyones

    def check(self, checkpoint: Checkpoint) -> None:
        streams, before = self._loaders.train_streams, checkpoint.training["train_streams"]
        if checkpoint.training["progress"]["steps_in_epoch"] and streams != before:
            raise BadInput(
                f"{checkpoint.path} stopped inside {before} streams, one for each rank, which {streams} "
                f"cannot take over; resume on {before} ranks, or from the end of an epoch"
            )

    def load(self, checkpoint: Checkpoint) -> None:
        loaders, state, before = self._loaders, self._state, checkpoint.training
        resized = (
            loaders.train_samples != before["train_samples"]
            and loaders.train_streams == before["train_streams"]
        )
        if resized:
            self._say(
                f"the training data had {before['train_samples']} samples at the checkpoint and has "
                f"{loaders.train_samples} now, so this epoch continues in another order"
            )
        loaders.always_array = before.get("order", 1) == 1
        loaders.bookmarks.clear()
        if len(bookmarks := before.get("bookmarks", [])) == loaders.train_streams:
            fields = values.decode(bookmarks[self._group.rank % len(bookmarks)])
            loaders.bookmarks.extend([Bookmark(*fields)] if fields and fields[-1] else [])
        loaders.rebatch(self._config.resolved.batch_size, self._config.resolved.micro_batch_size)
        if resized and (per_epoch := loaders.steps_per_epoch):
            state.steps_over = (
                state.steps - state.epochs_done * per_epoch - min(state.steps_in_epoch, per_epoch)
            )

"""Call the Hugging Face libraries on every rank at once, without their noise or their tracebacks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from huggingface_hub import utils as hub
from transformers.utils import logging

import oarlock


@contextmanager
def quiet() -> Iterator[None]:
    """No progress bars or advice. The user's own choices come back afterwards."""
    with ExitStack() as undo:
        for library in (logging, hub.logging):
            undo.callback(library.set_verbosity, library.get_verbosity())
            library.set_verbosity_error()
        if logging.is_progress_bar_enabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            if not hub.are_progress_bars_disabled():
                undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        # Each rank would start a thread for every core, and warn when it forks loader workers.
        if "TOKENIZERS_PARALLELISM" not in os.environ:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            undo.callback(os.environ.pop, "TOKENIZERS_PARALLELISM")
        yield


@contextmanager
def refusing(what: str, fix: str) -> Iterator[None]:
    """Run quietly, and turn a failure into one line. A bad file can raise any type, even bare Exception."""
    try:
        with quiet():
            yield
    except (oarlock.BadInput, MemoryError):
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        raise oarlock.BadInput(f"{what} ({lines[0].split('. ')[0].rstrip('.: ')}); {fix}") from error

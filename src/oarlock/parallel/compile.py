"""torch.compile, one top-level module at a time.

Equal blocks share one graph, so compiling takes no longer for a deeper model. What must run between blocks stays
outside the graphs: FSDP's gathers, the gradient buckets, the pipeline's stubs, recomputation and the dropout seeds.
The collectives of tensor parallelism are inside.
The first micro-batch runs eagerly, for the checks. Compiled code therefore uses torch's own random kernels, and
draws the masks that eager code would: otherwise a resume would change the result.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from oarlock import torch_private, transformers_private
from oarlock.errors import BadInput, TrainingFailed
from oarlock.parallel import seeded_graph
from oarlock.parallel.rng import ModuleSeeds
from oarlock.parallel.spec import has_cache, switch_off_caches
from oarlock.parallel.tensor.rng import leaving_markers, with_switches
from oarlock.parallel.wrapping import Forward, wrap_forward

BACKEND = "inductor"
_DYNAMO_OPTIONS = {
    # With these two shortcuts, a block would take another's graph although its hooks or attributes differ.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    # Dynamo would replace NumPy's generator by torch's.
    "trace_numpy": False,
}
# Backward runs outside autocast. Traced inside it, a float32 router's gradients would be computed in half precision.
_AUTOGRAD_OPTIONS = {"backward_pass_autocast": "off"}
_GRAPHS_PER_MODULE = 8
# Selective recomputation keeps this share of the activations that the fastest graph would keep.
_SELECTIVE_BUDGET = 0.5
_numbers = itertools.count()


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _entry_point() -> Callable[..., Any]:
    """Return a new copy of `_call`. Dynamo caches graphs, and learns which sizes vary, per code object."""
    return FunctionType(_call.__code__.replace(co_name=f"compiled_{next(_numbers)}"), globals())


def _backend(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        # Inductor has been seen to read garbage in place of such a value.
        if seeded_graph.uses_python_generator(graph):
            return graph.forward
        return with_switches(compile_graph, graph, inputs)

    return backend


@dataclass(frozen=True)
class CompileOptions:
    in_one_graph: bool
    """Compile the whole model as one graph. Possible only if nothing needs to run between the layers."""
    recomputes: bool
    """Blocks run again in the backward pass."""
    selective: bool
    """The compiler chooses what a graph recomputes."""
    cuda_graphs: bool
    async_tp: bool = False
    """Inductor overlaps the collectives of sequence parallelism with their matrix products."""


class Compiler:
    """Wraps a model's modules. Each is compiled at its first call after the first micro-batch."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Collection[str],
        top_level: Sequence[str],
        rng: ModuleSeeds,
        options: CompileOptions,
        say: Callable[[str], None],
    ) -> None:
        """`top_level` is the modules to compile, which is [""] for a model that has none."""
        if BACKEND == "inductor" and rng.device.type == "cpu" and not torch_private.has_cpp_compiler():
            raise BadInput(
                "--compile needs a C++ compiler; install g++, name one in CXX, or leave out --compile"
            )
        self._rng, self._options, self._say = rng, options, say
        self._hugging_face_models = transformers_private.models_in(model)
        self.enabled: bool | None = False
        """None compiles the calls that record gradients: those of a user's own loop, but not `generate()`."""
        self._is_off = False
        self._caches_passed: set[bool] = set()
        self.in_one_graph = options.in_one_graph and "" not in top_level
        # A block must be recomputed by the graph that ran it, even if a later shape has made a more general one.
        self._dynamic = True if not torch_private.prefer_oldest_graph() and options.recomputes else None
        kinds = defaultdict(list)
        for name in top_level:
            module = model.get_submodule(name)
            # A lookup has nothing to fuse with, and may have sparse gradients.
            if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
                shapes = tuple(tuple(each.shape) for each in module.parameters())
                kinds[type(module), shapes, bool(blocks) and name not in blocks].append(module)
        for (*_, is_optional), modules in kinds.items():
            graph = self._compiled(len(modules), is_optional)
            for module in modules:
                wrap_forward(module, partial(self._wrap, graph))
        self.end_step()
        rng.in_graphs = "break"
        if self.in_one_graph:
            torch.compiler.allow_in_graph(seeded_graph.marker)
            wrap_forward(model, self._wrap_model)

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the task's loss function, compiled from the second micro-batch on."""
        return self._wrap(self._compiled(1, is_optional=True), function)

    def _compiled(self, modules: int, is_optional: bool, whole_model: bool = False) -> Callable[..., Any]:
        """Return a compiled `_call` whose graphs `modules` equal modules share.

        With `is_optional`, for code outside the blocks, a compiler failure gives torch's warning and eager execution.
        """
        async_tp = self._options.async_tp and not is_optional
        backend = _backend(torch_private.compiler_backend(BACKEND, self._options.cuda_graphs, async_tp))
        if self._options.selective and not is_optional:
            backend = partial(self._selective, backend)
        compiled = torch.compile(
            _entry_point(),
            backend=self._backend_with_seeds(backend) if whole_model else backend,
            dynamic=self._dynamic,
            fullgraph=whole_model,
        )
        dynamo = {
            **_DYNAMO_OPTIONS,
            "recompile_limit": _GRAPHS_PER_MODULE * modules,
            "suppress_errors": is_optional,
        }
        return partial(torch_private.compiler_options(dynamo, _AUTOGRAD_OPTIONS), compiled)

    def _selective(self, backend: Callable[..., Any], graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if not (torch.is_grad_enabled() and seeded_graph.drawing_nodes(graph)):
            with_budget = torch_private.compiler_options({}, {"activation_memory_budget": _SELECTIVE_BUDGET})
            return with_budget(backend, graph, inputs)
        # Under a budget the compiler would draw again in the backward pass, and get other masks.
        self._say("compiled blocks with dropout are recomputed in full, not selectively")
        return partial(checkpoint, backend(graph, inputs), use_reentrant=False)

    def _backend_with_seeds(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        def compile_part(part: Callable[..., Any]) -> Callable[..., Any]:
            return self._wrap(self._compiled(1, is_optional=False), part)

        return lambda graph, inputs: seeded_graph.compile_with_seeds(
            graph, inputs, self._rng.seed_in_turn, backend, compile_part
        )

    def end_step(self) -> None:
        if self._options.cuda_graphs:
            # Left to guess, torch would reuse the memory of one micro-batch's gradients for the next.
            torch.compiler.cudagraph_mark_step_begin()

    def is_on(self) -> bool:
        if torch.compiler.is_compiling() or self._is_off:
            return False
        return torch.is_grad_enabled() if self.enabled is None else self.enabled

    def _wrap(self, graph: Callable[..., Any], forward: Forward) -> Forward:
        def run(*args: Any, **kwargs: Any) -> Any:
            if not self.is_on():
                return forward(*args, **kwargs)
            try:
                with leaving_markers():
                    return graph(forward, *args, **kwargs)
            except torch_private.compiler_errors()[1] as error:
                cause = str(error).strip().partition("\n\n")[0]
                what = type(args[0]).__name__ if isinstance(args[0], nn.Module) else "the model"
                raise TrainingFailed(
                    f"torch.compile failed on {what}: {cause}; fix that or leave out --compile, and add --resume"
                ) from error

        return run

    def _wrap_model(self, forward: Forward) -> Forward:
        graph = self._compiled(1, is_optional=False, whole_model=True)

        def run(*args: Any, **kwargs: Any) -> Any:
            if self.is_on() and self.in_one_graph:
                self._rng.in_graphs = "mark"
                try:
                    return graph(forward, *args, **kwargs)
                except (torch_private.compiler_errors()[0], torch_private.recompile_limit_error()):
                    # Nothing has run yet. From now on each layer has its own graph, with the seeds in between.
                    self.in_one_graph = False
                finally:
                    self._rng.in_graphs = "break"
            return forward(*args, **kwargs)

        return run

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch an eager pass for key-value caches and double backward, which change how later passes compile."""

        def note_cache(_: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
            self._caches_passed.add(has_cache(kwargs))

        with ExitStack() as hooks:
            for module in self._hugging_face_models:
                hooks.enter_context(module.register_forward_pre_hook(note_cache, with_kwargs=True))
            with _FindSecondOrder() as watch:
                yield
        if watch.found:
            self.switch_off("the task differentiates a gradient, which torch.compile cannot")

    def switch_off(self, reason: str) -> None:
        if not self._is_off:
            self._is_off = True
            self._say(f"--compile is off: {reason}")

    @contextmanager
    def without_caches(self) -> Iterator[None]:
        """Turn off unread key-value caches during a compiled pass; they would give each layer its own graph."""
        configs = switch_off_caches(self._hugging_face_models) if self._caches_passed == {False} else []
        try:
            yield
        finally:
            for config in configs:
                config.use_cache = True


class _FindSecondOrder(TorchFunctionMode):
    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= function is torch.autograd.grad and bool(kwargs.get("create_graph"))
        return function(*args, **kwargs or {})

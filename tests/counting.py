"""Count on CPU ranks what a GPU would pay for: graphs, bytes, and the dtypes of matrix products."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import torch._dynamo
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from oarlock.parallel import compile as compiling

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm", "convolution"}


class Graphs:
    """The graphs that torch.compile has made, each as its functions' names, and how often each has run."""

    def __init__(self, backend):
        self.functions, self.calls, self._backend = [], Counter(), torch._dynamo.lookup_backend(backend)

    def __call__(self, graph, inputs):
        number, compiled = len(self.functions), self._backend(graph, inputs)
        self.functions.append([getattr(node.target, "__name__", "") for node in graph.graph.nodes])

        def run(*args):
            self.calls[number] += 1
            return compiled(*args)

        return run

    def runs_with(self, function):
        """How often each graph that calls this function has run."""
        return [self.calls[number] for number, names in enumerate(self.functions) if function in names]

    @property
    def breaks(self):
        return sum(torch._dynamo.utils.counters["graph_break"].values())


@contextmanager
def graphs(backend="aot_eager"):
    """`aot_eager` traces and partitions as Inductor does, and generates no code."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with mock.patch.object(compiling, "BACKEND", made := Graphs(backend)):
        yield made


class Products(TorchDispatchMode):
    """Counts the matrix products of forward and backward passes, by operation and dtype."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if (name := operation.overloadpacket.__name__) in _PRODUCTS:
            self.counts[name, str(args[0].dtype).removeprefix("torch.")] += 1
        return operation(*args, **kwargs or {})


@contextmanager
def saved_for_backward():
    """Yields a list of the storages that autograd is given to keep."""
    storages = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        storages[storage._cdata] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield storages.values()


@contextmanager
def fsdp_bytes():
    """Yields the bytes of the unsharded tensors that FSDP gathers and reduces, by dtype."""
    from oarlock.parallel.fsdp import _AllGather, _ReduceScatter

    counts = Counter()

    def counted(collective, kind, argument):
        call = collective.__call__

        def count(self, **kwargs):
            counts[kind, str(kwargs[argument].dtype).removeprefix("torch.")] += kwargs[argument].nbytes
            return call(self, **kwargs)

        return mock.patch.object(collective, "__call__", count)

    with counted(_AllGather, "gathered", "output_tensor"), counted(_ReduceScatter, "reduced", "input_tensor"):
        yield counts


class Largest(TorchDispatchMode):
    """The most values in any new tensor that `counts`."""

    def __init__(self, counts):
        super().__init__()
        self._counts, self.numel = counts, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not (operation.is_view or result.is_meta)
        if is_new and result.ndim and self._counts(result):
            self.numel = max(self.numel, result.numel())
        return result


class HostReads(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (name := function.__name__) in ("item", "tolist", "__bool__", "__float__", "__int__", "numpy"):
            self.names.append(name)
        return function(*args, **kwargs or {})


class Operations(TorchDispatchMode):
    """Counts the operations that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "aten" and not operation.is_view:
            self.counts[operation.overloadpacket.__name__] += 1
        return operation(*args, **kwargs or {})


class Live(TorchDispatchMode):
    """Follows the memory that operations allocate, whoever keeps it."""

    def __init__(self):
        super().__init__()
        self._made = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, torch.Tensor) and not operation.is_view:
                self._made[StorageWeakRef(each.untyped_storage())] = each.untyped_storage().nbytes()
        return result

    def bytes(self):
        return sum(size for storage, size in self._made.items() if not storage.expired())

"""A stand-in for CUDA graphs on a CPU. It replays torch's operations on the very tensors that they had."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nbfinetune.inference import graphs, slots

aten = torch.ops.aten
# On a GPU these would wait for it, or copy from the host.
WAITS = aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.equal, aten.lift_fresh


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        is_scalar = function.overloadpacket is aten.lift_fresh and not args[0].ndim
        assert is_scalar or function.overloadpacket not in WAITS, f"a graph cannot hold {function}"
        kwargs, wanted = kwargs or {}, function._schema.arguments
        given = dict(zip((each.name for each in wanted), args, strict=False)) | kwargs
        written = [given[each.name] for each in wanted if each.alias_info and each.alias_info.is_write]
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        self.calls.append((function, args, kwargs, result := function(*args, **kwargs)))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for place, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if place is not None and place.data_ptr() != new.data_ptr():
                    place.copy_(new)


def use_graphs(monkeypatch):
    """Returns a list that gets an item for each graph. With a GPU they are real."""
    made, really_record = [], graphs._recorded

    def record(run):
        made.append(run)
        if torch.cuda.is_available():
            return really_record(run)
        with Recording() as recording:
            result = run()
        for tensor, before in reversed(recording.overwritten):
            tensor.copy_(before)
        result.fill_(torch.nan)
        return recording.replay, result

    monkeypatch.setattr(graphs, "_recorded", record)
    monkeypatch.setattr(slots, "uses_graphs", lambda _: True)
    if not torch.cuda.is_available():
        monkeypatch.setattr(graphs, "_watched", lambda run: (run(), False))
    return made

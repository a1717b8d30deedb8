"""A warm call from a compiled graph. A model makes several for each layer, and the GPU must not wait for them."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from postlude._call import Call
from postlude._specialisation import Specialisation


class Shortcut:
    """Repeats a call on other tensors of the same layouts. Its results are fresh, so nothing can overlap them."""

    def __init__(self, found: Specialisation, call: Call, places: Mapping[int, int]) -> None:
        self._found = found
        self._allocators = [
            functools.partial(torch.empty_strided, tuple(x.shape), x.stride(), dtype=x.dtype, device=x.device)
            for x in call.outputs
        ]
        # A kernel's arguments are picked from the tensors' addresses, the results', and then the first call's.
        self._first_args = found.with_constants(call.kernel_args, len(call.outputs))
        self._order = list(range(len(places), len(places) + len(self._first_args)))
        inputs = len(call.kernel_args) - len(call.outputs)
        for at, leaf in enumerate(call.leaves or ()):
            if leaf.is_array:
                self._order[at + len(found.symbolic.constants) * (at >= inputs)] = places[id(leaf.value)]

    @classmethod
    def of(cls, found: Specialisation, call: Call, tensors: Sequence[Tensor]) -> "Shortcut | None":
        """None unless the kernels read these very tensors, and not casts, copies or values of them."""
        places = {id(x): place for place, x in enumerate([*tensors, *call.outputs])}
        is_direct = {id(leaf.value) for leaf in call.leaves or () if leaf.is_array} == set(places)
        return cls(found, call, places) if is_direct else None

    def __call__(self, addresses: Sequence[int]) -> list[Tensor]:
        results = [allocate() for allocate in self._allocators]
        choices = [*addresses, *map(Tensor.data_ptr, results), *self._first_args]
        self._found.launch([choices[place] for place in self._order])
        return results

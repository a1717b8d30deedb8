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
        # Words are picked from the tensors' addresses, the results', and then those of the first call.
        self._first_words = [*call.words, *found.constant_words]
        unchanged = range(len(places), len(places) + len(self._first_words))
        order = [places[id(x.value)] if x.is_array else unchanged[at] for at, x in enumerate(call.leaves or ())]
        self._order = found.in_kernel_order(order, unchanged[len(order) :], len(call.outputs))

    @classmethod
    def of(cls, found: Specialisation, call: Call, tensors: Sequence[Tensor]) -> "Shortcut | None":
        """None unless the kernels read these very tensors, and not casts, copies or values of them."""
        places = {id(x): place for place, x in enumerate([*tensors, *call.outputs])}
        is_direct = {id(leaf.value) for leaf in call.leaves or () if leaf.is_array} == set(places)
        return cls(found, call, places) if is_direct else None

    def __call__(self, addresses: Sequence[int]) -> list[Tensor]:
        results = [allocate() for allocate in self._allocators]
        words = [*addresses, *map(Tensor.data_ptr, results), *self._first_words]
        self._found.launch([words[place] for place in self._order])
        return results

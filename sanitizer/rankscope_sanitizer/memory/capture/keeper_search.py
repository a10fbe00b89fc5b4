"""Works out what keeps the blocks of the growing stacks alive."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from rankscope_sanitizer.memory.capture.cycles import Unnamed
from rankscope_sanitizer.memory.capture.references import References, Root
from rankscope_sanitizer.memory.capture.storages import GraphWalk, is_plain_tensor, node_of
from rankscope_sanitizer.memory.notes import Keeper, Keeping

_MOST_KEEPERS = 3
_LEAST_SHARE = 0.2
_LEAST_DATA_BYTES = 256
_MOST_CYCLE_SEARCHES = 200


Holdings = dict[str, tuple[int, int]]
"""The bytes and objects that each path holds."""


class KeeperSearch:
    def __init__(self, is_growing: Callable[[int], bool]) -> None:
        """`is_growing` tells by its address whether a growing stack allocated a block."""
        self._torch: Any = sys.modules["torch"]
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._is_growing = is_growing
        self._references = References()
        self._blocks: set[int] = set()
        self._graph = GraphWalk()
        self._graph_paths: dict[int, str] = {}
        """By the id of a node, the variable whose graph it is in."""
        self._amounts: dict[tuple[Keeping, str], tuple[int, int]] = {}
        self._explained = 0

    def run(
        self, tensor_bytes: int, outside_bytes: int, turns: int, earlier: Holdings
    ) -> list[Keeper]:
        """Looks only as far as it must to explain most of `tensor_bytes`.

        What a path held `earlier` is no part of the growth outside tensors.
        """
        with self._torch._C.DisableTorchFunction():
            self._visit(self._references.from_user_code(), with_data=outside_bytes > 0)
            if self._explained < tensor_bytes / 2:
                self._visit(self._references.from_libraries(), with_data=False)
            if self._explained < tensor_bytes / 2:
                self._visit_unnamed()
        if self._explained < tensor_bytes / 2:
            self._add(Keeping.NATIVE, "", tensor_bytes - self._explained)
        keepers = [Keeper(*key, *amounts) for key, amounts in self._amounts.items()]
        notable = [
            keeper
            for keeper in sorted(keepers, key=lambda keeper: (-keeper.bytes, -keeper.objects))
            if _is_notable(keeper, tensor_bytes, outside_bytes, turns, earlier)
        ]
        return [
            keeper
            for how in Keeping
            for keeper in [keeper for keeper in notable if keeper.how is how][:_MOST_KEEPERS]
        ]

    def holdings(self, *first: Root) -> Holdings:
        with self._torch._C.DisableTorchFunction():
            self._visit(self._references.from_user_code(*first), with_data=True)
        holdings: Holdings = {}
        for (_, path), amounts in self._amounts.items():
            holdings[path] = max(amounts, holdings.get(path, amounts))
        return holdings

    def _visit(self, objects: Iterable[object], *, with_data: bool) -> None:
        for value in objects:
            if is_plain_tensor(value):
                direct, saved, nodes = self._weigh(value)
                path = self._references.path(value) if direct or nodes else ""
                self._add(Keeping.DIRECT, path, direct)
                self._add(Keeping.GRAPH, path, saved)
                self._add(Keeping.NODES, path, 0, nodes)
                new_nodes = itertools.islice(reversed(self._graph.nodes), nodes)
                self._graph_paths.update(dict.fromkeys(new_nodes, path))
            if with_data and (size := self._bytes_outside_tensors(value)) >= _LEAST_DATA_BYTES:
                self._add(Keeping.DATA, self._references.path(value), size)

    def _bytes_outside_tensors(self, value: Any) -> int:
        if is_plain_tensor(value):
            with contextlib.suppress(RuntimeError):
                storage = value.untyped_storage()
                is_borrowed = value.is_cpu and not storage.resizable()  # as by `from_numpy`
                return self._once(storage.data_ptr(), storage.nbytes()) if is_borrowed else 0
        if type(value) is self._array:
            whole = value.base if type(value.base) is self._array else value
            return self._once(id(whole), sys.getsizeof(whole))
        if type(value) is list and value and type(value[0]) in (int, float):
            return sys.getsizeof(value) + len(value) * sys.getsizeof(value[0])
        return (
            sys.getsizeof(value) if type(value) in (bytes, bytearray, str, list, dict, set) else 0
        )

    def _once(self, address: int, size: int) -> int:
        is_new = address not in self._blocks
        self._blocks.add(address)
        return size if is_new else 0

    def _visit_unnamed(self) -> None:
        unnamed = Unnamed(self._references.seen)
        cycle, searches = None, 0
        for value in filter(is_plain_tensor, unnamed.objects.values()):
            # An older torch does not show what a node has saved, but a result leads to its node.
            if path := self._graph_paths.get(id(node_of(value))):
                self._add(Keeping.GRAPH, path, self._claim(value))
                continue
            explained = self._explained
            direct, saved, _ = self._weigh(value)
            if direct + saved and (searches := searches + 1) <= _MOST_CYCLE_SEARCHES:
                cycle = unnamed.cycle_above(value)
            if cycle:
                self._add(Keeping.CYCLE, cycle, direct + saved)
            else:
                self._explained = explained

    def _add(self, how: Keeping, path: str, size: int, objects: int | None = None) -> None:
        if size or objects:
            total, count = self._amounts.get((how, path), (0, 0))
            self._amounts[how, path] = total + size, count + (objects or 1)

    def _weigh(self, tensor: Any) -> tuple[int, int, int]:
        """Its growing bytes, those of its graph, and the graph's nodes. Each counts only once."""
        direct, saved, nodes = self._claim(tensor), 0, 0
        for node in self._graph.new_nodes([tensor]):
            saved += sum(map(self._claim, filter(is_plain_tensor, self._graph.saved_by(node))))
            nodes += 1
        return direct, saved, nodes

    def _claim(self, tensor: Any) -> int:
        try:
            storage = tensor.untyped_storage()
            address: int = storage.data_ptr()
        except RuntimeError:  # sparse tensors have no storage
            return 0
        if address in self._blocks or not self._is_growing(address):
            return 0
        self._blocks.add(address)
        size: int = storage.nbytes()
        self._explained += size
        return size


def _is_notable(
    keeper: Keeper, tensor_bytes: int, outside_bytes: int, turns: int, earlier: Holdings
) -> bool:
    if keeper.how is Keeping.NODES:
        # One step's graph can be large too, but hardly with so many nodes for the growth.
        return outside_bytes > 0 and keeper.objects >= max(turns, outside_bytes >> 15)
    if keeper.how is Keeping.DATA:
        # Half of the growth may have come before the earlier search.
        gain = keeper.bytes - earlier.get(keeper.path, (0, 0))[0]
        return gain >= _LEAST_SHARE * outside_bytes / 2 > 0
    return keeper.bytes >= _LEAST_SHARE * tensor_bytes > 0

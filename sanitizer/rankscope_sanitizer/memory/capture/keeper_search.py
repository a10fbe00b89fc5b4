"""Works out what keeps the blocks of the growing stacks alive."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rankscope_sanitizer.memory.capture.cycles import Unnamed
from rankscope_sanitizer.memory.capture.references import References
from rankscope_sanitizer.memory.keeper_notes import Keeper, Keeping

_MOST_KEEPERS = 3
_LEAST_SHARE = 0.2
_LEAST_DATA_BYTES = 256
_MOST_CYCLE_SEARCHES = 200


class KeeperSearch:
    def __init__(self, is_growing: Callable[[int], bool]) -> None:
        """`is_growing` tells by its address whether a growing stack allocated a block."""
        self._torch: Any = sys.modules["torch"]
        self._array = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._is_growing = is_growing
        self._references = References()
        self._blocks: set[int] = set()
        self._nodes: dict[int, object] = {}
        self._graph_paths: dict[int, str] = {}
        """By the id of a node, the variable whose graph it is in."""
        self._saved_names: dict[type, list[str]] = {}
        self._found: dict[tuple[Keeping, str], tuple[int, int]] = {}
        self._explained = 0

    def run(self, tensor_bytes: int, outside_bytes: int, turns: int) -> list[Keeper]:
        """Looks only as far as it must to explain most of `tensor_bytes`."""
        with self._torch._C.DisableTorchFunction():
            self._visit(self._references.from_user_code(), with_data=outside_bytes > 0)
            if self._explained < tensor_bytes / 2:
                self._visit(self._references.from_libraries(), with_data=False)
            if self._explained < tensor_bytes / 2:
                self._visit_unnamed()
        if self._explained < tensor_bytes / 2:
            self._add(Keeping.NATIVE, "", tensor_bytes - self._explained)
        keepers = [Keeper(*key, *amounts) for key, amounts in self._found.items()]
        notable = [
            keeper
            for keeper in sorted(keepers, key=lambda one: (-one.bytes, -one.objects))
            if _is_notable(keeper, tensor_bytes, outside_bytes, turns)
        ]
        return [
            keeper
            for how in Keeping
            for keeper in [one for one in notable if one.how is how][:_MOST_KEEPERS]
        ]

    def _visit(self, objects: Iterable[object], *, with_data: bool) -> None:
        for one in objects:
            if self._is_plain_tensor(one):
                own, saved, nodes = self._weigh(one)
                path = self._references.path(one) if own or nodes else ""
                self._add(Keeping.DIRECT, path, own)
                self._add(Keeping.GRAPH, path, saved)
                self._add(Keeping.NODES, path, 0, nodes)
                new_nodes = itertools.islice(reversed(self._nodes), nodes)
                self._graph_paths.update(dict.fromkeys(new_nodes, path))
            if with_data and (size := self._bytes_outside_tensors(one)) >= _LEAST_DATA_BYTES:
                self._add(Keeping.DATA, self._references.path(one), size)

    def _bytes_outside_tensors(self, one: Any) -> int:
        if self._is_plain_tensor(one):
            with contextlib.suppress(RuntimeError):
                storage = one.untyped_storage()
                is_borrowed = one.is_cpu and not storage.resizable()  # as by `from_numpy`
                return self._once(storage.data_ptr(), storage.nbytes()) if is_borrowed else 0
        if type(one) is self._array:
            whole = one.base if type(one.base) is self._array else one
            return self._once(id(whole), sys.getsizeof(whole))
        if type(one) is list and one and type(one[0]) in (int, float):
            return sys.getsizeof(one) + len(one) * sys.getsizeof(one[0])
        return sys.getsizeof(one) if type(one) in (bytes, bytearray, str, list, dict, set) else 0

    def _once(self, address: int, size: int) -> int:
        is_new = address not in self._blocks
        self._blocks.add(address)
        return size if is_new else 0

    def _visit_unnamed(self) -> None:
        unnamed = Unnamed(self._references.seen)
        cycle, searches = None, 0
        for one in filter(self._is_plain_tensor, unnamed.objects.values()):
            # An older torch does not show what a node has saved, but a result leads to its node.
            if path := self._graph_paths.get(id(_node_of(one))):
                self._add(Keeping.GRAPH, path, self._claim(one))
                continue
            explained = self._explained
            own, saved, _ = self._weigh(one)
            if own + saved and (searches := searches + 1) <= _MOST_CYCLE_SEARCHES:
                cycle = unnamed.cycle_above(one)
            if cycle:
                self._add(Keeping.CYCLE, cycle, own + saved)
            else:
                self._explained = explained

    def _add(self, how: Keeping, path: str, size: int, objects: int | None = None) -> None:
        if size or objects:
            total, count = self._found.get((how, path), (0, 0))
            self._found[how, path] = total + size, count + (objects or 1)

    def _is_plain_tensor(self, one: object) -> bool:
        """Wrappers such as DTensor have no storage; the search goes on to the tensors in them."""
        kind: Any = type(one)
        tensor = self._torch.Tensor
        return issubclass(kind, tensor) and kind.__torch_dispatch__ is tensor.__torch_dispatch__

    def _weigh(self, tensor: Any) -> tuple[int, int, int]:
        """Its growing bytes, those of its graph, and the graph's nodes. Each counts only once."""
        own, saved, known = self._claim(tensor), 0, len(self._nodes)
        waiting = [_node_of(tensor)]
        while waiting:
            node = waiting.pop()
            if node is not None and id(node) not in self._nodes:
                self._nodes[id(node)] = node
                saved += sum(map(self._claim, filter(self._is_plain_tensor, self._saved_by(node))))
                with contextlib.suppress(RuntimeError):
                    waiting += [following for following, _ in node.next_functions]
        return own, saved, len(self._nodes) - known

    def _saved_by(self, node: object) -> Iterator[object]:
        # `_saved_*` would unpack them, which under checkpointing runs the model again.
        if type(node) not in self._saved_names:
            names = [name for name in dir(type(node)) if name.startswith("_raw_saved_")]
            self._saved_names[type(node)] = names
        for name in self._saved_names[type(node)]:
            with contextlib.suppress(AttributeError, RuntimeError):
                saved = getattr(node, name)
                yield from [one.data for one in (saved if type(saved) is tuple else [saved])]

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


def _node_of(tensor: Any) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def _is_notable(keeper: Keeper, tensor_bytes: int, outside_bytes: int, turns: int) -> bool:
    if keeper.how is Keeping.NODES:
        # One step's graph can be large too, but hardly with so many nodes for the growth.
        return outside_bytes > 0 and keeper.objects >= max(turns, outside_bytes >> 15)
    whole = outside_bytes if keeper.how is Keeping.DATA else tensor_bytes
    return keeper.bytes >= _LEAST_SHARE * whole > 0

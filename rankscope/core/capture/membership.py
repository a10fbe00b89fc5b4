"""Records each world that the process joins: its rank there, and where the ranks meet.

A process may join several in turn, as after a restart within the process. The facts of each later
one begin with a `world` number, and core/dump/worlds.py makes one rank of them again.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rankscope.core.capture import identity

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session


def begin_joining(session: "Session", arguments: Mapping[str, Any]) -> None:
    """Before `init_process_group`, which may never return. `arguments` are that call's, by name."""
    rank, world_size = identity.rank_from_environment() or (None, None)
    if type(arguments.get("rank")) is int and arguments["rank"] >= 0:
        rank = arguments["rank"]
    if type(arguments.get("world_size")) is int and arguments["world_size"] > 0:
        world_size = arguments["world_size"]
    rendezvous = _address_of_url(arguments.get("init_method") or "env://")
    if arguments.get("store") is not None:
        rendezvous = _address_of_store(arguments["store"])
    _describe_world(session, rank, world_size, rendezvous, initialised=False)


def joined(session: "Session", rank: int, world_size: int, store: object) -> None:
    """Once for each default group, also one that was made before the recording began."""
    announced = None if session.process.get("initialised") else session.process["rendezvous"]
    rendezvous = announced or _address_of_store(store)
    _describe_world(session, rank, world_size, rendezvous, initialised=True)


def _describe_world(
    session: "Session",
    rank: int | None,
    world_size: int | None,
    rendezvous: str | None,
    *,
    initialised: bool,
) -> None:
    if session.process.get("initialised"):
        session.describe(world=session.process.get("world", 0) + 1, attempt=None)
    session.describe(
        rank=rank,
        world_size=world_size,
        master=identity.master_address(),
        rendezvous=rendezvous,
        standing=identity.Standing.MEMBER,
        initialised=initialised,
    )


def _address_of_url(url: object) -> str | None:
    scheme, _, rest = str(url).partition("://")
    if scheme == "env":
        return identity.master_address()
    return rest.partition("?")[0] if scheme in ("tcp", "file") else None


def _address_of_store(store: Any) -> str | None:
    while (inner := getattr(store, "underlying_store", None)) is not None:
        store = inner
    if hasattr(store, "host") and hasattr(store, "port"):
        return f"{store.host}:{store.port}"
    path = getattr(store, "path", None)
    return path if isinstance(path, str) else None

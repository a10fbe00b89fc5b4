import asyncio
import gc
import inspect

import pytest
from support.tui_runs import Job


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture(autouse=True)
def short_collections():
    """Widgets make much garbage, and each collection would walk all that pytest has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("NO_COLOR", "COLORFGBG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def lasting_messages(monkeypatch):
    """On a busy machine one could expire before a test reads it."""
    monkeypatch.setattr("textual.notifications.Notification.has_expired", False)


@pytest.fixture(autouse=True)
def no_reading_unasked(monkeypatch):
    monkeypatch.setattr("rankscope_tui.following.SHORTEST_PAUSE_S", 3600)


@pytest.fixture
def eager(monkeypatch):
    """The input is read again at once."""
    monkeypatch.setattr("rankscope_tui.following.SHORTEST_PAUSE_S", 0.2)
    monkeypatch.setattr("rankscope_tui.following.PAUSE_PER_LOAD", 0)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)

"""Every reader, analyzer, source and command."""

import importlib
import pkgutil
from typing import Any

_PACKAGES = ("flight_recorder", "profiler", "sanitizer")


def _collect(package: str, attribute: str) -> list[Any]:
    found = importlib.import_module(package)
    names = [module.name for module in pkgutil.iter_modules(found.__path__)]
    modules = [importlib.import_module(f"{package}.{name}") for name in sorted(set(names))]
    return [getattr(module, attribute) for module in modules if attribute in vars(module)]


def _of_all(folder: str, attribute: str) -> list[Any]:
    return [one for name in _PACKAGES for one in _collect(f"rankscope.{name}.{folder}", attribute)]


def readers() -> list[Any]:
    found = _collect("rankscope.core.dump", "READER") + _of_all("readers", "READER")
    return sorted(found, key=lambda reader: reader.precedence)


def analyzers() -> list[Any]:
    return _of_all("analyzers", "analyze")


def explainers() -> list[Any]:
    return _of_all("analyzers", "explain")


def sources() -> list[Any]:
    from rankscope.core.capture.steps import OptimizerSteps
    from rankscope.watch.source import HostWatcher

    return [OptimizerSteps, *_of_all("sources", "SOURCE"), HostWatcher]


def commands() -> list[str]:
    found = importlib.import_module("rankscope.commands")
    return sorted({module.name for module in pkgutil.iter_modules(found.__path__)})

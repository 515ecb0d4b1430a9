"""Imports a model.py, so that both `import helper` and `from . import helper` find the files beside it."""

import builtins
import codecs
import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import site
import sys
import sysconfig
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from despina.backend import BackendError
from despina.runtime import scope
from despina.runtime.backend import ModelSource

_numbers = itertools.count(1)
_installed_path = list(sys.path)


def import_model(source: ModelSource) -> ModuleType:
    with source.file.open("rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # Python would speak only of null bytes
            raise BackendError(f"{source.file} is UTF-16, which Python does not read; save it as UTF-8")
    folders = [str(source.directory / str(source.version)), str(source.directory)]
    if source.file.is_relative_to(folders[0]):
        parts = source.file.relative_to(source.directory).with_suffix("").parts
    else:  # a Python-based backend, which has its own modules beside it
        parts = (str(source.version), source.file.stem)
        folders.insert(0, str(source.file.parent))
    sys.path += folders  # last, as in Triton: an installed package wins over a file of the same name
    loader = importlib.machinery.SourceFileLoader
    if source.in_group or source.in_server:
        member = scope.member()
        space = _PrivateSpace(folders, _library_path() if source.in_server else _installed_path)
        member.package = space.package
        member.on_leave.callback(space.close)
        name = ".".join([space.package, *parts[1:]])
        spec = importlib.util.spec_from_file_location(name, source.file, loader=space.loader(name, str(source.file)))
    else:
        name = ".".join(parts)  # VERSION.model
        spec = importlib.util.spec_from_file_location(name, source.file, loader=loader(name, str(source.file)))
    assert spec and spec.loader
    importlib.import_module(name.rpartition(".")[0])
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _library_path() -> list[str]:
    """Without the program's own folders, whose `utils.py` must not take the place of a model's."""
    roots = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return [entry for entry in sys.path if str(entry).startswith(roots)]


class _PrivateSpace(importlib.abc.MetaPathFinder):
    """Models that share a process may each have a `utils.py`.

    So a model's files become a package of their own, and its modules get an `__import__` that looks there.
    """

    def __init__(self, folders: list[str], installed_path: list[str]) -> None:
        self.package = f"_despina_model_{next(_numbers)}"
        self._folders = folders
        self._installed_path = installed_path
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._is_own = functools.cache(self._look_up)
        spec = importlib.machinery.ModuleSpec(self.package, None, is_package=True)
        spec.submodule_search_locations = folders
        sys.modules[self.package] = importlib.util.module_from_spec(spec)
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        sys.meta_path.remove(self)
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == self.package]:
            del sys.modules[name]
        for folder in self._folders:
            sys.path_importer_cache.pop(folder, None)
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)

    def loader(self, name: str, path: str) -> importlib.machinery.SourceFileLoader:
        return _Loader(name, path, self._builtins)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not fullname.startswith(f"{self.package}."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = self.loader(fullname, spec.origin)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self._is_own(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]

    def _look_up(self, name: str) -> bool:
        find = importlib.machinery.PathFinder.find_spec
        if name in sys.builtin_module_names or not find(name, self._folders):
            return False
        installed = find(name, self._installed_path)
        return not (installed and installed.loader)  # a bare folder on the path is no package to yield to


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)

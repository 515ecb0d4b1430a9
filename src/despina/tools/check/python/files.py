"""The Python files of one version of a model: its model.py, what that imports, and what lies beside it."""

import ast
import importlib.util
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from despina.core.errors import quote, suggestion
from despina.repository.config.faults import ConfigError, Fault
from despina.repository.layout import list_folder
from despina.tools.check.python.source import PythonSource

UTILITY_MODULES = ("triton_python_backend_utils", "c_python_backend_utils")
_ALWAYS_THERE = (*UTILITY_MODULES, "despina")


class PythonFiles:
    """The parsed files of one version. `folders` are those that the server adds to the model's `sys.path`."""

    def __init__(self, main: Path, folders: Sequence[Path]) -> None:
        self.main = main
        self._folders = list(dict.fromkeys(folders))
        self.sources: dict[Path, PythonSource] = {}
        self.unreadable: dict[Path, Fault] = {}
        self.imported = self._follow_imports(surely=False)  # from `main`, directly or not
        self.needed = self._follow_imports(surely=True)  # importing `main` fails without them
        for folder in dict.fromkeys([main.parent, *folders]):
            for file in list_folder(folder):
                if file.suffix == ".py" and file.is_file():
                    self._read(file)

    def mentions(self, word: str) -> bool:
        """Whether the word occurs in the code of the main file, or of any that it imports."""
        return any(word in ast.dump(self.sources[file].tree) for file in self.imported if file in self.sources)

    def required_imports(self) -> Iterator[tuple[PythonSource, ast.AST, str]]:
        """Yields each import that runs as the model is imported: its file, its statement and its top-level package."""
        for source in (self.sources[file] for file in self.needed if file in self.sources):
            for node in filter(source.runs_on_import, source.imports()):
                yield from ((source, node, top) for top in _top_level_packages(node))

    def missing_imports(self, in_environment: Collection[str] | None = None) -> Iterator[Fault]:
        """Yields a fault for each required import that nothing provides: here, or `in_environment` if that is given."""
        if any(_changes_sys_path(self.sources[file]) for file in self.needed if file in self.sources):
            return
        beside = [file for folder in self._folders for file in list_folder(folder)]
        modules = [file.stem for file in beside if file.suffix == ".py"]
        where, fix = "here", "install it where the server runs, or give the model an EXECUTION_ENV_PATH that has it"
        if in_environment is not None:
            where, fix = "in the model's environment", "install it in the environment"
        for source, node, top in self.required_imports():
            is_installed = _is_installed(top) if in_environment is None else top in (*in_environment, *_ALWAYS_THERE)
            if not (is_installed or any(file.name.partition(".")[0] == top for file in beside)):
                problem = f"the module {quote(top)} is neither installed {where} nor beside the model"
                hint = suggestion(top, modules, 0.8)
                yield source.fault(node, f"{problem}{hint}; {'correct the name, or ' * bool(hint)}{fix}")

    def _read(self, file: Path) -> PythonSource | None:
        if file not in self.sources and file not in self.unreadable:
            try:
                self.sources[file] = PythonSource(file)
            except ConfigError as error:
                self.unreadable[file] = error.faults[0]
        return self.sources.get(file)

    def _follow_imports(self, surely: bool) -> list[Path]:
        """Returns the main file and all that it imports; with `surely`, only by imports that always run."""
        reached = [self.main]
        for file in reached:  # which grows
            source = self._read(file)
            for node in source.imports() if source else ():
                if not surely or (source and source.runs_on_import(node)):
                    reached += [each for each in dict.fromkeys(self._files_of(node, file)) if each not in reached]
        return reached

    def _files_of(self, node: ast.Import | ast.ImportFrom, importer: Path) -> Iterator[Path]:
        """Yields the model's own files that an import statement would load."""
        folders = self._folders
        if isinstance(node, ast.Import):
            modules = [each.name.split(".") for each in node.names]
        else:
            modules = [[*filter(None, (node.module or "").split(".")), each.name] for each in node.names]
            folders = list(importer.parents)[node.level - 1 : node.level] if node.level else folders
        for parts in modules:
            if folders is self._folders and _is_installed(parts[0]):
                continue  # which wins over a file of the same name
            for depth in range(1, len(parts) + 1):
                stems = [folder.joinpath(*parts[:depth]) for folder in folders]
                files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
                yield from [file for file in files if file.is_file()][:1]


def _top_level_packages(node: ast.Import | ast.ImportFrom) -> list[str]:
    names = [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    return [] if getattr(node, "level", 0) else [name.partition(".")[0] for name in names]


def _is_installed(top: str) -> bool:
    if top in _ALWAYS_THERE or top in sys.modules:
        return True
    spec = importlib.util.find_spec(top)  # for a name without dots, this imports nothing
    # The working directory is on our path under `python -m`, but not on a worker's.
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return bool(spec) and not any(Path(place).parent == Path.cwd() for place in places if "/" in place)


def _changes_sys_path(source: PythonSource) -> bool:
    names = (source.full_name(node) for node in source.nodes if isinstance(node, ast.Attribute))
    return any(name.startswith(("sys.path", "site.addsitedir")) for name in names)

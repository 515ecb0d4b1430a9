"""Checks a Python model by its syntax tree. Only what is certain is an error."""

import ast
import importlib
from collections.abc import Collection, Iterator

from despina.core.config import ModelConfig
from despina.core.errors import quote, suggestion
from despina.core.parameters import GPU_ISOLATION, MAX_CONCURRENT_BATCHES
from despina.core.spelling import spelling_hint
from despina.repository.config.faults import Fault
from despina.repository.definition import ModelDraft
from despina.tools.check.findings import Findings, Severity
from despina.tools.check.python.devices import fixed_device_faults, visible_devices_faults
from despina.tools.check.python.environment import EnvironmentFacts
from despina.tools.check.python.files import UTILITY_MODULES, PythonFiles
from despina.tools.check.python.source import PythonSource

CLASS = "TritonPythonModel"
HOOK = "auto_complete_config"
STACKED = "execute_stacked"

_RUNS_REQUESTS = ("execute", STACKED)
# How the server calls each method, and what comes of it if the method cannot be called so.
_CALLS = {
    "__init__": (("self",), Severity.ERROR),
    "initialize": (("self", "args"), Severity.ERROR),
    "execute": (("self", "requests"), Severity.WARNING),  # it loads, and fails every request
    "execute_stacked": (("self", "inputs"), Severity.WARNING),
    "finalize": (("self",), Severity.WARNING),
}


def check_code(
    files: PythonFiles,
    draft: ModelDraft | None,
    facts: EnvironmentFacts | None,
    gpu_isolation: bool,
    findings: Findings,
) -> None:
    """Reports syntax errors, missing imports and hard-coded GPUs.

    `draft` is None if the config could not be read. `facts` are from the model's own Python, if it has one that works.
    """
    has_own_python = bool(draft and draft.environment)
    refused = facts.syntax_errors if facts else {}
    findings.error(*refused.values())
    for file, fault in files.unreadable.items():
        # Another Python may have a newer syntax.
        is_certain = file in files.needed and not has_own_python
        if file not in refused:
            findings.add(Severity.ERROR if is_certain else Severity.WARNING, fault)
    findings.error(*_unknown_utilities(files))
    if facts or not has_own_python:
        findings.warning(*files.missing_imports(facts.installed if facts else None))
    places_itself = draft and any(group.kind == "KIND_MODEL" for group in draft.config.instance_group)
    is_isolated = draft.config.switch(GPU_ISOLATION, gpu_isolation) if draft else gpu_isolation
    for source in files.sources.values():
        findings.warning(*visible_devices_faults(source, is_isolated and not places_itself))
        if not places_itself:
            findings.warning(*fixed_device_faults(source, is_isolated))


def check_class(files: PythonFiles, config: ModelConfig, auto_complete: bool, findings: Findings) -> None:
    """Reports a missing TritonPythonModel or execute, and methods that the server cannot call as they are."""
    source = files.sources.get(files.main)
    if source is None:
        return
    if not (source.count_bindings(CLASS) or source.count_bindings("*") or _defines_names_dynamically(source)):
        classes = [node for node in source.tree.body if isinstance(node, ast.ClassDef)]
        meant = next((each for each in classes if _methods(each).keys() & _RUNS_REQUESTS), None)
        fix = f"rename {meant.name} to {CLASS}" if meant else "add one, with a method execute(self, requests)"
        findings.error(source.fault(meant or source.tree, f"the file has no class {CLASS}; {fix}"))
    if (model := _plain_class(source)) is None:
        return
    methods = _methods(model)
    if not any(
        name in methods or source.count_bindings(name) or _assigns_class_attribute(source, name)
        for name in _RUNS_REQUESTS
    ):
        problem = f"{CLASS} has no method execute{suggestion('execute', methods)}"
        findings.error(source.fault(model, f"{problem}; add def execute(self, requests)"))
    for name, (arguments, severity) in _CALLS.items():
        if (method := methods.get(name)) and not (method.decorator_list or _accepts_arguments(method, len(arguments))):
            fix = f"write def {name}({', '.join(arguments)})"
            findings.add(severity, source.fault(method, f"{name} cannot take the arguments that it gets; {fix}"))
        elif isinstance(method, ast.AsyncFunctionDef) and not (method.decorator_list or name in _RUNS_REQUESTS):
            problem = f"{name} is async, and never runs, since only execute is awaited"
            findings.warning(source.fault(method, f"{problem}; write def {name}({', '.join(arguments)})"))
    if stacked := methods.get(STACKED):
        if config.is_decoupled and not files.mentions("'execute'"):
            problem = f"{STACKED} gives one response, but the model is decoupled"
            findings.error(source.fault(stacked, f"{problem}; add def execute(self, requests), or remove decoupled"))
        elif isinstance(stacked, ast.AsyncFunctionDef) and not (stacked.decorator_list or config.is_decoupled):
            findings.error(source.fault(stacked, f"{STACKED} cannot be async; write def {STACKED}(self, inputs)"))
    run, overlaps = methods.get("execute"), config.max_concurrent_batches > 1
    if overlaps and stacked and not config.is_decoupled:
        fix = "replace it with `async def execute`, or raise the count in instance_group instead"
        findings.error(source.fault(stacked, f"the parameter {MAX_CONCURRENT_BATCHES} cannot go with {STACKED}; {fix}"))
    elif overlaps and isinstance(run, ast.FunctionDef) and not run.decorator_list:
        problem = f"the parameter {MAX_CONCURRENT_BATCHES} needs `async def execute`"
        findings.error(source.fault(run, f"{problem}; write that, or raise the count in instance_group instead"))
    if auto_complete and (hook := methods.get(HOOK)) and not (hook.decorator_list or _accepts_arguments(hook, 1)):
        findings.error(source.fault(hook, f"{HOOK} is called on the class; write @staticmethod def {HOOK}(config)"))


def may_have_method(files: PythonFiles, name: str) -> bool:
    """Whether the model's class may have the method. False only if it surely has not."""
    return files.mentions(name) or not _is_written_in(files, CLASS)


def reads_inputs(files: PythonFiles) -> bool:
    """Whether the model's code looks for a tensor in a request."""
    return any(files.mentions(word) for word in ("get_input_tensor_by_name", "attr='inputs'", STACKED))


def unknown_callees(files: PythonFiles, names: Collection[str]) -> Iterator[Fault]:
    """Yields a fault for each BLS call whose literal model name is not among `names`."""
    for source in (files.sources[file] for file in files.imported if file in files.sources):
        for call in source.nodes:
            if isinstance(call, ast.Call) and source.full_name(call.func).endswith("_utils.InferenceRequest"):
                given = [source.constant(each.value) for each in call.keywords if each.arg == "model_name"]
                if given and isinstance(name := given[0], str) and name not in names:
                    problem = f"this calls the model {quote(name)}, which no repository has{suggestion(name, names)}"
                    yield source.fault(call, f"{problem}; correct the name, or add the model or its repository")


def _unknown_utilities(files: PythonFiles) -> Iterator[Fault]:
    """Yields a fault for each name that the model surely imports from `pb_utils`, and that is not there."""
    for source, node, package in files.required_imports():
        if isinstance(node, ast.ImportFrom) and package in UTILITY_MODULES:
            module = importlib.import_module(package)
            for name in (each.name for each in node.names if each.name != "*" and not hasattr(module, each.name)):
                problem = f"{package} has no {quote(name)}{spelling_hint(name, module.__all__)}"
                yield source.fault(node, f"{problem}; correct the name, or remove it")


def _is_written_in(files: PythonFiles, name: str, subclasses: tuple[str, ...] = ()) -> bool:
    """Whether the class of that name, and each that it inherits from, is plainly written in the model's own files."""
    sources = [files.sources[file] for file in files.imported if file in files.sources]
    found = [(each, node) for each in sources for node in each.tree.body if _is_class_named(node, name)]
    if len(found) != 1 or name in subclasses:
        return False
    ((source, node),) = found
    assert isinstance(node, ast.ClassDef)
    bases = [base for base in map(source.full_name, node.bases) if base not in ("object", "abc.ABC")]
    is_plain = source.count_bindings(name) == 1 and not (node.decorator_list or node.keywords)
    is_plain &= not any(_defines_names_dynamically(each) for each in (source, sources[0]))
    return is_plain and all(_is_written_in(files, base.rpartition(".")[2], (*subclasses, name)) for base in bases)


def _is_class_named(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.ClassDef) and node.name == name


def _plain_class(source: PythonSource) -> ast.ClassDef | None:
    """Returns the model's class if all its methods are written in it, and None if it may get some elsewhere."""
    found = [node for node in source.tree.body if isinstance(node, ast.ClassDef) and node.name == CLASS]
    if len(found) != 1 or source.count_bindings(CLASS) > 1 or _defines_names_dynamically(source):
        return None
    inherits = any(source.full_name(base) not in ("object", "abc.ABC") for base in found[0].bases)
    return None if inherits or found[0].decorator_list or found[0].keywords else found[0]


def _defines_names_dynamically(source: PythonSource) -> bool:
    """Whether the file may define names that its tree does not show, as by exec, globals or setattr."""
    if any(isinstance(node, ast.FunctionDef) and node.name == "__getattr__" for node in source.tree.body):
        return True
    calls = (node for node in source.nodes if isinstance(node, ast.Call))
    return any(
        (name := source.full_name(call.func)) in ("globals", "exec") or (name == "setattr" and CLASS in ast.dump(call))
        for call in calls
    )


def _assigns_class_attribute(source: PythonSource, attribute: str) -> bool:
    stores = (node for node in source.nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return any(node.attr == attribute and source.full_name(node.value) == CLASS for node in stores)


def _methods(model: ast.ClassDef) -> dict[str, ast.FunctionDef | ast.AsyncFunctionDef]:
    return {node.name: node for node in model.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}


def _accepts_arguments(method: ast.FunctionDef | ast.AsyncFunctionDef, count: int) -> bool:
    most = len(method.args.posonlyargs) + len(method.args.args)
    return most - len(method.args.defaults) <= count and (count <= most or bool(method.args.vararg))

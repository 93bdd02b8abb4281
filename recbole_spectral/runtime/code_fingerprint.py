"""The fingerprint of a user-defined class: its source, its imports and its state in memory."""

import ast
import dis
import inspect
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial, partialmethod
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from recbole_spectral.config.class_references import list_custom_bases
from recbole_spectral.io.fingerprint import compute_fingerprint
from recbole_spectral.runtime.pickling import is_installed_path

# These packages are not scanned, because the key of every job already includes their versions.
_VERSIONED_PACKAGES = {"recbole_spectral", "recbole", "torch", "numpy", "scipy", "pandas"}
# A module without a source file, such as a notebook, gets this random value as its fingerprint.
# The value differs in every process, so only this process reuses the results of such a module.
_PROCESS_TOKEN = secrets.token_hex()
# The scope of a variable is the name of its module, or this value for a class attribute. All
# classes share one scope, because a class can assign an attribute that it inherits.
_CLASS_SCOPE = "<class>"
# The fingerprint that each source file had when this process first scanned it.
_initial_fingerprints: dict[Path, str] = {}


def compute_class_fingerprint(cls: type) -> str:
    """Return the fingerprint of the user's code that a class can run.

    It covers the files of the class and its bases, the files that those import transitively, and
    the versions of imported installed packages. It also covers the loaded functions and constants,
    which differ from the files in a notebook, in a closure, or after an edit without a reload.

    Constants are numbers, strings, bytes, None, and tuples and frozensets of those. In a notebook,
    global and class-level lists, dicts and sets count too. Other objects, such as arrays, are not
    covered. Neither is a variable that the code itself assigns, such as a call counter.
    """
    bases = list_custom_bases(cls)
    scanner = _CodeScanner({base.__module__.partition(".")[0] for base in bases})
    for base in bases:
        scanner.scan_value(base)
    constants = [
        (name, value)
        for scope, name, value in scanner.constants
        if (scope, name) not in scanner.assigned_variables
    ]
    return compute_fingerprint(scanner.modules, scanner.functions, constants)


class _CodeScanner:
    """Collects the code that is reachable from classes, without importing anything.

    Attributes:
        user_packages: Top-level packages that count as the user's even if they are installed.
        modules: Maps a module name to the version of an installed package, to the initial and the
            current fingerprint of a user's source file, or to `_PROCESS_TOKEN`.
        functions: The bytecode, the referenced names and the literals of each function.
        constants: The scope, the name and the value of each referenced constant.
        assigned_variables: The scope and the name of each global or class attribute that the code
            assigns. Its value changes during a run, so it is omitted from the fingerprint.
    """

    def __init__(self, user_packages: set[str]) -> None:
        self.user_packages = user_packages
        self.modules: dict[str, object] = {}
        self.functions: list[object] = []
        self.constants: list[tuple[str, str, object]] = []
        self.assigned_variables: set[tuple[str, str]] = set()
        self.visited_ids: set[int] = set()

    def scan_module(self, name: str) -> bool:
        """Add a module with its parents and imports, and return whether it is the user's."""
        package = name.partition(".")[0]
        if package in _VERSIONED_PACKAGES or package in sys.stdlib_module_names:
            return False
        if package not in self.user_packages and _is_installed(package):
            self.modules[package] = _get_version(package)
            return False
        if name in self.modules:
            return True
        spec = _find_module_spec(name)
        if spec is None or not Path(spec.origin or "").is_file():
            if package in self.user_packages and spec is None and name in sys.modules:
                self.modules[name] = _PROCESS_TOKEN  # A notebook has no source file.
                return True
            return spec is not None  # True for a namespace package, False for a missing module.
        path = Path(spec.origin or "")
        fingerprint = compute_fingerprint(path)
        # Both fingerprints are recorded. After an edit, this process may still run the code that it
        # imported earlier, and a new process must not reuse the results of that code.
        self.modules[name] = (_initial_fingerprints.setdefault(path, fingerprint), fingerprint)
        if "." in name:
            self.scan_module(name.rpartition(".")[0])
        if path.suffix == ".py":
            for imported_name in _parse_imports(path.read_bytes(), spec.parent):
                self.scan_module(imported_name)
        return True

    def scan_value(self, value: object, name: str = "", scope: str = "") -> None:
        """Add a constant, a user's function or class, or what a decorator wraps."""
        if _is_constant(value):
            self.constants.append((scope, name, value))
            return
        if id(value) in self.visited_ids:
            return
        self.visited_ids.add(id(value))
        if not isinstance(value, type | FunctionType):
            for wrapped in _list_wrapped_values(value):
                self.scan_value(wrapped)
            return
        if not self.scan_module(value.__module__ or "builtins"):
            return
        if isinstance(value, FunctionType):
            self.scan_function(value)
        else:
            self.scan_class(value)

    def scan_variable(self, value: object, name: str, scope: str, module_name: str) -> None:
        """Add a global or a class attribute that is defined in the module `module_name`."""
        is_notebook = self.modules.get(module_name) == _PROCESS_TOKEN
        if is_notebook and type(value) in (list, dict, set):
            self.constants.append((scope, name, value))  # No source file defines its contents.
        else:
            self.scan_value(value, name, scope)

    def scan_class(self, cls: type) -> None:
        """Add the members and the bases of a class."""
        for attribute, member in vars(cls).items():
            if isinstance(member, FunctionType) or not attribute.startswith("__"):
                self.scan_variable(member, attribute, _CLASS_SCOPE, cls.__module__)
        for base in cls.__bases__:
            self.scan_value(base)

    def scan_function(self, function: FunctionType) -> None:
        """Add the code of a function, its defaults, its closure and the globals that it reads."""
        names: list[str] = []
        for code in _iter_code_objects(function.__code__):
            literals = [value for value in code.co_consts if not isinstance(value, CodeType)]
            self.functions.append((code.co_code, code.co_names, literals))
            names += code.co_names
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.scan_value(default)
        closure = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The cell is empty.
                closure[name] = cell.cell_contents
                self.scan_value(closure[name])
        self.scan_globals(function, names)
        self.scan_assignments(function, closure)

    def scan_assignments(self, function: FunctionType, closure: dict[str, object]) -> None:
        """Add the globals and the class attributes that `function` assigns.

        An assignment counts only if its target is known to be a module or a class. Any other
        variable stays in the fingerprint, which at worst repeats a run.
        """
        for code in _iter_code_objects(function.__code__):
            for target_name, name in _list_assignments(code):
                target = closure.get(target_name, function.__globals__.get(target_name))
                if not target_name:
                    self.assigned_variables.add((function.__globals__.get("__name__", ""), name))
                elif isinstance(target, ModuleType):
                    self.assigned_variables.add((target.__name__, name))
                elif isinstance(target, type) or target_name in ("cls", "__class__"):
                    self.assigned_variables.add((_CLASS_SCOPE, name))

    def scan_globals(self, function: FunctionType, names: list[str]) -> None:
        """Add the `names` that are globals of `function`, or attributes of its global modules."""
        scope = function.__globals__.get("__name__", "")
        for name in names:
            if name not in function.__globals__ or name.startswith("__"):
                continue
            value = function.__globals__[name]
            if not isinstance(value, ModuleType):
                self.scan_variable(value, name, scope, function.__module__)
            elif self.scan_module(value.__name__):
                for attribute in filter(vars(value).__contains__, names):
                    self.scan_value(vars(value)[attribute], attribute, value.__name__)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | bytes | None)


def _list_wrapped_values(value: object) -> list[object]:
    """Return the functions and the bound arguments in a descriptor, a partial or a decorator."""
    match value:
        case property():
            return [value.fget, value.fset]
        case staticmethod() | classmethod():
            return [value.__func__]
        case cached_property():
            return [value.func]
        case partial() | partialmethod():
            return [value.func, *value.args, *value.keywords.values()]
    # `functools.cache` and `functools.wraps` store the original function in `__wrapped__`.
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return [] if wrapped is None else [wrapped]


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


@lru_cache(1024)
def _list_assignments(code: CodeType) -> list[tuple[str, str]]:
    """Return ("", "x") for an assignment to the global `x`, and ("a", "x") for one to `a.x`.

    `type(a).x` and `a.__class__.x` yield ("__class__", "x"). Other expressions are omitted.
    """
    instructions = [entry for entry in dis.get_instructions(code) if entry.opname != "EXTENDED_ARG"]
    assignments: list[tuple[str | None, str]] = []
    for index, instruction in enumerate(instructions):
        if instruction.opname == "STORE_GLOBAL":
            assignments.append(("", instruction.argval))
        elif instruction.opname == "STORE_ATTR":  # `a.x = 1` loads `a` just before the store.
            assignments.append((_find_loaded_name(instructions[:index]), instruction.argval))
        elif instruction.opname == "LOAD_ATTR" and instructions[index - 1].opname == "COPY":
            # `a.x += 1` loads `a`, copies it, and reads `x`.
            assignments.append((_find_loaded_name(instructions[: index - 1]), instruction.argval))
    return [(target_name, name) for target_name, name in assignments if target_name is not None]


def _find_loaded_name(instructions: list[dis.Instruction]) -> str | None:
    """Return the variable that `instructions` load last, or "__class__" for an object's class."""
    match [(entry.opname, entry.argval) for entry in instructions[-3:]]:
        case [("LOAD_GLOBAL", "type"), _, ("CALL", 1)] | [*_, ("LOAD_ATTR", "__class__")]:
            return "__class__"
        case [*_, ("LOAD_GLOBAL" | "LOAD_DEREF", name)]:
            return name
        # `cls` is the only local variable that is known to be a class. Since Python 3.13, one
        # instruction can load two local variables.
        case [*_, (opname, "cls" | (_, "cls"))] if "LOAD_FAST" in opname:
            return "cls"
    return None


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Locate a module without importing it or its parents."""
    if name in sys.modules:
        module = sys.modules[name]
        spec = getattr(module, "__spec__", None)
        script_path = getattr(module, "__file__", None)
        if spec is None and script_path and Path(script_path).is_file():
            return ModuleSpec(name, None, origin=script_path)
        return spec
    parent_name, _, last_name = name.rpartition(".")
    if not parent_name:
        return PathFinder.find_spec(name, [str(Path.cwd()), *sys.path]) or find_spec(name)
    parent = _find_module_spec(parent_name)
    if parent is None or not parent.submodule_search_locations:
        return None
    spec = PathFinder.find_spec(last_name, list(parent.submodule_search_locations))
    if spec is not None:
        spec.name = name
    return spec


def _is_installed(package: str) -> bool:
    spec = _find_module_spec(package)
    if spec is None:
        return False
    return is_installed_path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))


@cache
def _get_version(package: str) -> str:
    """Return an installed package's version, or the fingerprint of its top-level file."""
    with suppress(PackageNotFoundError):
        return version(package)
    spec = _find_module_spec(package)
    path = Path(spec.origin or "") if spec else Path()
    return compute_fingerprint(path) if path.is_file() else ""


@lru_cache(256)
def _parse_imports(source: bytes, package: str) -> list[str]:
    """Return the absolute name of everything that `source` imports, also inside functions.

    `from a import b` yields both "a" and "a.b", because `b` may be a submodule.
    """
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return []
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                with suppress(ImportError):  # A relative import outside a package.
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
            case ast.Call(args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    with suppress(ImportError):
                        names.append(resolve_name(name, package))
    return [name for name in names if name]

"""An importer for the user's modules that executes only the statements behind each used name."""

import __future__

import ast
import builtins
import importlib.util
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from math import inf
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from deepshap.core.errors import DeepShapError, format_exception
from deepshap.models.sources.user_code.mutations import MutationFinder, Scope, is_mutable
from deepshap.models.sources.user_code.side_effects import forbid_side_effects, is_installed_file
from deepshap.models.sources.user_code.statements import (
    Definition,
    Import,
    Statement,
    create_dependency_error,
    find_assigned_chains,
    find_bindings,
    is_main_guard,
    select_statements,
    split_statements,
)
from deepshap.runtime.process_state import preserve_random_state

OBJECT_NAME = re.compile(r"(?!torchvision:)(?P<module>.+\.py|[\w.]+):(?P<path>[\w.]+)")
_MODULE_PREFIX = "_deepshap_user_"


def load_user_object(
    name: str, call_if: Callable[[Any], bool] | None = None, replaces_weights: bool = False
) -> Any:
    """Load an object from the user's code, executing only the statements that it depends on.

    Args:
        name: "file.py:object" or "package.module:object". The object may be followed by attributes
            or dictionary keys, as in "train.py:transforms.val".
        call_if: If this predicate holds for the object, it is called without arguments and its
            result is returned.
        replaces_weights: Whether the caller loads a checkpoint into the result. If so, it does not
            matter that the script's training loop is skipped.

    Raises:
        DeepShapError: If the code cannot be loaded, if a skipped statement could change the object,
            or if an executed one would train, start a process or modify an existing file.
    """
    module_name, _, attributes = name.rpartition(":")
    original_path = list(sys.path)
    importer = _Importer(original_path)
    try:
        with preserve_random_state(), forbid_side_effects():
            value = importer.import_entry_point(module_name)
            for part in attributes.split("."):
                value = value[part] if isinstance(value, Mapping) else getattr(value, part)
            importer.validate_skipped_statements(name, replaces_weights)
            if call_if and call_if(value):
                with forbid_side_effects(allows_training=True):
                    value = value()
                importer.validate_skipped_statements(name, replaces_weights)
        return value
    except DeepShapError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, NameError):
            importer.validate_bindings(error.name)
        raise DeepShapError(
            f"cannot load {name} ({format_exception(error)}). Check that the file can be "
            "imported, and that it defines that name at its top level."
        ) from error
    finally:
        sys.path[:] = original_path


def can_send_to_spawned_process(value: Any) -> bool:
    """Return whether a new interpreter can unpickle `value`.

    It cannot restore a lambda, nor a class or function from `load_user_object`: importing the
    script that defines it would run all of its statements.
    """
    try:
        return _MODULE_PREFIX.encode() not in pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


class _Importer:
    """The user's modules of one load. They never enter `sys.modules` under their real names."""

    def __init__(self, original_path: list[str]) -> None:
        self._original_path = original_path
        self._directories: list[str] = []
        self._scripts: dict[str, _Script] = {}
        self.entry_name = ""

    def import_entry_point(self, module_name: str) -> Any:
        """Return the module that a file name or a dotted module name refers to."""
        is_file = module_name.endswith(".py")
        path = Path(module_name).resolve()
        self._directories = [str(path.parent), str(Path.cwd())] if is_file else [str(Path.cwd())]
        sys.path[:0] = self._directories
        self.entry_name = path.stem if is_file else module_name
        if is_file:
            return self._load_script(path.stem, ModuleSpec(path.stem, None, origin=str(path)))
        spec = importlib.util.find_spec(module_name.partition(".")[0])
        if spec and spec.origin and spec.has_location and not is_installed_file(spec.origin):
            origin = Path(spec.origin)  # on PYTHONPATH, or installed in editable mode
            self._directories.append(str(origin.parents[bool(spec.submodule_search_locations)]))
        return self.find_module(module_name) or importlib.import_module(module_name)

    def find_module(self, name: str) -> "_LazyModule | None":
        """Return the user's module `name`, or None for a library or an already imported module."""
        if name in self._scripts:
            return self._scripts[name].proxy
        parent, _, child = name.rpartition(".")
        if parent:
            directories = self.find_module(parent) and self._scripts[parent].package_path
        else:
            added = [str(entry) for entry in sys.path if entry not in self._original_path]
            directories = self._directories = list(dict.fromkeys(self._directories + added))
        spec = PathFinder.find_spec(child, directories) if directories else None
        if spec is None or (spec.origin and not spec.origin.endswith(".py")):
            return None
        if not parent:
            imported_file = getattr(sys.modules.get(name), "__file__", "")
            if name in sys.stdlib_module_names or imported_file == spec.origin:
                return None
            # A directory without __init__.py does not shadow an installed package.
            if not spec.origin and getattr(importlib.util.find_spec(name), "origin", None):
                return None
        return self._load_script(name, spec)

    def import_module(
        self,
        name: str,
        module_globals: Any = None,
        module_locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        """Implement `__import__` for the user's code."""
        package = module_globals["__package__"] if level else None
        absolute_name = importlib.util.resolve_name("." * level + name, package)
        # C code, such as pickle, passes a list and then looks the module up in `sys.modules`.
        if isinstance(fromlist, list) or (module := self.find_module(absolute_name)) is None:
            return builtins.__import__(absolute_name, fromlist=fromlist or ())
        return module if fromlist else self.find_module(absolute_name.partition(".")[0])

    def validate_skipped_statements(self, object_name: str, replaces_weights: bool) -> None:
        """Raise `DeepShapError` if a statement that was not executed could change the object."""
        scripts = self._scripts.values()
        values = {name: value for script in scripts for name, value in script.get_values().items()}
        scopes = {script: script.create_scope(values, replaces_weights) for script in scripts}
        definitions = defaultdict(list)
        for script, scope in scopes.items():
            for statement in script.statements:
                for definition in _find_definitions(statement.node):
                    definitions[definition.name].append((definition, scope))
        finder = MutationFinder(definitions, set(values))
        for script, scope in scopes.items():
            for statement in script.statements:
                node = statement.node
                if statement in script.executed or isinstance(node, Definition):
                    continue
                if mutation := script.find_patch(node) or finder.find_mutation(node, scope):
                    line, name = mutation
                    remedy = "Pass its checkpoint as weights=, or define" * (name in scope.models)
                    raise DeepShapError(
                        f"{script.filename}, line {line} is not executed, but it could change "
                        f"{name}, and therefore {object_name}. {remedy or 'Define'} the object "
                        "with top-level assignments, or in a function without parameters."
                    )

    def validate_bindings(self, name: str | None) -> None:
        """Raise `DeepShapError` if the global `name` is set by a statement that cannot run."""
        for script in self._scripts.values():
            for statement in script.statements:
                if name in statement.bound and (error := create_dependency_error(statement)):
                    raise error

    def _load_script(self, name: str, spec: ModuleSpec) -> "_LazyModule":
        script = self._scripts[name] = _Script(name, spec, self)
        script.run_imports()
        return script.proxy


class _Script:
    """One of the user's modules, with the statements that have been executed so far."""

    def __init__(self, name: str, spec: ModuleSpec, importer: _Importer) -> None:
        self.name, self.filename, self.importer = name, spec.origin or "", importer
        self.package_path = list(spec.submodule_search_locations or ())
        self.proxy = _LazyModule(self)
        body = ast.parse(Path(spec.origin).read_bytes(), spec.origin).body if spec.origin else []
        if name != importer.entry_name:  # training ran only the entry point as __main__
            body = [node for node in body if not is_main_guard(node)]
        is_future = (getattr(node, "module", None) == "__future__" for node in body)
        self._flags = __future__.annotations.compiler_flag * any(is_future)
        self.statements = [
            Statement.from_node(node, position, self.filename, self._flags)
            for position, node in enumerate(split_statements(body))
        ]
        self.executed: set[Statement] = set()
        self.namespace = self._create_namespace()
        self._library_names: set[str] = set()
        self._imported_names: dict[str, str] = {}
        self._module_names: set[str] = set()
        self.exported: dict[str, Any] = {}

    def run_imports(self) -> None:
        """Import the modules that the script imports, and let them register their models."""
        for statement in list(self.statements):
            if any(chain[:2] == ["sys", "path"] for chain in find_assigned_chains(statement.node)):
                if not is_main_guard(statement.node):
                    self._execute_slice([statement])
            elif isinstance(statement.node, Import):
                with suppress(ImportError):  # it is raised again if the object needs this import
                    self._record_import(statement, statement.node)
        modules = [[name] for name in self._module_names]
        for statement in self.statements:
            if any(chain in modules for chain in find_assigned_chains(statement.node)):
                statement.mutated.clear()  # `engine.eval()` is a function call, not an assignment
            decorators = getattr(statement.node, "decorator_list", ())
            if any("regist" in ast.unparse(decorator) for decorator in decorators):
                self._execute_slice([statement])

    def resolve_name(self, name: str) -> Any:
        """Return the value that the global `name` has at the end of the script."""
        if name not in self.exported:
            namespace = self._execute_slice(find_bindings(self.statements, name, inf))
            if name in namespace:
                self.exported[name] = namespace[name]
            elif self.package_path and (child := self.importer.find_module(f"{self.name}.{name}")):
                return child
            else:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
        return self.exported[name]

    def get_values(self) -> dict[str, Any]:
        """Return the globals that executed statements have set, except imports from libraries."""
        names = {name for statement in self.executed for name in statement.bound}
        values = self.namespace | self.exported
        return {name: values[name] for name in names - self._library_names if name in values}

    def create_scope(self, all_values: dict[str, Any], replaces_weights: bool) -> Scope:
        """Describe the script's globals, given the values that the object needs from any module."""
        imported = self._imported_names
        values = {name: all_values[key] for name, key in imported.items() if key in all_values}
        values |= self.get_values()
        needed = set(values).union(*(statement.read_later for statement in self.executed))
        modules = self._module_names | {n for n, v in values.items() if isinstance(v, _LazyModule)}
        mutable = {name for name, value in values.items() if is_mutable(value)} - modules
        models = {name for name in mutable if not replaces_weights and _has_weights(values[name])}
        return Scope(needed, mutable, models, modules=modules, imported_names=imported)

    def find_patch(self, node: ast.stmt) -> tuple[int, str] | None:
        """Return the line and name if `node` sets a library attribute that the object uses."""
        for chain in find_assigned_chains(node):
            name = ".".join(chain).partition(".[]")[0]
            is_library = len(chain) > 1 and chain[0] in self._library_names
            if is_library and any(name in ast.unparse(other.node) for other in self.executed):
                return node.lineno, name
        return None

    def _record_import(self, statement: Statement, node: Import) -> None:
        (alias,) = node.names
        if isinstance(node, ast.Import):
            module = self.importer.import_module(alias.name)
        else:
            source = node.module or ""
            module = self.importer.import_module(source, self.namespace, None, ("_",), node.level)
            if alias.name == "*":
                return self._expand_star_import(statement, node, module)
        if not isinstance(module, _LazyModule):
            self._library_names |= statement.bound
        elif isinstance(node, ast.Import) or self.importer.find_module(f"{module}.{alias.name}"):
            self._module_names |= statement.bound
        else:
            self._imported_names[alias.asname or alias.name] = alias.name
        return None

    def _expand_star_import(self, statement: Statement, node: ast.ImportFrom, module: Any) -> None:
        public_names = [name for name in dir(module) if not name.startswith("_")]
        for name in getattr(module, "__all__", public_names):
            explicit = ast.ImportFrom(node.module, [ast.alias(name)], node.level)
            ast.copy_location(explicit, node)
            added = Statement.from_node(explicit, statement.position, self.filename, self._flags)
            self.statements.insert(self.statements.index(statement), added)
            self._record_import(added, explicit)

    def _execute_slice(self, roots: list[Statement]) -> dict[str, Any]:
        """Execute `roots` and their dependencies, and return the namespace that holds them."""
        selected = select_statements(self.statements, roots, self._library_names)
        if any(self._is_overtaken(s) for s in selected if s not in self.executed):
            namespace, skipped = self._create_namespace(), set()
        else:
            namespace, skipped = self.namespace, self.executed
        with forbid_side_effects():
            for statement in selected:
                if statement not in skipped:
                    self.executed.add(statement)
                    exec(statement.code, namespace)
        return namespace

    def _is_overtaken(self, statement: Statement) -> bool:
        """Return whether a later statement has already changed a global that this one uses."""
        used = (statement.read | statement.bound) - self._library_names
        later = (other for other in self.executed if other.position > statement.position)
        return any(used & (other.bound | other.mutated) for other in later)

    def _create_namespace(self) -> dict[str, Any]:
        # dataclasses, inspect and pickle look a class's module up by name.
        module = ModuleType(_MODULE_PREFIX + self.name.replace(".", "_"))
        sys.modules[module.__name__] = module
        vars(module).update(
            __file__=self.filename,
            __package__=self.name if self.package_path else self.name.rpartition(".")[0],
            __builtins__=vars(builtins) | {"__import__": self.importer.import_module},
        )
        return vars(module)


class _LazyModule:
    """What the user's code gets from `import`: each attribute is computed on first access."""

    def __init__(self, script: _Script) -> None:
        vars(self)["__script__"] = script

    def __getattr__(self, name: str) -> Any:
        if name == "__script__":  # copy and pickle probe an instance before it is initialised
            raise AttributeError(name)
        return self.__script__.resolve_name(name)

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name, None)  # so that the module's own assignment does not run afterwards
        self.__script__.namespace[name] = self.__script__.exported[name] = value

    def __dir__(self) -> set[str]:
        return {name for statement in self.__script__.statements for name in statement.bound}

    def __str__(self) -> str:
        return self.__script__.name


def _find_definitions(node: ast.AST) -> Iterator[Definition]:
    if isinstance(node, Definition):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _find_definitions(child)


def _has_weights(value: Any) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None

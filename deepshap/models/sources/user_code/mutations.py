"""Finding code that could modify given objects, directly, through aliases or in its callees."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import pairwise
from logging import Logger
from numbers import Number
from pathlib import PurePath
from typing import Any

import torch

from deepshap.models.sources.user_code.statements import Definition, get_chain, is_assigning_method

_READING_METHODS = re.compile(
    r"get|keys|values|items|copy|index|count|format|join|describe|tolist|numpy|item|clone|view"
    r"|reshape|mean|std|sum|min|max|to|cpu|cuda|eval|state_dict|(named_)?(modules|children)"
)
# These change only what a checkpoint replaces.
_TRAINING_METHODS = re.compile(
    r"train|zero_grad|load_state_dict|requires_grad_|(named_)?(parameters|buffers)"
)
_ALIASING_METHODS = re.compile(r"globals|get|values|items|to|eval|(named_)?(modules|children)")
_MUTATING_FUNCTIONS = re.compile(r"setattr|delattr|setitem|shuffle|popitem|fit\w*|set_\w+|\w+_")
_READING_FUNCTIONS = ("print", "len", "str", "repr", "type", "isinstance", "deepcopy")


@dataclass
class Scope:
    """What the names of a module or a function refer to, as far as the analysis needs it."""

    needed: set[str]  # global names that the loaded object depends on
    mutable: set[str]  # names of objects that must not be modified, and of their aliases
    models: set[str]  # those among them whose weights no checkpoint replaces
    holders: set[str] = field(default_factory=set)  # objects built from them, such as datasets
    modules: set[str] = field(default_factory=set)  # the user's imported modules
    imported_names: dict[str, str] = field(default_factory=dict)  # local name -> original name

    def copy(self) -> "Scope":
        """Return a scope whose aliases can be extended without affecting this one."""
        return replace(
            self, mutable=set(self.mutable), models=set(self.models), holders=set(self.holders)
        )


def is_mutable(value: Any) -> bool:
    """Return whether code could modify `value` in place."""
    if isinstance(value, tuple | frozenset):
        return any(map(is_mutable, value))
    constants = str | bytes | Number | Enum | PurePath | torch.device | torch.dtype | Logger
    return value is not None and not isinstance(value, constants)


class MutationFinder:
    """A conservative analysis of the statements that are not executed.

    Args:
        definitions: The user's top-level functions and classes by name, each with its module scope.
        needed: The global names that the loaded object depends on, in any module.
    """

    def __init__(
        self, definitions: dict[str, list[tuple[Definition, Scope]]], needed: set[str]
    ) -> None:
        self._definitions, self._needed = definitions, needed
        self._visited: set[tuple[Any, ...]] = set()

    def find_mutation(self, tree: ast.AST, scope: Scope) -> tuple[int, str] | None:
        """Return the first line of `tree` that could modify an object, and that object's name.

        The aliases that `tree` creates are added to `scope`.
        """
        for node in _walk_in_order(tree):
            self._track_aliases(node, scope)
            if name := self._find_mutated_name(node, scope):
                return getattr(node, "lineno", 0), name
        return None

    def _find_mutated_name(self, node: ast.AST, scope: Scope) -> str | None:
        match node:
            case ast.Global():
                return min(scope.needed.intersection(node.names), default=None)
            case ast.AugAssign():
                return self._get_owner([*get_chain(node.target), "[]"], scope)
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                chain = get_chain(node)
                return None if chain[-1:] == ["requires_grad"] else self._get_owner(chain, scope)
            case ast.Expr(value=ast.Call() as call):
                return self._check_call(call, scope, is_result_used=False)
            case ast.Call():
                return self._check_call(node, scope, is_result_used=True)
            case ast.Name():  # a function that is passed on will be called
                return self._check_callee([node.id], {}, scope)
        return None

    def _get_owner(self, chain: list[str], scope: Scope) -> str | None:
        """Return the tracked object to which the last element of `chain` belongs, if any."""
        called = (name for name, following in pairwise(chain) if following == "()")
        if len(chain) < 2 or not all(map(_ALIASING_METHODS.fullmatch, called)):
            return None
        if chain[0] in scope.modules:
            return min(self._needed.intersection(chain[1:]), default=None)
        if chain[0] in scope.mutable or chain[0] == "globals":
            return chain[0]
        is_held = chain[0] in scope.holders and "transform" in chain[1:-1]
        return f"{chain[0]}.transform" if is_held else None

    def _check_call(self, call: ast.Call, scope: Scope, is_result_used: bool) -> str | None:
        chain = get_chain(call.func)
        if chain == ["exec"]:
            return "any name"
        function = chain[-1] if chain else ""
        # `utils.CONFIG.clear()` is a method of CONFIG, but `utils.seed()` is a plain function.
        is_method = isinstance(call.func, ast.Attribute)
        owner = self._get_owner([*chain[:-1], "[]"], scope) if is_method else None
        is_overwritten = owner not in scope.models and _TRAINING_METHODS.fullmatch(function)
        # An unknown method whose result is used, such as `table.groupby()`, is taken for a query.
        is_command = is_assigning_method(function) or _MUTATING_FUNCTIONS.fullmatch(function)
        is_query = is_result_used and not is_command and owner not in scope.models
        if owner and not (is_overwritten or is_query or _READING_METHODS.fullmatch(function)):
            return owner

        arguments: dict[int | str, str] = {}
        expressions: dict[int | str, ast.expr] = dict(enumerate(call.args))
        expressions |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
        for key, value in expressions.items():
            if name := self._find_aliased_name(value, scope):
                arguments[key] = name
        if self._find_definitions(chain, scope):
            return self._check_callee(chain, arguments, scope)
        # A library function is assumed to leave its arguments unchanged, unless it could train one.
        for name in arguments.values():
            could_train = name in scope.models and function not in _READING_FUNCTIONS
            if could_train or _MUTATING_FUNCTIONS.fullmatch(function):
                return name
        return None

    def _find_definitions(self, chain: list[str], scope: Scope) -> list[tuple[Definition, Scope]]:
        if len(chain) != 1 and not (chain and chain[0] in scope.modules):
            return []
        return self._definitions.get(scope.imported_names.get(chain[-1], chain[-1]), [])

    def _check_callee(
        self, chain: list[str], arguments: dict[int | str, str], scope: Scope
    ) -> str | None:
        """Analyse the user's function or class `chain`, called with these tracked `arguments`."""
        for definition, module_scope in self._find_definitions(chain, scope):
            if (key := (definition, *arguments.items())) in self._visited:
                continue
            self._visited.add(key)
            is_class = isinstance(definition, ast.ClassDef)
            for function in definition.body if is_class else [definition]:
                if not isinstance(function, ast.FunctionDef):
                    continue
                is_called = not is_class or function.name == "__init__"
                passed = arguments if is_called else {}
                inner = _enter_function(function, module_scope, passed, scope.models, int(is_class))
                if mutation := self.find_mutation(ast.Module(function.body, []), inner):
                    return next(iter(passed.values()), mutation[1])
        return None

    def _track_aliases(self, node: ast.AST, scope: Scope) -> None:
        value: ast.expr | None
        match node:
            case ast.Assign():
                targets, value = node.targets, node.value
            case ast.AnnAssign() | ast.NamedExpr():
                targets, value = [node.target], node.value
            case ast.For():
                targets, value = [node.target], node.iter
            case _:
                return
        if value is None:
            return
        names = {name for target in targets for name in _find_target_names(target)}
        if aliased := self._find_aliased_name(value, scope):
            scope.mutable |= names
            scope.models |= names if aliased in scope.models else set()
        elif _find_names(value) & (scope.mutable | scope.holders):
            scope.holders |= names

    def _find_aliased_name(self, node: ast.AST, scope: Scope) -> str | None:
        """Return the tracked object that the expression `node` is, is a part of, or contains."""
        children: list[Any] = []
        match node:
            case ast.List() | ast.Tuple() | ast.Dict() | ast.IfExp() | ast.Starred():
                children = list(ast.iter_child_nodes(node))
            case ast.Call(func=ast.Name(id="enumerate" | "zip" | "reversed" | "vars" | "getattr")):
                children = node.args
            case ast.Call(func=ast.Attribute(attr=method)):
                if _ALIASING_METHODS.fullmatch(method):
                    children = [node.func]
            case ast.Name() | ast.Attribute() | ast.Subscript() if chain := get_chain(node):
                return self._get_owner([*chain, "[]"], scope)
        return next(filter(None, (self._find_aliased_name(c, scope) for c in children)), None)


def _enter_function(
    function: ast.FunctionDef,
    module_scope: Scope,
    arguments: dict[int | str, str],
    models: set[str],
    offset: int,
) -> Scope:
    """Return the scope within `function`. `offset` is 1 for a method, whose `self` is implicit."""
    scope, signature = module_scope.copy(), function.args
    parameters = {node.arg for node in ast.walk(signature) if isinstance(node, ast.arg)}
    stored = (n for n in ast.walk(function) if isinstance(getattr(n, "ctx", None), ast.Store))
    for names in (scope.mutable, scope.models, scope.holders):
        names -= parameters | {node.id for node in stored if isinstance(node, ast.Name)}
    positional = [node.arg for node in (*signature.posonlyargs, *signature.args)][offset:]
    for key, name in arguments.items():
        parameter = dict(enumerate(positional)).get(key) if isinstance(key, int) else key
        receivers = {parameter} if parameter in parameters else parameters  # *args or **kwargs
        scope.mutable |= receivers
        scope.models |= receivers if name in models else set()
    return scope


def _find_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _find_target_names(target: ast.expr) -> set[str]:
    return set() if isinstance(target, ast.Attribute | ast.Subscript) else _find_names(target)


def _walk_in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _walk_in_order(child)

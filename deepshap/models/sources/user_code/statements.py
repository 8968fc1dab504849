"""The top-level statements of a script, and the backward slice that defines one global name."""

import ast
import dis
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from deepshap.core.errors import DeepShapError

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom
Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign

# A statement such as `steps.append(step)` is an assignment in all but syntax.
_ASSIGNING_METHODS = re.compile(
    r"append|extend|insert|pop|remove|update|setdefault|add|add_module|load_state_dict"
    r"|reset_classifier|eval|to|cpu|cuda|half|float|double|regist\w+"
)
_COMMAND_LINE_ATTRIBUTES = ("argv", "parse_args", "parse_known_args")


@dataclass(eq=False)
class Statement:
    """One top-level statement, with the global names that it uses."""

    node: ast.stmt
    position: int  # in execution order
    code: CodeType
    bound: set[str] = field(default_factory=set)
    mutated: set[str] = field(default_factory=set)  # modified in place
    read: set[str] = field(default_factory=set)
    read_later: set[str] = field(default_factory=set)  # by its functions, when they are called

    @classmethod
    def from_node(cls, node: ast.stmt, position: int, filename: str, flags: int) -> "Statement":
        """Compile `node` with the `__future__` `flags`, and read its names from the bytecode."""
        module = ast.fix_missing_locations(ast.Module([node], []))
        statement = cls(node, position, compile(module, filename, "exec", flags, dont_inherit=True))
        for is_nested, instruction in _walk_instructions(statement.code):
            if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
                (statement.read_later if is_nested else statement.read).add(instruction.argval)
            elif not is_nested and re.fullmatch("(STORE|DELETE)_(NAME|GLOBAL)", instruction.opname):
                statement.bound.add(instruction.argval)
        if is_allowlisted(node):
            statement.mutated = {chain[0] for chain in find_assigned_chains(node)}
        return statement

    @property
    def location(self) -> str:
        """The file and line, for error messages."""
        return f"{self.code.co_filename}, line {self.node.lineno}"


def split_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield statements that can be skipped independently: one per import, one per `if` member."""
    for node in body:
        if isinstance(node, ast.Import):
            yield from (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield ast.copy_location(ast.ImportFrom(node.module, [alias], node.level), node)
        elif isinstance(node, ast.If) and not is_main_guard(node):
            name = f"_condition_{node.lineno}"
            yield ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], node.test), node)
            condition = ast.Name(name, ast.Load())
            for member in split_statements(node.body):
                yield ast.copy_location(ast.If(condition, [member], []), member)
            for member in split_statements(node.orelse):
                yield ast.copy_location(ast.If(condition, [ast.Pass()], [member]), member)
        else:
            yield node


def is_main_guard(node: ast.stmt) -> bool:
    """Return whether `node` is `if __name__ == "__main__":`."""
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)


def is_allowlisted(node: ast.AST) -> bool:
    """Return whether `node` consists only of imports, definitions and assignments."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        chain = get_chain(node.value.func)
        return chain == ["print"] or (len(chain) > 1 and is_assigning_method(chain[-1]))
    if isinstance(node, ast.If) and is_main_guard(node):
        return False
    if isinstance(node, ast.If | ast.With | ast.Try | ast.ExceptHandler):
        children = ast.iter_child_nodes(node)
        return all(
            is_allowlisted(c) for c in children if isinstance(c, ast.stmt | ast.ExceptHandler)
        )
    return isinstance(node, Import | Definition | Assignment | ast.Pass | ast.Raise)


def is_assigning_method(name: str) -> bool:
    """Return whether a call of this method is treated as an assignment to its object."""
    return _ASSIGNING_METHODS.fullmatch(name) is not None


def get_chain(node: ast.AST) -> list[str]:
    """Return `["a", "b", "[]", "()"]` for `a.b[0]()`, or `[]` if it does not start at a name."""
    match node:
        case ast.Name():
            return [node.id]
        case ast.Call() if chain := get_chain(node.func):
            return [*chain, "()"]
        case ast.Attribute() | ast.Subscript() if chain := get_chain(node.value):
            return [*chain, node.attr if isinstance(node, ast.Attribute) else "[]"]
    return []


def find_assigned_chains(node: ast.AST) -> Iterator[list[str]]:
    """Yield the chain of each attribute, item or object that `node` assigns in place."""
    chain: list[str] = []
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        chain = get_chain(node.value.func)[:-1]
    elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        chain = get_chain(node)
    elif isinstance(node, ast.AugAssign):
        chain = get_chain(node.target)
    if chain:
        yield chain
    if not isinstance(node, Definition):
        for child in ast.iter_child_nodes(node):
            yield from find_assigned_chains(child)


def select_statements(
    statements: list[Statement], roots: list[Statement], library_names: set[str]
) -> list[Statement]:
    """Return `roots` and every statement that they depend on, in execution order.

    Args:
        statements: All top-level statements of the script, in execution order.
        roots: The statements whose results are needed.
        library_names: Names imported from installed packages. Assignments to their attributes,
            such as `torch.backends.cudnn.benchmark`, are never selected.

    Raises:
        DeepShapError: If a dependency is not allowlisted, or reads the command line.
    """
    selected: set[Statement] = set()
    pending = list(roots)
    while pending:
        if (statement := pending.pop()) in selected:
            continue
        if error := create_dependency_error(statement):
            raise error
        selected.add(statement)
        for name in statement.read:
            pending += find_bindings(statements, name, statement.position)
        for name in statement.read_later:
            bindings = [other for other in statements if name in other.bound]
            # A method that is never called may use `args`. If it is called, it raises NameError.
            if not all(map(create_dependency_error, bindings)):
                pending += bindings
        names = (statement.read | statement.read_later | statement.bound) - library_names
        pending += [other for other in statements if other.mutated & names]
    return [statement for statement in statements if statement in selected]


def find_bindings(statements: list[Statement], name: str, position: float) -> list[Statement]:
    """Return the statements that can have given `name` the value that it has before `position`."""
    bindings = []
    for statement in reversed(statements):
        if statement.position < position and name in statement.bound:
            bindings.append(statement)
            # `import a.b` and `import a.c` both contribute to `a`.
            if isinstance(statement.node, ast.ImportFrom | Definition | Assignment):
                break
    return bindings


def create_dependency_error(statement: Statement) -> DeepShapError | None:
    """Return the reason why an object cannot depend on `statement`, if there is one."""
    if not is_allowlisted(statement.node):
        names = ", ".join(sorted(statement.bound)[:4])
        return DeepShapError(
            f"{statement.location} is not executed, because it is not an import, a definition or "
            f"an assignment, but the object depends on a name that it sets ({names}). Define the "
            "object with top-level assignments, or in a function without parameters."
        )
    for node in ast.walk(statement.node):
        if isinstance(node, ast.Attribute) and node.attr in _COMMAND_LINE_ATTRIBUTES:
            return DeepShapError(
                f"{statement.code.co_filename}, line {node.lineno} reads command-line arguments, "
                "whose values during training are unknown. Define the object with the values "
                "that training used."
            )
    return None


def _walk_instructions(
    code: CodeType, is_nested: bool = False
) -> Iterator[tuple[bool, dis.Instruction]]:
    yield from ((is_nested, instruction) for instruction in dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_instructions(constant, is_nested=True)

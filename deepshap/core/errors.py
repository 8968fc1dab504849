"""Errors that a user can cause, and how their messages name options.

A message is one line that states the cause and then the remedy.
"""

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# An environment variable, so that DataLoader workers inherit it under every start method.
_FLAG_SPELLING_VARIABLE = "DEEPSHAP_FLAG_SPELLING"
_MAX_VALUE_LENGTH = 200


class DeepShapError(Exception):
    """Base class of every error that a user can cause."""


class UnsupportedModelError(DeepShapError):
    """The model runs, but the rules cannot explain its operators. Kernel SHAP still applies.

    Args:
        cause: What is unsupported. A result that falls back reports it as `fallback`.
        remedy: What the user can do. The default suggests Kernel SHAP.
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = (
            remedy or f"Use {format_option('method', 'kernel')}, which only calls the model."
        )

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}"


def format_option(name: str, value: object = ...) -> str:
    """Spell an option as a Python keyword or, inside `use_flag_spelling`, as a flag.

    Args:
        name: The Python keyword of an option that the command line also has.
        value: The value to show, if any.

    Returns:
        `top_k=3` or `--top-k 3`; without a value, `top_k=` or `--top-k`.
    """
    if _FLAG_SPELLING_VARIABLE not in os.environ:
        return f"{name}={'' if value is ... else _format_python_value(value)}"
    flag = "--target" if name == "targets" else f"--{name.replace('_', '-')}"
    if value is ... or value is True:
        return flag
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if name == "score":
        text = text.replace("_", "-")
    return f"{flag} {shlex.quote(text[:_MAX_VALUE_LENGTH])}"


@contextmanager
def use_flag_spelling() -> Iterator[None]:
    """Make `format_option` spell flags, in this process and in those that it starts."""
    os.environ[_FLAG_SPELLING_VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_FLAG_SPELLING_VARIABLE, None)


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise a `DeepShapError` unless the `value` of the option `name` is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        subject = format_option(name).removesuffix("=")
        raise DeepShapError(f"{subject} is {value!r:.60}. Use {' or '.join(map(repr, choices))}.")


def format_exception(error: BaseException) -> str:
    """Return the type and message of another library's exception, shortened to one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _format_python_value(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return f'"{str(value)[:_MAX_VALUE_LENGTH]}"'
    return " ".join(repr(value).split())[:_MAX_VALUE_LENGTH]

"""Optional dependencies and the formatting of messages."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def import_optional(module: str, extra: str) -> ModuleType:
    """Import a module, or raise an error that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with eigenspan's '{extra}' extra. In a clone of "
            f'eigenspan, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def disable_tracing(function: Function) -> Function:
    """`torch.compiler.disable`, deferred until the program has imported torch's compiler."""
    disabled = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if disabled is None:
            # The attribute is missing while another thread is still importing the compiler.
            disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
            if disable is None:
                return function(*args, **kwargs)
            disabled = disable(function)
        return disabled(*args, **kwargs)

    # The compiler limits the recompilations of each code object, so wrappers must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def format_list(items: Sequence[str], max_items: int = 40) -> str:
    n_omitted = len(items) - max_items
    return ", ".join(items[:max_items]) + f" and {n_omitted:,} more" * (n_omitted > 0)


def escape_text(text: str, max_length: int | None = None) -> str:
    """Text on one line, with control characters escaped so that a terminal does not act on them."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return text if max_length is None or len(text) <= max_length else f"{text[: max_length - 3]}..."


def round_if_integral(total_weight: float) -> float:
    rounded = round(total_weight)
    return rounded if math.isclose(total_weight, rounded, rel_tol=1e-13) else total_weight


def print_note(text: str) -> None:
    print(escape_text(text), file=sys.stderr)

"""Run a template on placeholders, and learn for which texts that result holds.

There is a watch on every place where the template could look at a value. If it only copies the
placeholders, any text can be spliced in. If it trims them or searches them for a fixed string, so
can any text in which that would find nothing. What it writes as JSON is written anew for each chat.
If it does anything else with them, nothing is spliced.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from prefdata.tokens.slots import PLACEHOLDER, Conditions, holds_placeholder, placeholder

_TYPE_TESTS = {"string", "none", "defined", "undefined", "mapping", "iterable", "sequence"}
_TYPE_TESTS |= {"number", "boolean", "true", "false", "integer", "float", "callable"}
_COPYING_FILTERS = {"default", "d", "string", "safe"}
_CONTAINER_FILTERS = {"length", "count", "list", "first", "last", "reverse", "items", "join"}
_CONTAINER_METHODS = {"get", "items", "keys", "values"}
_SEARCHES = {"split", "rsplit", "partition", "rpartition", "replace", "find", "count"}
_AT_START, _AT_END = {"startswith", "removeprefix"}, {"endswith", "removesuffix"}


class WatchedTemplate:
    def __init__(self, environment: jinja2.Environment, source: str) -> None:
        self._conditions = Conditions()
        watched = environment.overlay()
        watched.filters = environment.filters | {
            "watch": self._watch,
            "watch_compare": self._compare,
            "watch_length": self._length,
            "watch_slice": self._slice,
        }
        watched.filters |= {
            n: self._wrap(n, f, self._filter) for n, f in environment.filters.items()
        }
        watched.filters["tojson"] = functools.partial(self._to_json, environment.filters["tojson"])
        watched.tests = {n: self._wrap(n, t, self._test) for n, t in environment.tests.items()}
        plain_call = watched.call  # type: ignore[attr-defined]

        def call(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._call(function, args, kwargs)
            return plain_call(context, function, *args, **kwargs)

        watched.call = call  # type: ignore[attr-defined]
        tree = _AddWatches().visit(watched.parse(source))
        self._template = watched.from_string(tree.set_environment(watched))

    def render(self, conditions: Conditions, variables: Mapping[str, Any]) -> str:
        self._conditions = conditions
        return self._template.render(variables)

    def _to_json(self, write: Callable[..., str], value: Any, *args: Any, **kwargs: Any) -> str:
        self._refuse(*args, *kwargs.values())
        return self._conditions.written(value, lambda real: write(real, *args, **kwargs))

    def _refuse(self, *values: Any, doing: str = "looks into") -> None:
        if any(map(holds_placeholder, values)):
            self._conditions.obstacle = self._conditions.obstacle or doing

    def _around(self, text: str) -> list[str]:
        """What is around the placeholders of a text. Empty if it has none, or spoils one."""
        parts = PLACEHOLDER.split(text)[::2]
        self._refuse(parts, doing="alters")
        return parts if len(parts) > 1 else []

    def _length(self, value: Any, bound: int) -> int:
        """A length that is only compared with a number."""
        if isinstance(value, str) and self._around(value):
            self._conditions.shortest = max(self._conditions.shortest, bound + 1)
            self._refuse(value * (len(value) <= bound), doing="measures")
        return len(value)

    def _slice(self, value: Any, start: Any, stop: Any, step: Any) -> Any:
        if isinstance(value, str) and (around := self._around(value)):
            spares = 0 <= (start or 0) <= len(around[0]) and step is None
            spares = spares and (stop is None or -len(around[-1]) <= stop < 0)
            self._refuse(value * (not spares), doing="slices")
        return value

    def _watch(self, value: Any) -> Any:
        """A value that is indexed, sliced or looped over: harmless for a list, but not for text."""
        if isinstance(value, str):
            self._refuse(value)
        return value

    def _compare(self, left: Any, operator: str, right: Any) -> Any:
        if operator in ("in", "notin") and isinstance(right, Mapping):
            self._refuse(left)
        elif operator in ("in", "notin") and isinstance(right, str):
            self._search(right, left)
        elif operator in ("eq", "ne") and left is right:
            pass
        elif operator in ("eq", "ne") and not (
            holds_placeholder(left) and holds_placeholder(right)
        ):
            for text, other in ((left, right), (right, left)):
                if isinstance(text, str) and isinstance(other, str):
                    if other and holds_placeholder(text):
                        self._search(text, other)
                elif isinstance(other, list | dict) and other:
                    self._refuse(text)
        else:
            self._refuse(left, right)
        return left

    def _search(self, text: str, needle: Any) -> None:
        """The needle must be neither in a spliced text, nor partly in it and partly beside it."""
        if not (around := self._searched(text, needle)):
            return
        self._conditions.absent.add(needle)
        for cut in range(1, len(needle)):
            head, tail = needle[:cut], needle[cut:]
            between = around[1:-1]  # Beyond these is another spliced text, which may hold anything.
            if any(x.endswith(head) for x in around[:-1]) or any(map(head.endswith, between)):
                self._conditions.not_first.add(tail[0])
            if any(x.startswith(tail) for x in around[1:]) or any(map(tail.startswith, between)):
                self._conditions.not_last.add(head[-1])

    def _search_an_end(self, text: str, needle: Any, *, at_start: bool) -> None:
        if not (around := self._searched(text, needle)):
            return
        if at_start and needle.startswith(around[0]):
            self._conditions.not_first.update(needle.removeprefix(around[0])[:1])
        elif not at_start and needle.endswith(around[-1]):
            self._conditions.not_last.update(needle.removesuffix(around[-1])[-1:])

    def _searched(self, text: str, needle: Any) -> list[str]:
        self._refuse(needle)
        if _could_match_a_placeholder(needle):
            self._refuse(text, doing="searches")
            return []
        return self._around(text)

    def _trim(self, text: str, characters: Any = None) -> None:
        if characters is not None and not (isinstance(characters, str) and characters.isspace()):
            self._refuse(text, characters, doing="strips characters from")
        elif holds_placeholder(text):
            self._conditions.trimmed = True

    def _filter(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if name in _COPYING_FILTERS:
            return
        self._refuse(*args, *kwargs.values())
        if isinstance(value, str):
            self._text_method({"trim": "strip"}.get(name, name), value, args, kwargs)
        elif name in ("selectattr", "rejectattr", "map"):
            if (args or [kwargs.get("attribute")])[0] not in ("role", "type", "tool_calls"):
                self._refuse(value)
        elif name not in _CONTAINER_FILTERS:
            self._refuse(value, doing=f"applies `{name}` to")

    def _test(self, name: str, *values: Any, **kwargs: Any) -> None:
        if name not in _TYPE_TESTS:
            self._refuse(*values, *kwargs.values())

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        copies = function is dict and all(isinstance(each, Mapping) for each in args)
        if (
            copies
            or isinstance(function, jinja2.runtime.Macro)
            or function is jinja2.utils.Namespace
        ):
            return
        kwargs = {name: value for name, value in kwargs.items() if not name.startswith("_")}
        self._refuse(*args, *kwargs.values())
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if isinstance(owner, str):
            self._text_method(name, owner, args, kwargs)
        elif name not in _CONTAINER_METHODS:
            self._refuse(owner)

    def _text_method(self, name: str, text: str, args: tuple[Any, ...], kwargs: Any) -> None:
        is_placed = name == "find" and args and str(args[0]) in text  # Other prose moves it.
        if name in ("strip", "lstrip", "rstrip") and not kwargs:
            self._trim(text, *args)
        elif name in _AT_START | _AT_END and len(args) == 1 and not kwargs:
            for needle in args[0] if isinstance(args[0], tuple) else args:
                self._search_an_end(text, needle, at_start=name in _AT_START)
        elif name in _SEARCHES and args and not kwargs and not is_placed:
            self._search(text, args[0])
        else:
            self._refuse(text, doing=f"applies `{name}` to")

    @staticmethod
    def _wrap(name: str, function: Any, look: Callable[..., None]) -> Any:
        passed = getattr(function, "jinja_pass_arg", None)  # Jinja's own first argument, if any.

        def watched(*args: Any, **kwargs: Any) -> Any:
            look(name, *args[passed is not None :], **kwargs)
            return function(*args, **kwargs)

        if passed is not None:
            watched.jinja_pass_arg = passed  # type: ignore[attr-defined]
        return watched


def _could_match_a_placeholder(needle: Any) -> bool:
    if not isinstance(needle, str) or "\ue000" in needle or "\ue001" in needle:
        return True
    return re.sub("[0-9]+", "0", needle) in placeholder(0)


class _AddWatches(NodeTransformer):
    """Route the operations that Jinja compiles to plain Python through the watch."""

    @staticmethod
    def _through(name: str, node: nodes.Node, *args: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, list(args), [], None, None, lineno=node.lineno)

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.Compare) and (measured := _measured_in(node)):
            node.expr = self._through("watch_length", measured, node.ops[0].expr)
        elif isinstance(node, nodes.Compare):
            lefts = [node.expr, *(operand.expr for operand in node.ops)]
            watched = [
                self._through("watch_compare", left, nodes.Const(operand.op), operand.expr)
                for left, operand in zip(lefts, node.ops, strict=False)
            ]
            node.expr = watched[0]
            for operand, left in zip(node.ops, watched[1:], strict=False):
                operand.expr = left
        elif isinstance(node, nodes.Getitem) and isinstance(part := node.arg, nodes.Slice):
            bounds = (each or nodes.Const(None) for each in (part.start, part.stop, part.step))
            node.node = self._through("watch_slice", node.node, *bounds)
        elif isinstance(node, nodes.Getitem):
            node.node, node.arg = (self._through("watch", s) for s in (node.node, node.arg))
        elif isinstance(node, nodes.For):
            node.iter = self._through("watch", node.iter)
        elif isinstance(node, nodes.Mod):
            node.left, node.right = (self._through("watch", s) for s in (node.left, node.right))
        return node


def _measured_in(comparison: nodes.Compare) -> nodes.Node | None:
    """The `x` of `x | length > 0`, with any operator and whole number."""
    left, (right, *others) = comparison.expr, comparison.ops
    is_length = isinstance(left, nodes.Filter) and left.name in ("length", "count")
    is_number = isinstance(right.expr, nodes.Const) and type(right.expr.value) is int
    return getattr(left, "node", None) if is_length and is_number and not others else None

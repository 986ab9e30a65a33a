"""Walks an SDK's request type, and makes a small request that has each of its fields.

A field's path has a name for each object's key, and `<tag>` for the choice of one kind of object in a union.
"""

import collections.abc
import functools
import types
import typing

import pydantic
import typing_extensions

SCALARS = {str: "x", int: 1, float: 1.0, bool: True}
WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired)


def _is_object(kind):
    return typing_extensions.is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, pydantic.BaseModel))


@functools.cache
def _fields(kind):
    """Each one's type, and whether it is required."""
    if issubclass(kind, pydantic.BaseModel):
        return {each.alias or name: (each.annotation, each.is_required()) for name, each in kind.model_fields.items()}
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    return {name: (hint, typing.get_origin(hint) is typing.Required) for name, hint in hints.items()}


def _choices(kind):
    origin = typing.get_origin(kind)
    if origin in WRAPPERS:
        return _choices(typing.get_args(kind)[0])
    if origin in (typing.Union, types.UnionType):
        return [choice for each in typing.get_args(kind) if each is not type(None) for choice in _choices(each)]
    return [kind]


def _is_list(kind):
    origin = typing.get_origin(kind)
    return origin in (list, collections.abc.Iterable, collections.abc.Sequence) or "SequenceNotStr" in str(origin)


def _literals(kind):
    return [
        value for each in _choices(kind) if typing.get_origin(each) is typing.Literal for value in typing.get_args(each)
    ]


def _tag(kind):
    """The key that tells this kind of object from others, and its first value."""
    fields = _fields(kind)
    return next(
        ((key, values[0]) for key in ("type", "role") if key in fields and (values := _literals(fields[key][0]))), None
    )


def lookup(table, path):
    """The key of `table` that is the longest end of `path`, or None."""
    return next((end for start in range(len(path)) if (end := " ".join(path[start:])) in table), None)


class Walker:
    def __init__(self, samples, is_opaque):
        """`samples` has values by the ends of paths. The fields below a path that `is_opaque` are not visited."""
        self._samples, self._is_opaque = samples, is_opaque

    def sample(self, kind, path):
        if key := lookup(self._samples, path):
            return self._samples[key]
        kind = _choices(kind)[0]
        if _is_object(kind):
            return self._smallest(kind, self._inside(kind, path))
        if _is_list(kind):
            return [self.sample(typing.get_args(kind)[0], path)]
        return next(iter(_literals(kind)), SCALARS.get(kind, {}))

    def walk(self, kind, path):
        """Yield the path of each field at or below this one, with a value for this one that has it."""
        for choice in _choices(kind):
            if _is_list(choice):
                yield from ((found, [value]) for found, value in self.walk(typing.get_args(choice)[0], path))
            elif _is_object(choice):
                yield from self._walk_object(choice, path)

    def _walk_object(self, kind, outer):
        path = self._inside(kind, outer)
        smallest = self._smallest(kind, path)
        if path != outer:
            yield path, smallest
        if path != outer and self._is_opaque(path):
            return
        for name, (hint, _) in _fields(kind).items():
            if name != (_tag(kind) or [None])[0]:
                below = (*path, name)
                yield below, smallest | {name: self.sample(hint, below)}
                if not self._is_opaque(below):
                    yield from ((found, smallest | {name: value}) for found, value in self.walk(hint, below))

    def _inside(self, kind, path):
        return (*path, f"<{tag[1]}>") if (tag := _tag(kind)) else path

    def _smallest(self, kind, path):
        if key := lookup(self._samples, (*path, "...")):
            return self._required(kind, path) | self._samples[key]
        return self._required(kind, path)

    def _required(self, kind, path):
        required = {name: hint for name, (hint, is_required) in _fields(kind).items() if is_required}
        return {name: self.sample(hint, (*path, name)) for name, hint in required.items()} | dict(
            filter(None, [_tag(kind)])
        )

"""Writes in place to a cache that holds all layers in one array.

Such a model cuts out each layer's part, writes a token into it, and stacks all the parts again.
XLA then copies the whole cache several times a step, which soon costs more than the weights do.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxquant._compat import type_of
from jaxquant.transform.inlining import inline_jaxpr
from jaxquant.transform.scope import Atom, is_simple_array, variables

WRITE, JOINS = "dynamic_update_slice", ("stack", "concatenate")
# The parameter that holds each primitive's body.
BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr"}


class Part(NamedTuple):
    """A value that stands for a block of a cache. Their shapes differ only in axes of size one.

    Attributes:
        spans: The block, along each of the cache's axes.
        writes: How many pieces of it have been written to.
    """

    spans: tuple[range, ...]
    writes: int = 0

    def along_cache(self, shape: Sequence[int], values: Sequence[Any], default: Any) -> list[Any]:
        """Given a value for each axis of the part, which has this shape, one for the cache's."""
        own = (value for value, size in zip(values, shape) if size > 1)
        return [next(own, default) if len(span) > 1 else default for span in self.spans]

    def cut(self, shape: Sequence[int], slices: Sequence[slice]) -> "Part":
        cuts = self.along_cache(shape, slices, slice(None))
        return Part(tuple(span[cut] for span, cut in zip(self.spans, cuts)))


def updating_in_place(jaxpr: Jaxpr) -> Jaxpr:
    """The same function, which writes to each input that it, or a loop in it, took apart."""
    eqns = list(map(_inside, jaxpr.eqns))
    if any(map(operator.is_not, eqns, jaxpr.eqns)):
        jaxpr = jaxpr.replace(eqns=eqns)
    cuts = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in ("slice", "unstack"))
    cut = {var for eqn in cuts for var in variables(eqn.invars)}
    for cache in (var for var in jaxpr.invars if var in cut and is_simple_array(var)):
        parts = _find_parts(jaxpr.eqns, cache)
        whole = (v for v, part in parts.items() if part.writes > 1 and type_of(v) == type_of(cache))
        if result := next(whole, None):
            jaxpr = _rewritten(jaxpr, cache, parts, result)
    return jaxpr


def _inside(eqn: JaxprEqn) -> JaxprEqn:
    if (key := BODIES.get(eqn.primitive.name)) is None:
        return eqn
    body = updating_in_place(eqn.params[key])
    return eqn if body is eqn.params[key] else eqn.replace(params={**eqn.params, key: body})


def _find_parts(eqns: Sequence[JaxprEqn], cache: Var) -> dict[Var, Part]:
    parts: dict[Var, Part] = {cache: Part(tuple(map(range, type_of(cache).shape)))}
    for eqn in eqns:
        if eqn.invars and isinstance(eqn.invars[0], Var) and eqn.invars[0] in parts:
            given = [parts[var] for var in variables(eqn.invars) if var in parts]
            follow = _joined if eqn.primitive.name in JOINS else _followed
            parts.update(zip(eqn.outvars, follow(eqn, given)))
    return parts


def _followed(eqn: JaxprEqn, given: list[Part]) -> list[Part]:
    """What an equation makes of its first operand, if that is still parts."""
    name, params, before, part = eqn.primitive.name, eqn.params, type_of(eqn.invars[0]), given[0]
    if name in ("squeeze", "broadcast_in_dim"):
        order = list(params.get("broadcast_dimensions", ()))
        is_same = order == sorted(order) and type_of(eqn.outvars[0]).size == before.size
        return [part] if is_same else []
    if part.writes or not all(map(is_simple_array, [*eqn.invars, *eqn.outvars])):
        return []
    if name == WRITE:
        return [Part(part.spans, writes=1)]
    if name == "slice" and not params["strides"]:
        slices = map(slice, params["start_indices"], params["limit_indices"])
        return [part.cut(before.shape, list(slices))]
    if name == "unstack":
        whole = [slice(None)] * params["axis"]
        return [part.cut(before.shape, [*whole, slice(i, i + 1)]) for i in range(len(eqn.outvars))]
    return []


def _joined(eqn: JaxprEqn, parts: list[Part]) -> list[Part]:
    """The block of parts that are put side by side, if that is how they lay in the cache."""
    by_axis = list(zip(*(part.spans for part in parts)))
    differing = [axis for axis, spans in enumerate(by_axis) if len(set(spans)) > 1]
    if len(differing) != 1 or len(parts) != len(eqn.invars):
        return []
    (axis,), spans, shape = differing, list(parts[0].spans), type_of(eqn.outvars[0]).shape
    spans[axis] = range(spans[axis].start, parts[-1].spans[axis].stop)
    joined = Part(tuple(spans), sum(part.writes for part in parts))
    is_in_order = [i for span in by_axis[axis] for i in span] == list(spans[axis])
    own_axis = eqn.params["axis" if eqn.primitive.name == "stack" else "dimension"]
    is_same_axis = joined.along_cache(shape, range(len(shape)), None)[axis] == own_axis
    has_its_shape = [n for n in shape if n > 1] == [len(span) for span in spans if len(span) > 1]
    return [joined] if is_in_order and is_same_axis and has_its_shape else []


def _rewritten(jaxpr: Jaxpr, cache: Var, parts: dict[Var, Part], result: Var) -> Jaxpr:
    """Makes `result` by writing to the cache, unless XLA would then have to copy it.

    It would if a write did not depend on the parts that were read before it.
    """
    written, eqns = _on_the_way(jaxpr.eqns, parts, result), list[JaxprEqn]()
    unread, recent = set(written), set[Var]()
    # For each value, which of the `recent` reads it depends on.
    awaits = dict[Var, set[Var]]()

    def read(atoms: Sequence[Atom]) -> None:
        """As late as can be, so that a layer's keys and values come from one state of the cache."""
        for var in (var for var in variables(atoms) if var in unread):
            eqns.extend(_traced(partial(_read, parts[var], type_of(var).shape), [cache], var))
            unread.remove(var)
            recent.add(var)
            awaits[var] = {var}

    for eqn in jaxpr.eqns:
        is_replaced = not written.isdisjoint(eqn.outvars)
        if is_replaced and eqn.primitive.name != WRITE:
            continue
        read(eqn.invars)
        awaited = recent & set().union(*(awaits.get(var, ()) for var in variables(eqn.invars)))
        if not is_replaced:
            awaits.update(dict.fromkeys(eqn.outvars, awaited))
            eqns.append(eqn)
        elif awaited == recent:
            (var,), before, cache = eqn.outvars, cache, Var(type_of(cache))
            write = partial(_write, parts[var], type_of(var).shape)
            eqns.extend(_traced(write, [before, *eqn.invars[1:]], cache))
            recent.clear()
        else:
            return jaxpr
    read(jaxpr.outvars)
    return jaxpr.replace(eqns=eqns)


def _on_the_way(eqns: Sequence[JaxprEqn], parts: dict[Var, Part], result: Var) -> set[Var]:
    """The written parts that go into `result`. No two of their writes overlap."""
    found = {result}
    for eqn in reversed(eqns):
        if eqn.primitive.name != WRITE and not found.isdisjoint(eqn.outvars):
            found.update(var for var in variables(eqn.invars) if parts[var].writes)
    return found


def _read(part: Part, shape: tuple[int, ...], cache: Array) -> Array:
    starts, stops = zip(*((span.start, span.stop) for span in part.spans))
    return lax.slice(cache, starts, stops).reshape(shape)


def _write(part: Part, shape: tuple[int, ...], cache: Array, new: Array, *starts: Array) -> Array:
    # A start that is out of bounds must be clamped to the part, and not to the whole cache.
    inside = [jnp.clip(i.astype(int), 0, n - m) for i, n, m in zip(starts, shape, new.shape)]
    corner = [span.start + i for span, i in zip(part.spans, part.along_cache(shape, inside, 0))]
    new = new.reshape(part.along_cache(shape, new.shape, 1))
    return lax.dynamic_update_slice(cache, new, corner, allow_negative_indices=False)


def _traced(fn: Callable[..., Array], operands: Sequence[Atom], result: Var) -> list[JaxprEqn]:
    """Equations that set `result` to `fn(*operands)`."""
    (*eqns, last), _ = inline_jaxpr(jax.make_jaxpr(fn)(*map(type_of, operands)), operands, ())
    return [*eqns, last.replace(outvars=[result])]

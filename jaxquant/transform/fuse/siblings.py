"""Groups the chains whose products read one input, so that they can run in one call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import Literal

from jaxquant.transform.fuse.chains import Chain
from jaxquant.transform.scope import Atom, Scope

MOST_SIBLINGS = 4


def find_siblings(scope: Scope, chains: Iterable[Chain]) -> Iterator[list[Chain]]:
    """Groups of two or more, each of which can run when its first chain would."""
    by_input = defaultdict(list)
    for chain in sorted(chains, key=lambda chain: chain.positions[-1]):
        by_input[chain.x].append(chain)
    for first, *others in by_input.values():
        group = [first]
        for chain in others:
            group += [chain] * (len(group) < MOST_SIBLINGS and _can_join(scope, chain, group))
        if len(group) > 1:
            yield group


def gate_of(chain: Chain, group: Sequence[Chain]) -> int | None:
    """The sibling whose result the chain's program reads, as a gated MLP's does."""
    whole = chain.after.whole if chain.after else ()
    return next((i for i, sibling in enumerate(group) if sibling.result in whole), None)


def _can_join(scope: Scope, chain: Chain, group: Sequence[Chain]) -> bool:
    gate, start = gate_of(chain, group), group[0].positions[-1]
    terms: list[Atom] = [link.term for link in chain.affine]
    terms += [chain.residual] if chain.residual else []
    if chain.after:
        terms += chain.after.by_channel
        terms += [x for x in chain.after.whole if gate is None or x is not group[gate].result]
    return all(_is_ready(scope, term, start) for term in terms)


def _is_ready(scope: Scope, atom: Atom, position: int) -> bool:
    """Whether a value is made before a position, or can be from weights, as a bias's reshape is."""
    if isinstance(atom, Literal) or scope.made_at.get(atom, -1) < position:
        return True
    eqn = scope.makers[atom]
    is_plain = not (scope.is_activation(atom) or eqn.effects)
    return is_plain and all(_is_ready(scope, each, position) for each in eqn.invars)

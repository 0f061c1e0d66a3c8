"""Which weights `tune` can reach, in which way, and why not the others."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from jaxquant.arrays import Role
from jaxquant.transform.plan import Plan
from jaxquant.transform.sites import LookupSite, MatmulSite, Weight
from jaxquant.transform.stepwise import entered_sites
from jaxquant.tuning.reads import placements

LOOKED_UP = "it is only looked up, so no inputs tell one rounding from another"
STORED, LEARNED = "it was stored already", "it learns its range"
PARTNERED = "it shares its scales with another weight"
# These follow from the recipe, so they deserve no warning.
EXPECTED = LOOKED_UP, STORED, LEARNED, PARTNERED
UNREACHED = "no batch gave it inputs on which another rounding did better"


@dataclass(frozen=True)
class Reach:
    """Sorts the weights by how they can be tuned. Tied leaves go by the first one's position.

    Attributes:
        single: Those whose matrices are each used once, at the same turn for every batch.
        shared: The others that can be tuned, whose inputs are gathered over whole calls.
        plain: Why each of the remaining weights keeps plain rounding.
        may_gain_basis: Those that may be given a rotation or a scaling that they do not have.
    """

    single: set[int]
    shared: set[int]
    plain: dict[int, str]
    may_gain_basis: set[int]

    @classmethod
    def of(cls, plan: Plan, owners: Sequence[int]) -> "Reach":
        entered, sites = entered_sites(plan.walk.root), plan.walk.sites
        uses = Counter(owners[piece.leaf] for site in sites for piece in site.view.pieces())
        plain = {owners[i]: LOOKED_UP for i, weight in plan.weights.items() if weight.spec}
        plain |= {
            owners[i]: "a quantized call inside this one uses it"
            for i, weight in plan.claimed.items()
            if weight.spec
        }
        single, shared, keeps_basis = set[int](), set[int](), set[int]()
        group_counts = defaultdict[int, set[int]](set)
        for site in (site for site in sites if not isinstance(site, LookupSite)):
            for leaf, placement in placements(site, plan.weights):
                weight, owner, around = plan.weights[leaf], owners[leaf], entered.get(site)
                # A basis needs a matmul that takes all of the weight's inputs, as floats.
                is_deep = placement and len(placement.rows) == weight.layout.size(Role.CONTRACT)
                is_dynamic = isinstance(site, MatmulSite) and site not in plan.static.inputs
                if not (is_dynamic and is_deep and weight.spec and not weight.spec.portable):
                    keeps_basis.add(owner)
                if weight.spec is None:
                    continue
                if cause := _why_fixed(weight):
                    plain[owner] = cause
                elif around is None:
                    plain[owner] = "it is used inside shard_map"
                elif placement is None:
                    plain[owner] = f"its {site.kind} does not read it as it is stored"
                else:
                    group_counts[owner].add(site.eqn.params.get("feature_group_count", 1))
                    is_once = uses[owner] == 1 and not around.is_conditional
                    is_in_step = set(dict(site.view.indexed())) == set(around.scans)
                    (single if is_once and is_in_step else shared).add(owner)
        mixed = {owner for owner, counts in group_counts.items() if len(counts) > 1}
        tuned = (single | shared) - mixed
        plain |= dict.fromkeys(mixed, "its uses differ in their number of groups")
        plain = {leaf: cause for leaf, cause in plain.items() if leaf not in tuned}
        return cls(single - shared, shared - mixed, plain, tuned - keeps_basis)

    def check(self, paths: Sequence[str]) -> None:
        """Raises if nothing can be tuned, and warns of products whose weights are out of reach."""
        lines = {leaf: f"\n  {paths[leaf]!r}: {cause}" for leaf, cause in self.plain.items()}
        if not (self.single or self.shared):
            causes = "".join(list(lines.values())[:10])
            raise ValueError(f"There is nothing to tune, so use jq.convert.{causes}")
        if missed := [lines[leaf] for leaf in lines if self.plain[leaf] not in EXPECTED]:
            warnings.warn(f"Some weights keep plain rounding.{''.join(missed[:10])}", stacklevel=2)


def _why_fixed(weight: Weight) -> str | None:
    """Why tuning must leave a weight's codes as they are, if it must."""
    if weight.is_stored:
        return STORED
    if weight.spec and weight.spec.learn:
        return LEARNED
    return None if weight.partner is None else PARTNERED

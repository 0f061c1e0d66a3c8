"""Recipes: which weights and activations get which format."""

import enum
import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jaxquant._errors import suggestion, unknown
from jaxquant.arrays import Spec
from jaxquant.scale_table import ScaleTable


class Inherit(enum.Enum):
    FROM_RECIPE = enum.auto()

    def __repr__(self) -> str:
        return "<from the recipe>"


@dataclass(frozen=True)
class Rule:
    """An exception to a recipe: other formats for the weights whose path matches a pattern.

    Attributes:
        pattern: Matches a whole path such as `params/layer_0/q/kernel`. Within a segment, `*`, `?`
            and `[0-3]` work as in a shell; the segment `**` stands for any number of segments.
        weights: Their format. None leaves them float.
        activations: The format of the activations that they multiply. By default the recipe's, or
            float if `weights` is None.

    Examples:
        >>> import jaxquant as jq
        >>> recipe = jq.Recipe(jq.Spec("int4"), rules=[jq.Rule("**/head/*", jq.Spec("int8"))])
        >>> print(recipe.formats("params/head/kernel")[0])
        int8
    """

    pattern: str
    weights: Spec | None
    activations: Spec | Inherit | None = Inherit.FROM_RECIPE

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            raise TypeError(f"A rule's pattern must be a string, got {self.pattern!r}.")
        _check_spec(f"Rule {self.pattern!r}: weights", self.weights)
        if self.activations is not Inherit.FROM_RECIPE:
            _check_spec(f"Rule {self.pattern!r}: activations", self.activations)


@dataclass(frozen=True)
class Recipe:
    """How to quantize a model: the formats of its weights, activations and gradients.

    Attributes:
        weights: The format of each weight that no rule matches. None leaves them float.
        activations: The format of the other input of each matmul and convolution with a weight.
        static: Takes activations' ranges from `ranges=`, not from each call's values.
        rules: `Rule`s, or tuples of their arguments. The first that matches a weight wins.
        scale_table: Also rounds the values between layers, as this table says. Needs `static`.
        gradients: The format of the backward pass's products, in calls with a `rounding_key`.

    Examples:
        >>> import jaxquant as jq
        >>> recipe = jq.Recipe(jq.Spec("int4"), jq.Spec("int8"), rules=[("**/head/*", None)])
        >>> print(*recipe.formats("params/body/kernel"), *recipe.formats("params/head/kernel"))
        int4 int8 None None
    """

    weights: Spec | None = None
    activations: Spec | None = None
    static: bool = False
    rules: Sequence[Any] = ()
    gradients: Spec | None = None
    scale_table: ScaleTable | None = None

    def __post_init__(self) -> None:
        _check_spec("weights", self.weights)
        _check_spec("activations", self.activations)
        rules = tuple(map(_as_rule, self.rules))
        object.__setattr__(self, "rules", rules)
        _check_spec("gradients", self.gradients)
        if self.scale_table and not self.static:
            raise ValueError("A scale_table needs static=True.")
        for spec in (self.gradients, self.activations, *(rule.activations for rule in rules)):
            if isinstance(spec, Spec) and spec.rotate:
                raise ValueError("rotate=True is for weights, whose basis their inputs take too.")
        for spec in (self.activations, *(rule.activations for rule in rules)):
            if isinstance(spec, Spec) and spec.learn and not self.static:
                raise ValueError(f"Activations with learn={spec.learn!r} need static=True.")
            if isinstance(spec, Spec) and self.static and (spec.group_size or spec.search):
                raise ValueError(
                    f"A static site has one range, so no groups or search; got {spec!r}."
                )

    @property
    def learns_ranges(self) -> bool:
        """Whether any of its formats has a range that is trained."""
        specs = (spec for each in (self, *self.rules) for spec in (each.weights, each.activations))
        return any(isinstance(spec, Spec) and spec.learn for spec in specs)

    @property
    def keeps_ranges(self) -> bool:
        """Whether calls need `ranges=`, because ranges are static or learned."""
        return self.static or self.learns_ranges

    def formats(self, path: str) -> tuple[Spec | None, Spec | None]:
        """Looks up the formats for one weight.

        Args:
            path: The weight's path, such as `params/head/kernel`.

        Returns:
            The format of the weight, and that of the activations that it multiplies. None is float.

        Examples:
            >>> import jaxquant as jq
            >>> jq.Recipe(jq.Spec("int8"), rules=[("head/*", None)]).formats("head/kernel")
            (None, None)
        """
        for rule in self.rules:
            if matches(rule.pattern, path):
                inherited = rule.weights and self.activations
                inherits = rule.activations is Inherit.FROM_RECIPE
                return rule.weights, inherited if inherits else rule.activations
        return self.weights, self.activations

    def check_rules(self, weights: Collection[str], leaves: Collection[str]) -> None:
        """Checks that every rule matches something.

        Args:
            weights: The paths that a rule can give a format.
            leaves: All paths, any of which a rule can keep float.

        Raises:
            ValueError: If a rule matches none.

        Examples:
            >>> import jaxquant as jq
            >>> jq.Recipe(rules=[("head/*", None)]).check_rules([], ["head/bias"])
        """
        for rule in self.rules:
            paths = weights if rule.weights else leaves
            if not any(matches(rule.pattern, path) for path in paths):
                raise ValueError(
                    f"The rule {rule.pattern!r} matches no weight.{suggestion(rule.pattern, paths)}"
                    " A pattern must match the whole path; '**' stands for any number of segments."
                )


def matches(pattern: str, path: str) -> bool:
    """Whether a rule's pattern matches a whole path; see `Rule`."""
    segments = path.split("/")
    ends = {0}  # Where in the path the pattern so far can end.
    for part in pattern.split("/"):
        if part == "**":
            ends = set(range(min(ends, default=len(segments) + 1), len(segments) + 1))
        else:
            ends = {i + 1 for i in ends - {len(segments)} if fnmatch.fnmatchcase(segments[i], part)}
    return len(segments) in ends


def _as_rule(rule: object) -> Rule:
    if isinstance(rule, Rule):
        return rule
    if not isinstance(rule, tuple | list) or len(rule) not in (2, 3):
        raise TypeError(f"Each rule must be a Rule or (pattern, spec), got {rule!r}.")
    return Rule(*rule)


def _check_spec(name: str, spec: object) -> None:
    if not isinstance(spec, Spec | None):
        raise TypeError(f"{name} must be None or a Spec such as Spec('int8'), got {spec!r}.")


_INT8 = Spec("int8")
_INT4 = Spec("int4", group_size=32, search=True, rotate=True)

PRESETS = {
    "w8": Recipe(_INT8),
    "w4": Recipe(_INT4),
    # Without the rotation, a language model's outlier channels would drown the rest of their row.
    "w8a8": Recipe(Spec("int8", rotate=True), _INT8),
    "w4a8": Recipe(_INT4, Spec("int8", group_size=32)),
    "w8a8-static": Recipe(_INT8, Spec("int8", symmetric=False), static=True),
    "w8a8-full": Recipe(_INT8, _INT8, static=True, scale_table=ScaleTable()),
    # What XNNPACK runs: no negative scales, and inputs with a zero point for each row.
    "litert-w8a8": Recipe(_INT8, Spec("int8", symmetric=False)),
    "litert-w4a8": Recipe(Spec("int4", group_size=32), Spec("int8", symmetric=False)),
    "fp8": Recipe(Spec("fp8_e4m3"), Spec("fp8_e4m3")),
    "nf4": Recipe(Spec("nf4", group_size=64, rotate=True)),
    "mxfp8": Recipe(Spec("mxfp8")),
    **{name: Recipe(Spec(name, rotate=True)) for name in ("mxfp4", "nvfp4")},
    **{name: Recipe(Spec(name)) for name in ("q4_0", "q8_0", "q4_k")},
    # What a Hugging Face folder holds as compressed-tensors.
    "hf-w4": Recipe(Spec("int4", group_size=32, search=True, portable=True)),
    "hf-w8": Recipe(Spec("int8", portable=True)),
    "hf-w8a8": Recipe(Spec("int8", portable=True), Spec("int8")),
    "hf-fp8": Recipe(Spec("fp8_e4m3", portable=True), Spec("fp8_e4m3")),
}


def preset(name: str) -> Recipe:
    """Looks up a preset's recipe, to read it or to change it.

    Args:
        name: Such as `"w4a8"`.

    Returns:
        Its `Recipe`. `dataclasses.replace` makes a variant of it.

    Examples:
        >>> import jaxquant as jq
        >>> jq.preset("w4a8").weights.bits
        4
    """
    if not isinstance(name, str):
        raise TypeError(f"Expected a Recipe or the name of a preset, got {name!r}.")
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name]


def as_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else preset(recipe)

"""What property tests draw."""

import jax.numpy as jnp
from hypothesis import strategies as st

from jaxquant import Spec
from jaxquant.arrays.formats import FORMATS, Integer

FLOATS = st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16])


@st.composite
def specs(draw, formats=tuple(FORMATS), group_sizes=(32, None, 16, 48, 5, 128)):
    name = draw(st.sampled_from(formats))
    if FORMATS[name].group_size:
        return Spec(name)
    options = {"group_size": draw(st.sampled_from(group_sizes))}
    if options["group_size"] is None:
        options["per_tensor"] = draw(st.booleans())
    if isinstance(FORMATS[name], Integer):
        options["symmetric"] = draw(st.booleans())
    return Spec(name, **options)

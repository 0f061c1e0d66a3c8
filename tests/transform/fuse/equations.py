import jax

from jaxquant.transform.inlining import inline_jaxpr, needed_for


def equations(fn, *args):
    """Those that a call's results need, with our own operations left whole."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    eqns, results = inline_jaxpr(jaxpr, jaxpr.invars, ("jit",), ("claim", "surrogate"))
    return needed_for(results, eqns)

"""Keras 3 models, on the JAX backend, as functions of weights that have Keras's own names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import keras

from jaxquant._errors import suggestion
from jaxquant.transform import Quantized
from jaxquant.transform.quantized import check_quantized
from jaxquant.tree import numbered

__all__ = ["generate_with", "split"]

Arrays = Mapping[str, Any]


def split(model: keras.Layer) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """Splits a Keras model into a pure function and its weights, ready for `jq.quantized`.

    The function is called as `fn(weights, *args, **kwargs)`, and passes the other arguments on to
    the model. It has two keywords of its own:

    - `method` names another method to call, such as `"generate_step"`.
    - `state` is for a call that changes variables, as batch norm and dropout do in training. The
      call then returns its result and a dict of the new values, to pass as the next call's
      `state`. The first call takes `{}`.

    Args:
        model: A model or a layer that has been built. It is never changed.

    Returns:
        The function, and a dict of all the weights by their `path` in Keras, such as
        `"head/kernel"`. Where paths repeat, the later ones end in `#2`, `#3` and so on.

    Examples:
        >>> import jaxquant as jq
        >>> import keras
        >>> x = keras.Input((64,))
        >>> model = keras.Model(x, keras.layers.Dense(8, name="head")(x))
        >>> fn, weights = jq.keras.split(model)
        >>> jq.convert(jq.quantized(fn, "w8"), weights, keras.ops.ones((2, 64)))["head/kernel"]
        QArray(int8, shape=(64, 8), dtype=float32)
    """
    if keras.config.backend() != "jax":
        raise ValueError(
            f"Keras runs on {keras.config.backend()}. Set KERAS_BACKEND=jax before importing it."
        )
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Expected a Keras model or layer, got {model!r}.")
    if not model.built:
        raise ValueError(f"{model.name!r} is not built, so it has no weights. Call it once first.")
    named_weights = _by_path(model.weights)

    def call(
        weights: Arrays,
        /,
        *args: Any,
        method: str = "__call__",
        state: Arrays | None = None,
        **kwargs: Any,
    ) -> Any:
        variables = named_weights | _seeds(model)
        values = {**weights, **(state or {})}
        _check_names(values, named_weights, variables)
        mapping = [
            (variables[name], x if variables[name].trainable else jax.lax.stop_gradient(x))
            for name, x in values.items()
        ]
        with keras.StatelessScope(mapping) as scope:
            before = {name: scope.get_current_value(v) for name, v in variables.items()}
            result = getattr(model, method)(*args, **kwargs)
        after = {name: scope.get_current_value(v) for name, v in variables.items()}
        changed = {name: x for name, x in after.items() if x is not before[name]}
        if state is not None:
            return result, {**state, **changed}
        if changed:
            raise ValueError(
                f"This call changes the variable {next(iter(changed))!r}. "
                "Pass state={}, and it returns its result and the new state."
            )
        return result

    call.__name__ = model.name
    return call, {name: variable.value for name, variable in named_weights.items()}


def generate_with(model: keras.Model, apply: Quantized, weights: Arrays, **kwargs: Any) -> None:
    """Makes the `generate` method of a KerasHub language model run in low precision.

    The model's `compile` undoes this, so choose the sampler first.

    Args:
        model: A `keras_hub.models.CausalLM` or `Seq2SeqLM`.
        apply: The quantized function of this model, from `split` and `jq.quantized`.
        weights: Its weights, usually from `jq.convert` or `jq.tune`.
        **kwargs: Keywords for `apply`, such as `ranges`.

    Examples:
        >>> import jaxquant as jq
        >>> from keras_hub.models import GPT2Backbone, GPT2CausalLM
        >>> import numpy as np
        >>> model = GPT2CausalLM(GPT2Backbone(100, 1, 2, 32, 64))
        >>> prompt = {"token_ids": np.ones((1, 8), int), "padding_mask": np.arange(8)[None] < 3}
        >>> fn, weights = jq.keras.split(model)
        >>> apply = jq.quantized(fn, "w8a8")
        >>> jq.keras.generate_with(model, apply, jq.convert(apply, weights, prompt))
        >>> model.generate(prompt, stop_token_ids=None)["token_ids"].shape
        (1, 8)
    """
    check_quantized(apply)
    if not hasattr(model, "generate_step"):
        raise TypeError(f"Expected a KerasHub model that generates, got {model!r}.")
    run = jax.jit(apply, static_argnames=("method", "stop_token_ids"))

    def generate(inputs: Any, stop_token_ids: Sequence[int] | None = None) -> Any:
        seeds = _seeds(model)
        outputs, state = run(
            weights,
            inputs,
            method="generate_step",
            stop_token_ids=None if stop_token_ids is None else tuple(stop_token_ids),
            state={name: seed.value for name, seed in seeds.items()},
            **kwargs,
        )
        for name, seed in seeds.items():
            seed.assign(state[name])
        return outputs

    model.generate_function = generate


def _by_path(variables: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
    return dict(zip(numbered(variable.path for variable in variables), variables))


def _seeds(model: keras.Layer) -> dict[str, keras.Variable]:
    """The variables that are not weights. KerasHub keeps its sampler's apart from the model's."""
    weights = set(map(id, model.weights))
    of_sampler = getattr(getattr(model, "sampler", None), "variables", ())
    return _by_path([v for v in (*model.variables, *of_sampler) if id(v) not in weights])


def _check_names(given: Arrays, needed: Arrays, known: Arrays) -> None:
    """Keras would silently read its own float value of a weight that is missing."""
    if missing := [name for name in needed if name not in given]:
        raise ValueError(
            f"The weights lack the model's {missing[0]!r}.{suggestion(missing[0], given)} "
            "Keras numbers unnamed layers in the order in which a process makes them, so name "
            "them, or call keras.backend.clear_session() before building the model."
        )
    if extra := [name for name in given if name not in known]:
        raise ValueError(f"The model has no variable {extra[0]!r}.{suggestion(extra[0], known)}")

"""The four primitives that devplace adds to a jaxpr. `_on` and `_nojit` have their rules."""

import jax

from devplace._compat import jaxprs

placed_p = jaxprs.Primitive("placed")
"""Runs its parameter `program`. It is the one way in which a tag enters a jaxpr."""
placed_p.multiple_results = True
placed_p.def_effectful_abstract_eval(
    lambda *_, program, **__: (program.jaxpr.out_avals, jaxprs.positional_effects(program.jaxpr))
)

transfer_p = jaxprs.Primitive("transfer")
"""Moves its operand to the site `to`; or, if there is a second operand, to where that one is.

With `transposed`, the operand is the cotangent of a value that was moved there.
"""
transfer_p.def_abstract_eval(lambda x, *_, **__: x)

anchor_p = jaxprs.Primitive("anchor")
"""An empty array beside its operand.

A cotangent must go back to where a transferred value came from. Saving the value itself would
keep it alive until the backward pass, so its anchor is saved instead.
"""
anchor_p.def_abstract_eval(lambda x: jax.core.ShapedArray((0,), bool))

python_p = jaxprs.Primitive("nojit")
"""Calls its parameter `function` between segments. The results have the types `avals`."""
python_p.multiple_results = True
python_p.def_abstract_eval(lambda *_, function, avals: avals)

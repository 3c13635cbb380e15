import jax
import numpy as np

from jaxsched.runtime.kernels.call import kernel

UNOPTIMISED = {"xla_backend_optimization_level": 0}  # for a reference, which runs once


def plain(tree):
    def unwrap(x):
        return np.asarray(jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x)

    return jax.tree.map(unwrap, tree)


def assert_as_xla(function, *arguments, in_axes=0, lanes=(1, 8), rtol=0.0, atol=0.0):
    """The kernel gives what `jit(vmap)` gives, and exactly the same for each number of lanes."""
    expected = plain(jax.jit(jax.vmap(function, in_axes), compiler_options=UNOPTIMISED)(*arguments))
    results = [plain(jax.jit(kernel(function, in_axes, lanes=width))(*arguments)) for width in lanes]
    for result in results:
        assert jax.tree.structure(result) == jax.tree.structure(expected)
        named = jax.tree.leaves_with_path(result)
        for (path, got), wanted, first in zip(
            named, jax.tree.leaves(expected), jax.tree.leaves(results[0]), strict=True
        ):
            name = jax.tree_util.keystr(path)
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=name, strict=True)
            np.testing.assert_array_equal(got, first, err_msg=f"{name}, between numbers of lanes")

"""The script's pytree classes are registered as in the caller."""

import dataclasses

from runner import run, tell

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

jax.config.update("jax_numpy_rank_promotion", "warn")


class Net(nn.Module):
    width: int = 2

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width, kernel_init=nn.initializers.ones)(x).sum()


class State(train_state.TrainState):
    extra: float = 3.0
    label: str = flax.struct.field(pytree_node=False, default="a")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Params:
    w: float
    b: float


def trial(width):
    net, x = Net(width), jnp.ones(2)
    state = jax.jit(lambda s: s)(
        State.create(apply_fn=None, params={}, tx=optax.sgd(1), extra=5.0, label="b")
    )
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.flatten_with_path(Params(1, 2))[0]]
    value = float(net.apply(net.init(jax.random.key(0), x), x))
    return [value, float(state.extra), state.label, paths, jax.config.jax_numpy_rank_promotion]


tell(run(trial, [3]))

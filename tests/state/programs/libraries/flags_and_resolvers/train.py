"""Abseil's flags, Gymnasium's environments and OmegaConf's resolvers arrive."""

from runner import run, tell

import gymnasium
import net
from absl import flags
from omegaconf import OmegaConf

FLAGS = flags.FLAGS
flags.DEFINE_integer("epochs", 1, "")
FLAGS(["train", "--epochs=5", "--width=7"])
gymnasium.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=9)
OmegaConf.register_new_resolver("twice", lambda n: 2 * n)
cfg = OmegaConf.create({"size": "${twice:4}"})


def trial(_):
    return [FLAGS.epochs, net.width(), gymnasium.make("Mine-v0").spec.max_episode_steps, cfg.size]


tell(run(trial, [0, 1]))

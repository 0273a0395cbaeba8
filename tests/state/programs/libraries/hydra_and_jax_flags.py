"""Hydra's config and JAX's flags reach a trial."""

import sys

from runner import run, tell

import hydra
import jax
from hydra.core.hydra_config import HydraConfig

sys.argv[1:] = ["--jax_enable_x64=true"]
jax.config.parse_flags_with_absl()
sys.argv[1:] = ["hydra.job.name=mine"]


@hydra.main(version_base=None)
def main(_):
    tell(run(lambda _: [HydraConfig.get().job.name, jax.config.jax_enable_x64], [0]))


main()

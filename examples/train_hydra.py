"""An ordinary Hydra application, which knows nothing of isolate. To sweep it:

python train_hydra.py -m lr=1e-3,1e-2 hidden=32,128 hydra/launcher=isolate hydra.launcher.per_device=4
"""

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

from train_script import train

ConfigStore.instance().store(name="config", node={"lr": 1e-2, "hidden": 64, "epochs": 20})


@hydra.main(version_base=None, config_name="config")
def main(config):
    return train(config.lr, config.hidden, config.epochs, HydraConfig.get().runtime.output_dir)


if __name__ == "__main__":
    main()

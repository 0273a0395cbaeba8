"""A variable's name does not decide whose value a trial sees."""

import isolate
from runner import tell

import config

config.load(STRATEGY="kfold")
tell(isolate.launch(lambda: [config.STRATEGY, config.WHO], ranks=2, devices="cpu"))

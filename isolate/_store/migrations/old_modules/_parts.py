"""`isolate._parts`, which pickles of the first release name. This folder is on `isolate.__path__`."""

import sys
from types import ModuleType

import isolate
from isolate._store.migrations.old_names import OLD_NAMES

for _name, (_module, _old_name) in OLD_NAMES.items():
    vars(sys.modules.setdefault(_module, ModuleType(_module)))[_old_name] = getattr(isolate, _name)

"""A module's list has an item that cannot be sent, and must not arrive empty."""

import threading

from runner import run

import store

store.ITEMS.extend([1, threading.Lock()])
run(store.count, [0])

"""A spawned process misses what is changed under the main guard."""

import multiprocessing

import isolate

import numpy  # noqa: F401  (a variant uses it)
import config

TABLE = {}


def trial(_):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(config.size)


def main():
    pass  # in main
    isolate.map(trial, [0])


if __name__ == "__main__":
    pass  # in the guard
    main()

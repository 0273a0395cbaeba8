"""Keras objects keep their registrations and attributes."""

import gc

import isolate
from runner import run, tell

import keras
import numpy


def is_frozen(*modules):
    # The collector lists only what was made since the template froze its objects.
    return not {id(obj) for obj in gc.get_objects()} & set(map(id, modules))


keras.utils.set_random_seed(0)
keras.config.set_epsilon(0.5)


@keras.saving.register_keras_serializable("mine")
class Double(keras.layers.Layer):
    def call(self, x):
        return x * 2


class Scaled(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.temperature, self.shifts = 1.0, [0.0]

    def call(self, x):
        return x / self.temperature + self.shifts[0]


x, teacher, layer = numpy.full((1, 1), 8, "float32"), Scaled(), Double()
teacher(x), layer(x)
teacher.temperature, teacher.shifts = 4.0, [1.0]
keras.Sequential([keras.Input((1,)), layer]).save("saved.keras")


def trial(_):
    assert isolate.current().index is None or is_frozen(keras)
    outputs = [float(model(x)[0, 0]) for model in (keras.models.load_model("saved.keras"), teacher, layer)]
    return [*outputs, keras.config.epsilon()], teacher


((values, returned),) = run(trial, [0])
tell([values, returned.temperature])

"""Tune a small Keras model on scikit-learn's digits, with as many 1 GB trials on each GPU as fit."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import isolate

images, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split((images / 16).astype("float32"), labels, random_state=0)


def train(lr, hidden):
    model = keras.Sequential([keras.layers.Dense(hidden, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(lr), "sparse_categorical_crossentropy", metrics=["accuracy"])
    progress = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: isolate.report(**logs))
    model.fit(x_train, y_train, batch_size=128, epochs=15, verbose=0, callbacks=[progress])
    return model.evaluate(x_test, y_test, verbose=0, return_dict=True)["accuracy"]


results = isolate.map(train, {"lr": [3e-3, 3e-2], "hidden": [32, 128]}, memory="1GB", seed=0)

for trial in results.trials:
    print(f"{trial.params}: {trial.value:.4f}")
best = results.best("max")
print(f"Best: {best.params}, held-out accuracy {best.value:.4f}")

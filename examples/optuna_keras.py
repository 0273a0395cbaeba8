"""An Optuna study for a small Keras model, pruned by optuna-integration's callback. Each trial gets 1 GB."""

import keras
import optuna
from optuna_integration import KerasPruningCallback
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import isolate

images, labels = load_digits(return_X_y=True)
x_train, x_valid, y_train, y_valid = train_test_split((images / 16).astype("float32"), labels, random_state=0)


def objective(trial):
    hidden = trial.suggest_int("hidden", 16, 128, log=True)
    optimizer = keras.optimizers.Adam(trial.suggest_float("lr", 1e-4, 1e-1, log=True))
    model = keras.Sequential([keras.layers.Dense(hidden, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(
        x_train,
        y_train,
        validation_data=(x_valid, y_valid),
        batch_size=128,
        epochs=8,
        verbose=0,
        callbacks=[KerasPruningCallback(trial, "val_accuracy")],
    )
    return history.history["val_accuracy"][-1]


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=1),
)
isolate.optimize(study, objective, n_trials=6, memory="1GB", seed=0)

pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"Pruned {len(pruned)} of {len(study.trials)} trials")
print(f"Best: {study.best_params}, validation accuracy {study.best_value:.4f}")

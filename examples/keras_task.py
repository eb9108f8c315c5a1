"""A Keras 3 model, on Keras's torch backend, trained as a task. It needs pip install '.[keras]'.

    oarlock train examples/keras_task.py --nproc 2 --output-dir runs/keras
    python examples/keras_task.py runs/keras/model.safetensors digits.keras

The second command writes the result as a Keras file, which any backend can load.
"""

import os
import sys

os.environ["KERAS_BACKEND"] = "torch"  # Keras reads this once, when it is imported

import keras
from safetensors.torch import load_file
from torch.nn import functional as F

import oarlock
from oarlock.compat.keras import KerasModule
from oarlock.tasks import digits


def classifier(dropout=0.1):
    return keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Dropout(dropout),
            keras.layers.Dense(10),
        ]
    )


class KerasDigits(oarlock.Task):
    def __init__(self, dropout: float = 0.1):
        self.dropout = dropout

    def model(self):
        return KerasModule(classifier(self.dropout))

    def dataset(self, split):
        return digits.Digits().dataset(split)

    def loss(self, output, batch):
        return F.cross_entropy(output, batch[1])

    def metrics(self, output, batch):
        return {"accuracy": oarlock.Mean((output.argmax(1) == batch[1]).sum(), len(output))}

    def defaults(self):
        return {"batch_size": 64, "micro_batch_size": 32, "epochs": 5, "optimizer": "adamw", "lr": 0.01}


def trained(weights_file):
    model = classifier()
    KerasModule(model).load_state_dict(load_file(weights_file))
    return model


if __name__ == "__main__":
    weights_file, keras_file = sys.argv[1:]
    trained(weights_file).save(keras_file)

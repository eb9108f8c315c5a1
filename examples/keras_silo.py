"""A TensorFlow silo, data-parallel over two logical devices. It needs pip install '.[tensorflow]'.

    oarlock fed init study --silos north,south
    oarlock fed serve study examples/keras_silo.py --rounds 5 --lr 0.2
    oarlock fed join study/invites/north.json examples/keras_silo.py --set site=0
    oarlock fed join study/invites/south.json examples/keras_silo.py --set site=1

Each site has half of the handwritten digits. Only NumPy arrays pass between TensorFlow and Oarlock.
"""

import os
from functools import cache

import numpy as np

import oarlock
from oarlock.tasks import digits

SETTINGS = {"lr", "batch_size", "seed", "shuffle", "local_epochs"}


@cache
def tensorflow():
    """Started on first use: Oarlock forks after importing this file, and TensorFlow does not survive that."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf, keras, tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


class KerasSilo(oarlock.fed.ArraySilo):
    def __init__(self, site: int = 0, sites: int = 2):
        if not 0 <= site < sites:
            raise oarlock.BadInput(f"site={site} is not one of {sites} sites; use 0 to {sites - 1}")
        self.part = slice(site, None, sites)
        tf, keras, self.strategy = tensorflow()
        with self.strategy.scope():
            layers = [keras.layers.Dense(32, "tanh", name="hidden"), keras.layers.Dense(10, name="logits")]
            self.model = keras.Sequential([keras.Input((64,)), *layers], name="digits")
            self.optimizer = keras.optimizers.SGD()
            self.optimizer.build(self.model.trainable_variables)
        self.step = tf.function(self.step, reduce_retracing=True)

    def arrays(self):
        return {variable.path: variable.numpy() for variable in self.model.weights}

    def train(self, arrays, round):
        settings = round.settings
        if unknown := sorted(settings.keys() - SETTINGS):
            raise oarlock.BadInput(f"this silo runs plain SGD; start the coordinator without {unknown[0]}")
        self.load(arrays)
        self.optimizer.learning_rate = settings.get("lr", 0.01)
        images, labels = self.data("train")
        size, total = settings.get("batch_size", 32), 0.0
        for _ in range(settings["local_epochs"]):
            # Oarlock has seeded NumPy for this silo and round.
            order = (np.random.permutation if settings.get("shuffle", True) else np.arange)(len(labels))
            for start in range(0, len(order), size):
                batch = order[start : start + size]
                total += float(self.step(images[batch], labels[batch]))
        return self.arrays(), len(labels), {"loss": total / len(labels) / settings["local_epochs"]}

    def step(self, images, labels):
        """One update on a whole batch. Returns the sum of its losses."""
        tf, _, _ = tensorflow()

        def on_each_device():
            replica = tf.distribute.get_replica_context()
            mine = slice(replica.replica_id_in_sync_group, None, replica.num_replicas_in_sync)
            with tf.GradientTape() as tape:
                logits = self.model(images[mine], training=True)
                total = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels[mine], logits))
                # The devices' gradients are added up, so each divides by the size of the whole batch.
                loss = total / tf.cast(tf.size(labels), total.dtype)
            weights = self.model.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return total

        return self.strategy.reduce("sum", self.strategy.run(on_each_device), axis=None)

    def score(self, arrays):
        self.load(arrays)
        images, labels = self.data("val")
        tf, _, _ = tensorflow()
        logits = self.model(images).numpy()
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits).numpy()
        return {"loss": losses.mean(), "accuracy": (logits.argmax(1) == labels).mean()}, len(labels)

    def load(self, arrays):
        self.model.set_weights([arrays[variable.path] for variable in self.model.weights])

    def data(self, split):
        return [tensor.numpy()[self.part] for tensor in digits.Digits().dataset(split).tensors]

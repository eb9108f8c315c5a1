"""The built-in task `images`: classify images from class folders, IDX files, or a well-known dataset.

`classification` holds the task, `sources` recognises the data, `preprocessing` works out the model's input,
`samples` prepares the images, and `models` or `pretrained` builds the classifier.
"""

from oarlock.tasks.images.classification import Images

__all__ = ["Images"]

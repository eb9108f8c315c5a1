"""FedML's model `lr`, logistic regression. `oarlock convert` writes this module's path into settings files."""

from torch import nn

from oarlock.tasks.images import Images


class Logistic(Images):
    """One linear layer. As in FedML, a sigmoid comes before the cross-entropy."""

    def __init__(self, data_dir: str | None = None, dataset: str | None = None) -> None:
        super().__init__(data_dir, dataset, model="logistic")

    def model(self) -> nn.Module:
        return nn.Sequential(*super().model().children(), nn.Sigmoid())

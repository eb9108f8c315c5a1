"""What FedML's files call the model lr."""

from torch import nn

from oarlock.tasks.images import Images


class Logistic(Images):
    """One linear layer. As in FedML, a sigmoid comes before the cross-entropy."""

    def __init__(self, data_dir: str | None = None, dataset: str | None = None) -> None:
        super().__init__(data_dir, dataset, model="logistic")

    def model(self) -> nn.Module:
        return nn.Sequential(*super().model().children(), nn.Sigmoid())

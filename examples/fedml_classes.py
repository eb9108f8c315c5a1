"""Classes in FedML's style. Only the import line is Oarlock's.

oarlock fed simulate digits --lr 0.3 \
    --trainer examples/fedml_classes.py:Trainer --aggregator examples/fedml_classes.py:Server
"""

import torch

from oarlock.compat.fedml import ClientTrainer, ServerAggregator


class Trainer(ClientTrainer):
    def get_model_params(self):
        return self.model.cpu().state_dict()

    def set_model_params(self, model_parameters):
        self.model.load_state_dict(model_parameters)

    def train(self, train_data, device, args):
        self.model.to(device).train()
        optimizer = torch.optim.SGD(self.model.parameters(), lr=args.learning_rate)
        for _ in range(args.epochs):
            for inputs, labels in train_data:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(self.model(inputs.to(device)), labels.to(device)).backward()
                optimizer.step()


class Server(ServerAggregator):
    def get_model_params(self):
        return self.model.cpu().state_dict()

    def set_model_params(self, model_parameters):
        self.model.load_state_dict(model_parameters)

    def on_before_aggregation(self, updates):
        """Every silo weighs the same."""
        return super().on_before_aggregation([(1, state) for _, state in updates])

    def test(self, test_data, device, args):
        self.model.to(device).eval()
        right = sum(
            (self.model(inputs.to(device)).argmax(1).cpu() == labels).sum() for inputs, labels in test_data
        )
        print(f"round {args.round_idx}: {right} of {len(test_data.dataset)} right")

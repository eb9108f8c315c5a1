"""Optimizers that need whole tensors, in the weights' own precision, and a plain loop for several optimizers."""

import torch


class Shampoo(torch.optim.Optimizer):
    """Each value's update depends on the whole weight and gradient, and on where in them it lies."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                gradient, state = weight.grad.reshape(len(weight), -1), self.state[weight]
                if not state:
                    eyes = [torch.eye(size, dtype=weight.dtype) for size in gradient.shape]
                    state.update(sides=eyes, momentum=torch.zeros_like(weight), steps=0)
                left, right = state["sides"]
                left.add_(gradient @ gradient.T), right.add_(gradient.T @ gradient)
                direction = torch.linalg.solve(left, torch.linalg.solve(right, gradient, left=False))
                state["momentum"].lerp_((direction + 0.1 * direction.roll(1)).view_as(weight), 0.5)
                state["steps"] += 1
                weight.sub_(
                    state["momentum"] * (1 + weight.norm()).log() * group["lr"] / state["steps"] ** 0.5
                )


def plain_loop(task, make_optimizers, steps, batch_size=6, clip_norm=0.5, after_step=None):
    """Whole batches in order, in float64. Returns the model and the optimizers."""
    torch.manual_seed(0)
    model, data = task.model().double().train(), task.dataset("train")
    optimizers = made if isinstance(made := make_optimizers(model), list) else [made]
    starts = range(0, len(data), batch_size)
    for step in range(steps):
        start = starts[step % len(starts)]
        batch = task.collate([data[index] for index in range(start, min(len(data), start + batch_size))])
        loss = task.loss(task.forward(model, batch), batch)
        model.zero_grad()
        (loss.total / loss.count).backward()
        held = [
            each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]
        ]
        torch.nn.utils.clip_grad_norm_(held, clip_norm)
        for optimizer in optimizers:
            optimizer.step()
        if after_step:
            after_step(model, made, step + 1)
    return model, optimizers

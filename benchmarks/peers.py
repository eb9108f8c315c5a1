"""Contenders from other libraries, at their defaults. measuring.py runs this file in the peer's environment."""

import importlib
import json
import os
import sys

import workloads
from contenders import joined, plain_step, run_steps
from measuring import take_turns
from turns import Turns


def accelerate(library, task, steps, tick):
    accelerator = library.Accelerator(cpu=task.device == "cpu")
    device, model = joined(task), task.model()
    model, optimizer = accelerator.prepare(model, task.plain_optimizer(model.parameters()))
    assert accelerator.num_processes == int(os.environ["WORLD_SIZE"])
    run_steps(task, steps, tick, device, plain_step(task, model, optimizer, accelerator.backward))


def fabric(library, task, steps, tick):
    (
        fabric := library.Fabric(
            accelerator=task.device, strategy="ddp", devices=int(os.environ["WORLD_SIZE"])
        )
    ).launch()
    device, model = joined(task), task.model()
    model, optimizer = fabric.setup(model, task.plain_optimizer(model.parameters()))
    run_steps(task, steps, tick, device, plain_step(task, model, optimizer, fabric.backward))


def deepspeed(library, task, steps, tick, stage):
    device, model = joined(task), task.model()
    config = {"train_micro_batch_size_per_gpu": task.per_rank, "zero_optimization": {"stage": stage}}
    config |= {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    engine = library.initialize(
        model=model, optimizer=task.plain_optimizer(model.parameters()), config=config
    )[0]

    def step(batch):
        engine.backward(task.loss(engine(batch[0]), batch))
        engine.step()

    run_steps(task, steps, tick, device, step)


if __name__ == "__main__":
    name, arguments, workload, device, turns = json.loads(sys.argv[1])
    # Fabric knows a launcher by the first two. Accelerate would choose a number of threads itself.
    os.environ.update(TORCHELASTIC_RUN_ID="bench", GROUP_RANK="0", OMP_NUM_THREADS="1", DS_ACCELERATOR=device)

    def contender(*own):
        # Not before the fork, since an import may start CUDA.
        library = importlib.import_module({"fabric": "lightning_fabric"}.get(name, name))
        globals()[name](library, *own, *arguments)

    take_turns(Turns(**turns), contender, getattr(workloads, workload)(device))

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from federations import Classes
from fedml_files import EXAMPLES, config, converted
from harness import difference, final_weights

from oarlock import fed

MOVING = f"""
import copy, runpy

class Moving(runpy.run_path("{EXAMPLES}/fedml_classes.py")["Trainer"]):
    def get_model_params(self):
        state = copy.deepcopy(super().get_model_params())
        self.model.float().double()  # to autograd, the same as a trip from a GPU to the CPU and back
        return state
"""


def test_serve_and_join_with_ranks_train_on_the_partitions_that_a_simulation_samples(federation, capfd):
    # With a part in one batch, a silo's own order does not matter.
    path = config(train_args={"batch_size": 100}, data_args={"partition_method": "homo"})
    Path("own.yaml").write_text(yaml.safe_dump(converted(capfd, path, "--task=federations:Classes")[0]))
    real = federation("a,b")
    real.serve("Classes", cf=path, rank=0)
    for rank, silo in enumerate("ab", 1):
        real._start(silo, ["join", real.invite(silo), "own.yaml"], {"rank": rank, "output_dir": silo})
    simulated = fed.simulate(Classes, cf=path, nproc=1)
    assert difference(real.finish(), final_weights(simulated.output_dir)) < 1e-12
    assert [line["samples"] for line in real.rounds()] == [8] * 3


def test_fedmls_classes_train_under_ddp_in_a_hierarchical_silo_and_aggregate(federation):
    Path("config").mkdir()
    for rank, keys in enumerate([{"n_proc_per_node": 2}, {"learning_rate": 0.5}], 1):
        Path(f"config/silo_{rank}.yaml").write_text(yaml.safe_dump({"own_args": keys}))
    path = config(
        "config/fedml.yaml",
        common_args={"scenario": "hierarchical"},
        train_args={"batch_size": 12, "epochs": "2", "comm_round": 2, "my_key": 1},
        private_config_paths={"client_silo_config_paths": ["config/silo_1.yaml", "config/silo_2.yaml"]},
    )
    Path("moving.py").write_text(MOVING)
    real = federation("a,b")
    real.serve("Classes", cf=path, aggregator=f"{EXAMPLES}/fedml_classes.py:Server")
    for rank, (silo, samples) in enumerate([("a", 24), ("b", 10)], 1):
        real.join(silo, "Classes", cf=path, rank=rank, trainer="moving.py:Moving", set={"samples": samples})
    torch.manual_seed(0)
    weights = (model := Classes().model()).state_dict()
    for _ in range(2):
        trained, start = [], {name: each.clone() for name, each in weights.items()}
        for samples, lr in [(24, 0.03), (10, 0.5)]:
            model.load_state_dict(start)
            inputs, labels = Classes(samples).dataset("train").tensors
            for _ in range(2):
                model.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                torch.optim.SGD(model.parameters(), lr).step()
            trained.append({name: each.clone() for name, each in model.state_dict().items()})
        weights = {name: (trained[0][name] + trained[1][name]) / 2 for name in start}
    assert difference(real.finish(), weights) < 1e-12
    assert "a has joined: 2 ranks" in real.log() and "round 1: " in real.log()
    assert "loss nan" not in real.log()


@pytest.mark.slow
@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
def test_a_file_alone_simulates_its_own_model_and_data_set():
    shutil.copytree("/usr/share/datasets/fashion-mnist", "data")
    path = config(
        data_args={"dataset": "fashion_mnist", "data_cache_dir": "data"},
        train_args={"client_num_in_total": 30},
    )
    assert fed.simulate(path).validation.metrics["accuracy"] > 0.3

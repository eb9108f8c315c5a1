import shutil
from pathlib import Path

import pytest
import torch
import yaml
from federations import Classes
from harness import difference, final_weights

from oarlock import cli, fed

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLES = Path(__file__).parents[3] / "shared" / "formats" / "fedml"
MOVING = f"""
import copy, runpy

class Moving(runpy.run_path("{EXAMPLES}/fedml_classes.py")["Trainer"]):
    def get_model_params(self):
        state = copy.deepcopy(super().get_model_params())
        self.model.float().double()  # to autograd, the same as a trip from a GPU to the CPU and back
        return state
"""


def config(path="fedml.yaml", **sections):
    content = yaml.safe_load((EXAMPLES / "fedml_config.yaml").read_text())
    for section, keys in sections.items():
        content[section] = content.get(section, {}) | keys
    Path(path).write_text(yaml.safe_dump(content, sort_keys=False))
    return path


def converted(capfd, *words):
    code, (out, err) = cli.run(["convert", *map(str, words)]), capfd.readouterr()
    return yaml.safe_load(out) if code == 0 else code, err


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the public samples")
def test_each_public_sample_converts_or_is_refused_by_name_and_no_key_goes_unsaid(capfd):
    refused = {
        "09": "client_num_per_round",
        "10": "enable_fhe",
        "11": "enable_attack",
        "13": "model_name",
        "14": "dataset",
    }
    for path in SAMPLES.glob("*/config/fedml*config.yaml"):
        found, said = converted(capfd, path)
        if (key := refused.get(path.parts[-3][:2])) and "mpi" not in path.name:
            assert found == 2 and key in said
        else:
            assert found["task"].endswith("Logistic") and found["weight_decay"] == 0
            assert "weight_decay" in said and "wandb_key" in said and "PLACEHOLDER" not in said
    assert (
        converted(capfd, SAMPLES / "02-hierarchical-auto/config/fedml_config.yaml", "--rank=1")[0]["nproc"]
        == 2
    )


NOISE = {"enable_dp": True, "dp_solution_type": "ldp", "epsilon": 0.5, "delta": 0.1, "sensitivity": 2}


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        (
            {"train_args": {"client_optimizer": "adam"}},
            {"optimizer": "adam", "amsgrad": True, "weight_decay": 0.001},
        ),
        (
            {"train_args": {"federated_optimizer": "FedProx", "fedprox_mu": 0.3}},
            {"algorithm": "fedprox", "prox_mu": 0.3},
        ),
        (
            {"train_args": {"federated_optimizer": "SA", "client_num_per_round": 3}},
            {"secure_aggregation": True},
        ),
        (
            {"dp_args": NOISE},
            {"update_clip": 2, "update_noise": pytest.approx(4.495, abs=1e-3), "noise_at": "silos"},
        ),
        ({"defense_args": {"enable_defense": True, "defense_type": "wise_median"}}, {"robust": "median"}),
        ({"later_args": {"batch_size": 7, "learning_rate": "1e-3"}}, {"batch_size": 7, "lr": 0.001}),
        (
            {
                "dp_args": NOISE
                | {"enable_defense": True, "defense_type": "norm_diff_clipping", "norm_bound": 1}
            },
            {"update_clip": 1, "update_noise": pytest.approx(2 * 4.495, abs=1e-2)},
        ),
        ({"common_args": {"scenario": "vertical"}}, "no vertical federation"),
        ({"train_args": {"my_key": 1}}, "my_key is not a key"),
        ({"dp_args": NOISE | {"mechanism_type": "laplace"}}, "mechanism_type is 'laplace'"),
    ],
)
def test_keys_mean_what_they_do_in_fedml(sections, expected, capfd):
    found, said = converted(capfd, config(**sections))
    if isinstance(expected, str):
        assert found == 2 and expected in said
    else:
        assert {key: found[key] for key in expected} == expected and "GRPC becomes HTTPS" in said


def test_a_silos_own_file_is_followed_or_refused_and_local_noise_is_its_policy(capfd):
    assert converted(capfd, config(dp_args=NOISE), "--rank=1")[0]["least_update_noise"] > 4
    Path("own.yaml").write_text(yaml.safe_dump({"dp_args": NOISE}))
    path = config(client_specific_args={"data_silo_config": ["own.yaml", "elsewhere.yaml"]})
    code, said = converted(capfd, path, "--rank=1")
    assert code == 2 and "enable_dp differs in this silo's own file" in said
    assert cli.run(["fed", "simulate", "digits", "--cf", path]) == 2
    assert "enable_dp differs in own.yaml" in capfd.readouterr().err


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

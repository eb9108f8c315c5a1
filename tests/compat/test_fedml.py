"""Converting FedML's files. federation/test_fedml.py runs them."""

from pathlib import Path

import pytest
import yaml
from fedml_files import config, converted

from oarlock import cli

pytestmark = pytest.mark.unit

SAMPLES = Path(__file__).parents[3] / "shared" / "formats" / "fedml"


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
        (
            {"train_args": {"local_iterations": 1}},
            "local_iterations is a key of FedML's that Oarlock does not",
        ),
        ({"dp_args": NOISE | {"mechanism_type": "laplace"}}, "mechanism_type is 'laplace'"),
    ],
)
def test_keys_mean_what_they_do_in_fedml(sections, expected, capfd):
    found, said = converted(capfd, config(**sections))
    if isinstance(expected, str):
        assert found == 2 and expected in said
    else:
        assert {key: found[key] for key in expected} == expected and "GRPC becomes HTTPS" in said


def test_a_key_that_fedml_does_not_read_gets_a_remark(capfd):
    Path("own.yaml").write_text(yaml.safe_dump({"train_args": {"my_note": "x"}}))
    path = config(train_args={"lerning_rate": 9}, client_specific_args={"data_silo_config": ["own.yaml"]})
    found, said = converted(capfd, path)
    assert found == converted(capfd, config())[0]
    assert "is not used; did you mean learning_rate?" in said and "my_note is not a key" in said


def test_a_silos_own_file_is_followed_or_refused_and_local_noise_is_its_policy(capfd):
    assert converted(capfd, config(dp_args=NOISE), "--rank=1")[0]["least_update_noise"] > 4
    Path("own.yaml").write_text(yaml.safe_dump({"dp_args": NOISE}))
    path = config(client_specific_args={"data_silo_config": ["own.yaml", "elsewhere.yaml"]})
    code, said = converted(capfd, path, "--rank=1")
    assert code == 2 and "enable_dp differs in this silo's own file" in said
    assert cli.run(["fed", "simulate", "digits", "--cf", path]) == 2
    assert "enable_dp differs in own.yaml" in capfd.readouterr().err

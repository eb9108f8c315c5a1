"""Convert a FedML cross-silo configuration to a task and a federation's settings."""

import math
from pathlib import Path
from typing import Any

from oarlock.compat.fedml import files
from oarlock.compat.keys import Conversion, Keys
from oarlock.config import resolve
from oarlock.config.federation import FederationSettings
from oarlock.config.training import Values
from oarlock.errors import suggest

_WITHOUT_EFFECT = """
    using_mlops config_version name project exist_ok bootstrap launcher model_file_cache_folder global_model_file_path
    frequency_of_the_test test_on_clients device_type gpu_id gpu_mapping_file gpu_mapping_key grpc_ipconfig_path
    trpc_master_config_path customized_training_mqtt_config customized_training_s3_config enable_cuda_rpc
    cuda_rpc_gpu_mapping mqtt_config_path s3_config_path is_mobile wandb_key wandb_name wandb_only_server run_name
    log_file_dir local_log_output_path enable_rdp_accountant rdp_alpha enable_sa sa_method enable_contribution
    contribution_alg manual_launch node_addresses momentum lr wd ci run_id role env_version cpu_transfer
    sys_perf_profiling wandb_group_id skip_log_model_net pg_master_address pg_master_port
"""
# FedML reads them, and they can change its result.
_NOT_FOLLOWED = """
    local_iterations mu gmf dampening nesterov private_local_data synthetic_data_url data_file_path partition_file_path
    deeplearning_backend
"""
_OF_DEFENCES = (
    "defense_type byzantine_client_num krum_param_m norm_bound beta trim_param_b cosine_similarity_bound"
)
_OF_ATTACKS = "attack_type attack_mode original_class_list target_class_list ratio_of_poisoned_client"
_DATA_SETS = {
    "mnist": "mnist",
    "cifar10": "cifar10",
    "fashion_mnist": "fashion-mnist",
    "fashionmnist": "fashion-mnist",
}
_MOST_REMARKS = 10
_ALGORITHMS = ("fedavg", "fedprox", "scaffold", "fednova")
_BACKENDS = {
    "GRPC": "becomes HTTPS",
    "TRPC": "becomes HTTPS",
    "MQTT_S3": "is chosen by oarlock fed init --broker --bucket; without those, the federation uses HTTPS",
    "MPI": "is oarlock fed mpi under mpirun; fed serve and fed join use HTTPS",
}
# The hyperparameters that a silo's own file may override, and their names in Oarlock.
_SILO_OVERRIDES = {"learning_rate": "lr", "batch_size": "batch_size"}
OF_A_TRAINER = ("epochs", "client_optimizer", "weight_decay")
_OF_NOISE = "dp_solution_type mechanism_type epsilon delta sensitivity max_grad_norm"
_OF_THE_COORDINATOR = f"""
    random_seed comm_round federated_optimizer fedprox_mu server_optimizer server_lr server_momentum enable_dp
    {_OF_NOISE} enable_defense {_OF_DEFENCES}
"""
_OF_RANKS = ("n_node_in_silo", "n_proc_per_node", "master_address", "launcher_rdzv_port", "network_interface")


def read(
    path: Path, rank: int | None, own_task: bool = False, own_trainer: bool = False, own_keys: bool = False
) -> Conversion:
    """Convert the file as `rank` sees it: 0 is the coordinator, silos count from 1, and None is the main file alone.

    `own_task` and `own_trainer` say that the user supplies those. `own_keys` says that a user's class may read
    the keys that Oarlock does not.
    """
    remarks: list[str] = []
    keys = Keys(str(path), flat := files.keys_of(path, rank, remarks))
    keys.remarks += remarks
    keys.only_if("training_type", "cross_silo", "and Oarlock reads cross_silo files only")
    keys.only_if("ml_engine", "torch", "and other frameworks join through oarlock.fed.ArraySilo")
    keys.only_if("use_customized_hierarchical", False, "and Oarlock starts a silo's ranks by itself")
    task, values = (None, {}) if own_task else _task(keys)
    if own_task:
        keys.no_effect("dataset", "model", "data_cache_dir")
    values |= _silos(keys) | _training(keys, own_trainer) | _silo_ranks(keys, path, flat, rank)
    values |= (
        _algorithm(keys, values["silos"])
        | _privacy_and_defence(keys, values["silos"])
        | _backend_and_logging(keys)
    )
    if rank:
        values |= _silo_policy(values)
    _check_own_files(keys, path, rank, own_trainer, own_keys)
    keys.no_effect(*_WITHOUT_EFFECT.split())
    if own_keys and keys.left:
        keys.remarks.append(f"left to your classes, in args: {', '.join(keys.left)}")
        keys.left.clear()
    _remark_on_unknown(keys)
    said = keys.finish(
        "is a key of FedML's that Oarlock does not follow; remove it, or read it in a class given by --trainer"
    )
    return Conversion(resolve.checked(values, str(path), FederationSettings), said, task)


def _remark_on_unknown(keys: Keys) -> None:
    """Report unknown keys without refusing them, since FedML ignores them too."""
    unknown = [key for key in keys.left if key not in _NOT_FOLLOWED.split()]
    for key in unknown[:_MOST_REMARKS]:
        hint = suggest(key[:100], keys.known)
        keys.remarks.append(f"{key} is not a key of FedML's cross-silo trainer, and is not used{hint}")
    if rest := unknown[_MOST_REMARKS:]:
        keys.remarks.append(f"nor are {', '.join(rest)}")
    for key in unknown:
        del keys.left[key]


def _check_own_files(keys: Keys, path: Path, rank: int | None, own_trainer: bool, own_keys: bool) -> None:
    """Refuse overrides in the ranks' own files that would not be followed."""
    if rank is None:
        ignored = {*_WITHOUT_EFFECT.split(), *_OF_RANKS, "using_gpu"}
        known = {*keys.known, *_NOT_FOLLOWED.split(), "model_name_or_path"}
        for file, changed in files.changes_by_file(path).items():
            for key in sorted(changed - ignored):
                if own_keys or key in known:
                    keys.refuse(
                        key, f"differs in {file}, which only fed serve, fed join and convert --rank follow"
                    )
                else:
                    keys.left.setdefault(key, None)
        keys.no_effect(*files.OF_OWN_FILES)
        return
    for key in files.OF_OWN_FILES:
        keys.left.pop(key, None)
    decided = {*_OF_THE_COORDINATOR.split(), *(() if own_trainer else OF_A_TRAINER)}
    if not rank:
        return
    for key in sorted(decided & files.own_keys(path, rank).keys()):
        keys.refuse(
            key, "differs in this silo's own file, and the coordinator decides it; put it in the main file"
        )


def _silo_policy(values: Values) -> Values:
    """Make the file's privacy settings this silo's minimum. In FedML its own copy of the file protects a silo."""
    return {
        "least_update_noise": values["update_noise"] if values.get("noise_at") == "silos" else None,
        "require_secure_aggregation": values.get("secure_aggregation"),
    }


def own_recipe(path: Path, rank: int | None) -> Values:
    """Return the hyperparameters that FedML lets a silo choose, and Oarlock otherwise does not.

    In the hierarchical scenario, FedML's batch size is that of one process.
    """
    flat, changed = files.keys_of(path, rank, []), files.own_keys(path, rank)
    own = {name: changed[key] for key, name in _SILO_OVERRIDES.items() if key in changed}
    if flat.get("scenario") == "hierarchical":
        own = {"lr": own.get("lr"), "batch_size_per_rank": flat.get("batch_size")}
    return resolve.checked(own, str(path))


def _task(keys: Keys) -> tuple[str | None, Values]:
    if "model_name_or_path" in keys.left:
        keys.refuse(
            "model_name_or_path", "is FedLLM's; use the task text, with --set model=NAME --set lora=8"
        )
        return None, {}
    dataset, model = ((keys.take(key, str) or "").lower() for key in ("dataset", "model"))
    advice = "name a task of your own after the file or the folder"
    if dataset not in _DATA_SETS:
        keys.refuse("dataset", f"is {dataset!r}, and Oarlock has mnist, fashion_mnist and cifar10; {advice}")
    if model not in ("lr", "cnn", "resnet18", "vgg11", "mobilenet_v2"):
        keys.refuse(
            "model", f"is {model!r}, and Oarlock has lr, cnn, resnet18, vgg11 and mobilenet_v2; {advice}"
        )
    elif model != "lr":
        keys.remarks.append(
            f"the model {model} is that of Oarlock's images task, whose layers differ from FedML's"
        )
    values: Values = {
        "data_dir": keys.take("data_cache_dir", str),
        "set": {"dataset": _DATA_SETS.get(dataset)},
    }
    values["set"] |= {} if model == "lr" else {"model": model}
    return "oarlock.tasks.fedml:Logistic" if model == "lr" else "images", values


def _silos(keys: Keys) -> Values:
    silos, parts = keys.take("client_num_per_round", int), keys.take("client_num_in_total", int)
    for key, count in [("client_num_per_round", silos), ("client_num_in_total", parts)]:
        if count == 0:
            keys.refuse(key, "is 0, and should be 1 or more")
    silos = silos or parts or 1
    keys.only_if(
        "worker_num", silos, f"and a round has one silo for each of the {silos} of client_num_per_round"
    )
    listed = str(keys.left.get("client_id_list") or "").strip("[] ")
    if listed and len(listed.split(",")) != silos:
        keys.refuse("client_id_list", "names only some of the silos; invite just those, and leave it empty")
    keys.no_effect("client_id_list")
    method, alpha = keys.take("partition_method", str) or "homo", keys.take("partition_alpha", float)
    if method not in ("homo", "hetero"):
        keys.refuse("partition_method", f"is {method!r}, and Oarlock has homo and hetero")
    if method == "hetero" and alpha == 0:
        keys.refuse("partition_alpha", "is 0, and should be above that")
    keys.remarks.append("the partitions, and each round's sample of them, are Oarlock's own draws")
    rule = f"dirichlet:{alpha or 0.5:g}" if method == "hetero" else "iid"
    return {"silos": silos, "partitions": parts if parts != silos else None, "partition": rule}


def _training(keys: Keys, own_trainer: bool) -> Values:
    values: Values = {
        "seed": keys.take("random_seed", int),
        "rounds": keys.take("comm_round", int),
        "local_epochs": keys.take("epochs", int),
        "batch_size": keys.take("batch_size", int),
        "lr": keys.take("learning_rate", float),
        "schedule": "constant",
        "clip_norm": 0,
    }
    if values["batch_size"] is not None and values["batch_size"] < 1:
        keys.refuse(
            "batch_size", "asks for a silo's whole data as one batch; give a size at least that large"
        )
        values["batch_size"] = None
    if (optimizer := keys.take("client_optimizer", str) or "sgd") == "sgd" and not own_trainer:
        keys.no_effect("weight_decay")
        return values | {"optimizer": "sgd", "momentum": 0, "weight_decay": 0}
    decay = keys.take("weight_decay", float) or 0
    if optimizer == "sgd":
        return values | {"optimizer": "sgd", "weight_decay": decay}
    keys.remarks.append(f"client_optimizer {optimizer} is Adam with amsgrad, as is anything but sgd in FedML")
    return values | {"optimizer": "adam", "amsgrad": True, "weight_decay": decay}


def _silo_ranks(keys: Keys, path: Path, flat: dict[str, Any], rank: int | None) -> Values:
    """Convert the hierarchical scenario's keys, which spread one silo over processes and nodes."""
    if (scenario := keys.take("scenario", str) or "horizontal") not in ("horizontal", "hierarchical"):
        keys.refuse(
            "scenario",
            f"is {scenario!r}; Oarlock has horizontal and hierarchical, and no vertical federation",
        )
    if scenario == "hierarchical":
        keys.remarks.append(
            "batch_size is for each process of a silo, which fed join --rank follows; elsewhere a silo is one"
        )
    if scenario != "hierarchical" or not rank:
        keys.no_effect(*_OF_RANKS)
        return {}
    values: Values = {"nproc": keys.take("n_proc_per_node", int) or files.mapped_processes(path, flat)}
    if (nodes := keys.take("n_node_in_silo", int) or 1) == 1:
        keys.no_effect(*_OF_RANKS)
        return values
    keys.remarks.append(f"start this silo on each of its {nodes} nodes, or add --hosts")
    if not (address := keys.take("master_address", str)):
        keys.refuse("master_address", f"is missing, and the silo's {nodes} nodes meet there; add it")
    endpoint = f"{address}:{keys.take('launcher_rdzv_port', int) or 29400}"
    return values | {
        "nnodes": nodes,
        "rdzv_endpoint": endpoint,
        "interface": keys.take("network_interface", str),
    }


def _algorithm(keys: Keys, silos: int) -> Values:
    name, values = (keys.take("federated_optimizer", str) or "FedAvg").lower(), Values()
    if name in ("sa", "lsa"):
        if silos < 3:
            keys.refuse(
                "client_num_per_round", f"is {silos}, and a sum of fewer than 3 silos hides nothing; raise it"
            )
        keys.remarks.append(
            "secure aggregation is Oarlock's, whose finer fixed point replaces prime_number and its bits"
        )
        values = {"secure_aggregation": True}
    elif name == "fedopt":
        is_sgd = (keys.take("server_optimizer", str) or "sgd").lower() == "sgd"
        values = {"algorithm": "fedavgm" if is_sgd else "fedadam", "server_lr": keys.take("server_lr", float)}
        values |= {"server_momentum": keys.take("server_momentum", float) or 0} if is_sgd else {}
    elif name in _ALGORITHMS:
        values = {"algorithm": name, "prox_mu": keys.take("fedprox_mu", float) if name == "fedprox" else None}
    else:
        keys.refuse(
            "federated_optimizer", f"is {name!r}; use FedAvg, FedProx, FedOpt, SCAFFOLD, FedNova or SA"
        )
    if values.get("algorithm", "fedavg") != "fedavg":
        keys.remarks.append(
            f"{name} is really applied; FedML's default cross-silo trainer runs FedAvg whatever it says"
        )
    keys.no_effect(
        "server_optimizer",
        "server_lr",
        "server_momentum",
        "fedprox_mu",
        "prime_number",
        "precision_parameter",
    )
    return values


def _privacy_and_defence(keys: Keys, silos: int) -> Values:
    noise, defence = _noise(keys), _defence(keys, silos)
    if not (noise and "update_clip" in defence):
        return noise | defence
    # The noise is a multiple of the clip, and must keep its size under the tighter of the two.
    clip = min(noise["update_clip"], defence["update_clip"])
    return noise | {"update_clip": clip, "update_noise": noise["update_noise"] * noise["update_clip"] / clip}


def _noise(keys: Keys) -> Values:
    if not keys.take("enable_dp", bool):
        keys.no_effect(*_OF_NOISE.split())
        return {}
    keys.only_if("mechanism_type", "gaussian", "and Oarlock's noise is Gaussian")
    if (kind := (keys.take("dp_solution_type", str) or "").lower()) not in ("cdp", "ldp"):
        keys.refuse("dp_solution_type", f"is {kind!r}; use cdp or ldp")
    epsilon, delta = keys.take("epsilon", float) or 0, keys.take("delta", float) or 0
    sensitivity, limit = keys.take("sensitivity", float) or 1, keys.take("max_grad_norm", float)
    if not (epsilon > 0 and 0 < delta < 1):
        keys.refuse("epsilon", "should be above 0, with a delta between 0 and 1")
        return {}
    keys.remarks.append(
        "each silo's change is clipped and weighs the same, as a guarantee needs; epsilon sets one round's noise, "
        f"which is added to {'the sum, not the mean' if kind == 'cdp' else 'each update'}, and all rounds are accounted"
    )
    deviation, clip = math.sqrt(2 * math.log(1.25 / delta)) * sensitivity / epsilon, limit or sensitivity
    place = "coordinator" if kind == "cdp" else "silos"
    return {"update_clip": clip, "update_noise": deviation / clip, "noise_at": place, "privacy_delta": delta}


def _defence(keys: Keys, silos: int) -> Values:
    if keys.take("enable_attack", bool):
        keys.refuse("enable_attack", "is on, and Oarlock simulates no attacks; switch it off")
    if keys.take("enable_fhe", bool):
        keys.refuse(
            "enable_fhe", "is on, and Oarlock has no homomorphic encryption; use federated_optimizer: SA"
        )
    values: Values = {}
    kind = keys.take("defense_type", str) if keys.take("enable_defense", bool) else "none"
    if kind in ("wise_median", "coordinate_wise_median"):
        values = {"robust": "median"}
    elif kind in ("trimmed_mean", "wise_trimmed_mean", "coordinate_wise_trimmed_mean"):
        values = {
            "robust": "trimmed-mean",
            "faulty_silos": max(1, int((keys.take("beta", float) or 0) * silos)),
        }
    elif kind == "krum":
        keys.only_if("krum_param_m", 1, "and Oarlock's Krum takes one update")
        values = {"robust": "krum", "faulty_silos": keys.take("byzantine_client_num", int)}
    elif kind == "norm_diff_clipping" and (bound := keys.take("norm_bound", float)):
        values = {"update_clip": bound}
    elif kind != "none":
        choices = "wise_median, trimmed_mean, krum, and norm_diff_clipping with a norm_bound"
        keys.refuse("defense_type", f"is {kind!r}, and Oarlock has {choices}")
    keys.no_effect(*_OF_DEFENCES.split(), *_OF_ATTACKS.split(), "scheme", "scaling_factor", "file_loc")
    return values


def _backend_and_logging(keys: Keys) -> Values:
    if backend := keys.take("backend", str):
        keys.remarks.append(f"the backend {backend} {_BACKENDS.get(backend.upper(), 'becomes HTTPS')}")
    values: Values = {"device": "cpu" if keys.take("using_gpu", bool) is False else None}
    if keys.take("enable_wandb", bool):
        named = (keys.take("wandb_entity", str), keys.take("wandb_project", str) or "fedml")
        values["wandb"] = "/".join(filter(None, named))
    keys.no_effect("wandb_entity", "wandb_project")
    return values

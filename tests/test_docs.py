"""The manual and the examples work as they are written. tests/tools/ has those that need Keras or datasets."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import manual
import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml
from federations import EXACT, Site, free_port
from harness import command_in_background, difference, final_weights, lines, on_ranks, weights_of
from manual import PAGES, ROOT, blocks
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils import data as torch_data

import oarlock
from oarlock import cli, fed
from oarlock.cli import flags
from oarlock.cli.commands import app
from oarlock.compat import fedml
from oarlock.config import federation, resolve
from oarlock.config.layout import Layout
from oarlock.config.planner import PlanSettings
from oarlock.federation import contract, naming
from oarlock.launch import api, verify
from oarlock.launch.task_loading import BUILT_IN
from oarlock.tasks.gpt import GPT

EXAMPLES = {path.name: path for path in sorted((ROOT / "examples").glob("*.*"))}
WITH_EXTRAS = ("hf_datasets.py", "keras_task.py")
REVIEWS = """
import torch, oarlock

class Reviews(oarlock.Task):
    def __init__(self, path: str = "data", data_dir: str = "data"):
        self.path = path

    def model(self):
        return torch.nn.Linear(2, 2)

    def dataset(self, split):
        labels = torch.arange(32 if split == "train" else 8) % 2
        return torch.utils.data.TensorDataset(torch.eye(2)[labels], labels)

    def loss(self, output, batch):
        return torch.nn.functional.cross_entropy(output, batch[1])

    def metrics(self, output, batch):
        return {"accuracy": (output.argmax(1) == batch[1]).float().mean()}

    def defaults(self):
        return {"lr": 1.0}
"""
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/write_reference.py")))


@pytest.fixture(autouse=True)
def readers_files(in_scratch_folder, monkeypatch):
    """What the manual takes its reader to have."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name in ("reviews.py", "train.py"):
        Path(name).write_text(REVIEWS)
    Path("circle.py").write_text(blocks("README.md")[0].text)
    Path("examples").symlink_to(ROOT / "examples")
    Path("config").mkdir()
    shutil.copy(EXAMPLES["fedml_config.yaml"], "config")


@pytest.fixture
def reviews():
    return runpy.run_path("reviews.py")["Reviews"]


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.text(), "run python docs/write_reference.py"


@pytest.mark.unit
def test_the_chart_shows_the_benchmarks_results():
    drawn = runpy.run_path(str(ROOT / "benchmarks/chart.py"))["chart"]()
    assert (ROOT / "docs/speed.svg").read_text() == drawn, "run python benchmarks/chart.py"


@pytest.mark.unit
def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES.values():
        for link in manual.links(page):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if "://" not in link and not (
                target.exists() and (not anchor or anchor in manual.anchors(target))
            ):
                broken.append(f"{page.name}: {link}")
    assert broken == []


@pytest.mark.unit
def test_every_example_and_every_page_with_python_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert [name for name in EXAMPLES if name.removesuffix(".py") not in tests] == []
    guides = [page for page in PAGES if page.startswith("guides/")]
    assert [page for page in guides if not re.search(rf'follow\(\s*"{page}"', tests)] == []
    assert [
        page for page in PAGES.keys() - guides if blocks(page) and f'= blocks("{page}")' not in tests
    ] == []


@pytest.mark.unit
def test_the_index_lists_every_page():
    listed = {link.partition("#")[0] for link in manual.links(PAGES["index.md"])}
    assert PAGES.keys() - listed == {"README.md", "CONTRIBUTING.md", "index.md"}


@pytest.mark.unit
def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", manual.prose(PAGES["architecture.md"]))
    files = [path.as_posix() for folder in ("src", "tests", "docs") for path in (ROOT / folder).rglob("*.py")]
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


@pytest.mark.unit
def test_flags_in_the_prose_exist():
    known = {name for _, _, arguments in reference.commands() for each in arguments for name in each.names}
    known |= set(map(resolve.flag, resolve.ALIASES))
    known |= {"--help", "--help-all", "--default-allocator"}  # the last is a benchmark's
    known |= {"--gpus-per-node", "--gpus-per-task", "--gres", "--kill-on-bad-exit", "--pty"}  # Slurm's
    pages = {name: manual.prose(path) for name, path in PAGES.items() if name != "benchmarks.md"}
    named = {(name, flag) for name, text in pages.items() for flag in re.findall(r"`(--[\w-]+)", text)}
    assert {(name, flag) for name, flag in named if flag not in known} == set()


def check_command(words):
    """All that is checked before anything starts. The hosts, data and hardware of most commands are not here."""
    words = ["reviews.py:Reviews" if word == "TASK" else word.replace("={silo}", "=1") for word in words]
    command, bound, _ = app.parse_args(flags.prepared(words))
    if command.__name__ in ("init", "move", "report", "convert"):  # their arguments are not settings
        return
    allowed = getattr(federation, f"FOR_{words[1].upper()}", None) if words[0] == "fed" else None
    kind = federation.FederationSettings if allowed else PlanSettings
    task = bound.arguments.get("task")
    is_a_run = command.__name__ in ("evaluate", "predict") and not (
        task in BUILT_IN or ":" in task or task.endswith((".py", ".yaml"))
    )
    explicit = flags.explicit(resolve.only(bound.arguments, resolve.names(kind).union(resolve.ALIASES)), kind)
    if "nproc" in explicit and not explicit.keys() & {"hosts", "nnodes"}:
        Layout.parse(explicit.get("layout", "")).over(explicit["nproc"])
    if allowed:
        source, explicit = naming.resolve(task, explicit, allowed, words[1])
        source.arguments(explicit)
    elif task and not task.endswith(WITH_EXTRAS) and not is_a_run:
        source, from_file = api.resolve(task)
        source.arguments(resolve.layered(from_file, explicit))


def scripts():
    Path("run.yaml").write_text("task: chat\nset: {model: any}")  # as `convert` writes it in a guide
    for page, path in PAGES.items():
        if page.startswith("guides/"):
            manual.write_files(page)
        spans = re.findall(r"`(oarlock \w+ [^`]*--[^`]* [^`]+)`", manual.prose(path)) * (
            page != "reference.md"
        )
        yield page, "\n".join([*(each.text for each in blocks(page, "sh") + blocks(page)), *spans])
    for name, path in EXAMPLES.items():
        if name != "fed_demo.py":  # it builds its commands, and is run
            yield name, path.read_text().replace('"$@"', "TASK")


@pytest.mark.slow
def test_every_command_passes_the_parser_and_the_settings_checks():
    commands = [(name, words) for name, script in scripts() for words in manual.commands(script) if words]
    for name, words in commands:
        try:
            check_command(words)
        except Exception as error:
            pytest.fail(f"{name}: oarlock {' '.join(words)}: {error}")
    assert len(commands) > 60


@pytest.mark.slow
def test_the_readmes_commands_run_one_after_another(capfd):
    [circle] = blocks("README.md")
    assert circle.text.startswith("# circle.py")
    for words in manual.commands("\n".join(each.text for each in blocks("README.md", "sh"))):
        assert cli.run(words) == 0, words
    last = lines("runs/circle", "val")[-1]
    scored = next(json.loads(line) for line in capfd.readouterr().out.splitlines() if line.startswith("{"))
    assert last["epoch"] == 5 and scored["accuracy"] == last["accuracy"] > 0.9
    assert lines("runs/fed-circle", "val")[-1]["accuracy"] > 0.9


@pytest.mark.unit
def test_the_predicting_page():
    [calls] = blocks("predicting.md")
    oarlock.train("digits", steps=2, output_dir="runs/first")
    made = calls.run(oarlock=oarlock)
    assert (made["report"].split, made["logits"].shape) == ("train", (360, 10))


@pytest.mark.unit
def test_the_collectives_page():
    [calls] = blocks("collectives.md")
    model, images = nn.Linear(2, 2), torch.randn(3, 2)
    made = calls.run(images=images, texts=torch.arange(3), loss=torch.tensor(2.0), model=model)
    assert made["everyones"]["images"].equal(images) and made["mean"] == 2
    assert difference(made["weights"], model.state_dict()) == 0


@pytest.mark.unit
def test_the_tasks_page(reviews):
    scoring, on_demand, optimizing, sampling, declaring, predicting = blocks("tasks.md")
    context = {"oarlock": oarlock, "F": F, "WeightedRandomSampler": torch_data.WeightedRandomSampler}
    own = scoring.run(**context, auc=lambda scores, labels: len(scores))
    own |= sampling.run(**context, weights=[1, 0, 0, 0])

    class Tagging(reviews):
        loss, metrics, sampler = own["loss"], own["metrics"], own["sampler"]
        logits_on_demand = on_demand.run()["logits_on_demand"]

        def dataset(self, split):
            rows = [[0, -100], [0, 1], [0, 1], [0, 1]]
            return [{"input": torch.eye(2), "labels": torch.tensor(labels)} for labels in rows]

    with oarlock.Engine(Tagging()) as engine:
        assert [engine.step(batch).counts["loss"] for batch in engine.batches()] == [4]
        assert engine.evaluate().metrics == {"auc": 4}
        assert predicting.run(engine=engine)["outputs"].shape == (4, 2, 2)

    class Declared(reviews):
        contract = declaring.run(oarlock=oarlock)["contract"]

    ours, theirs = (contract.identity_of(Declared(path), {"path": path}) for path in "ab")
    assert ours.columns == ["radius", "texture"] and contract.differences(ours, theirs) == []

    muon, adamw = optimizing.run(torch=torch)["optimizer"](None, GPT(5, 4, layers=1, width=4, heads=1))
    assert [len(each.param_groups[0]["params"]) for each in (muon, adamw)] == [4, 12]


@pytest.mark.slow
def test_the_training_page(reviews):
    whole_job, with_state, own_loop, own_passes = blocks("training.md")
    [settings_file] = blocks("training.md", "yaml")
    Path("run.yaml").write_text(settings_file.text)
    assert oarlock.train("run.yaml", steps=101, save_freq=0).steps == 101

    made = whole_job.run(oarlock=oarlock, Reviews=reviews)
    assert made["result"].stopped and made["report"].metrics["accuracy"] == 1
    counted = oarlock.train(reviews(), steps=2, callbacks=with_state.run()["HalveOnSpike"]())
    assert counted.history[-1]["spikes"] == 0

    own_loop.run(oarlock=oarlock, Reviews=reviews)
    with oarlock.Engine(reviews(), epochs=3, batch_size=256) as engine:
        own_passes.run(engine=engine, F=F)
        assert difference(weights_of(engine), final_weights("run")) < 1e-6


def test_the_federation_page(reviews):
    aggregator, _strategy, array_silo = blocks("federation.md")
    sign_vote = aggregator.run(oarlock=oarlock)["SignVote"]
    result = fed.simulate(reviews, algorithm=sign_vote, silos=1, rounds=1)
    torch.manual_seed(0)
    assert difference(final_weights(result.output_dir), reviews().model().state_dict()) == pytest.approx(
        1e-3, 0.01
    )

    np.save("x.npy", np.eye(3))
    np.save("y.npy", np.full(3, 3.0))
    silo = array_silo.run(oarlock=oarlock, np=np)["Linear"]()
    arrays, count, metrics = silo.train(silo.arrays(), fed.Round(1, 0, {}))
    assert (arrays["w"], count, metrics) == (pytest.approx([0.1] * 3), 3, {"loss": 9})


@pytest.mark.slow
def test_the_federation_pages_strategy_is_feddyn():
    _aggregator, strategy, _array_silo = blocks("federation.md")
    fed_dyn, sites = strategy.run(oarlock=oarlock)["FedDyn"], [Site(1), Site(2)]

    class Named(Site):
        def __init__(self, name: str):
            super().__init__(int(name))

    result = fed.simulate(Named, algorithm=fed_dyn, silos="1,2", set={"name": "{silo}"}, rounds=3, **EXACT)

    torch.manual_seed(0)
    model, alpha = sites[0].model().double(), fed_dyn.alpha
    weights = parameters_to_vector(model.parameters()).detach()
    h, gradients = torch.zeros_like(weights), [torch.zeros_like(weights) for _ in sites]
    for _ in range(3):
        trained = []
        for site, last in zip(sites, gradients, strict=True):
            vector_to_parameters(weights.clone(), model.parameters())
            optimizer = torch.optim.SGD(model.parameters(), EXACT["lr"])
            for batch in zip(*(each.split(4) for each in site.dataset("train").tensors), strict=True):
                mean, own = site.loss(model(batch[0]), batch), parameters_to_vector(model.parameters())
                optimizer.zero_grad()
                (mean.total / mean.count - last @ own + alpha / 2 * (own - weights).square().sum()).backward()
                optimizer.step()
            trained.append(parameters_to_vector(model.parameters()).detach())
            last -= alpha * (trained[-1] - weights)
        h -= alpha * (sum(trained) / 2 - weights)
        weights = sum(trained) / 2 - h / alpha
    vector_to_parameters(weights, model.parameters())
    assert difference(final_weights(result.output_dir), model.state_dict()) < 1e-12


@pytest.mark.slow
def test_the_layouts_page(reviews):
    [splitting] = blocks("layouts.md")

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(2, 6), nn.Linear(2, 2)

        def forward(self, hidden):
            query, key, value = self.qkv(hidden).chunk(3, -1)
            return self.out((query * key).sigmoid() * value)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.attn = Attention()

        def forward(self, hidden):
            return hidden + self.attn(hidden)

    class Split(reviews):
        splits = splitting.run(oarlock=oarlock)["splits"]

        def model(self):
            model = nn.Sequential()
            model.layers = nn.Sequential(*(Layer() for _ in range(8)))
            return model

    assert verify.verify(Split, None, {"layout": "tp=2,pp=2", "steps": 1}).off == []


@pytest.mark.slow
def test_the_migration_page_gives_the_same_weights_before_and_after(reviews, monkeypatch):
    _plain, _ported, before, after, _lightning, imports = blocks("migration.md")
    data = reviews().dataset("train")
    shared = {"oarlock": oarlock, "torch": torch, "F": F, "Net": reviews().model, "data": data}

    def ddp_script():
        torch.manual_seed(0)
        on_cpus = {
            "dist": SimpleNamespace(init_process_group=lambda _: dist.init_process_group("gloo")),
            "DistributedDataParallel": lambda model, device_ids: nn.parallel.DistributedDataParallel(model),
            "rank": "cpu",
        }
        return before.run(**vars(torch_data) | shared | on_cpus)["model"].module.state_dict()

    mine = after.run(**shared)["Mine"]
    result = oarlock.train(mine, batch_size=256, optimizer="adamw", lr=1e-3, epochs=10)
    assert difference(final_weights(result.output_dir), on_ranks(2, ddp_script)[0]) < 1e-6

    monkeypatch.setitem(sys.modules, "fedml.core", SimpleNamespace(ClientTrainer=None, ServerAggregator=None))
    assert imports.run()["ClientTrainer"] is fedml.ClientTrainer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "length", "metric", "least"),
    [
        ("contrastive.py", "--epochs=3", "matched", 0.03),
        ("fedml_classes.py", "--rounds=3", "accuracy", 0.7),
        ("fedml_config.yaml", "--rounds=3", "accuracy", 0.3),
    ],
)
def test_an_examples_own_command_learns(example, length, metric, least):
    # The last one, since the FedML file's first downloads MNIST.
    *_, words = manual.commands(EXAMPLES[example].read_text())
    assert cli.run([*words, length, "--output-dir=run"]) == 0
    assert lines("run", "val")[-1][metric] > least


@pytest.mark.unit
def test_the_demos_task_keeps_a_silos_own_digits():
    task = runpy.run_path(str(EXAMPLES["digit_silos.py"]))["SomeDigits"]((3, 7))
    assert task.dataset("train").tensors[1].unique().tolist() == [3, 7]


@pytest.mark.slow
def test_the_imagenet_recipe_takes_a_step():
    for name in ("train/a/1", "train/b/1", "val/a/1"):
        (path := Path(f"photos/{name}.jpg")).parent.mkdir(parents=True)
        Image.effect_noise((64, 64), 50).save(path)
    small = {"nproc": 1, "workers": 0, "precision": "fp32", "steps": 1, "set": {"size": 32}}
    result = oarlock.train(EXAMPLES["imagenet-resnet50.yaml"], data_dir="photos", **small)
    assert lines(result.output_dir, "train")[0]["lr"] == 0.1 and result.validation.samples == 1


@pytest.mark.slow
def test_the_kubernetes_pods_command_trains_on_two_nodes():
    _, job = yaml.safe_load_all(EXAMPLES["kubernetes.yaml"].read_text())
    [container] = job["spec"]["template"]["spec"]["containers"]
    line = " ".join(container["command"][1:] + container["args"]).replace("--nproc=8", "--nproc=1")
    line, endpoints = re.subn(r"(?<=--rdzv-endpoint=)\S+", f"127.0.0.1:{free_port()}", line)
    assert endpoints == 1
    pods = [command_in_background(*line.replace("$(NODE_RANK)", rank).split()) for rank in "01"]
    try:
        for pod in pods:
            pod.join(60)
        assert [pod.exitcode for pod in pods] == [0, 0] and lines("run", "val")
    finally:
        for pod in pods:
            pod.kill()

"""Any layout resumes any other, and exports plain weights."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from harness import difference, final_weights, lines, on_ranks, run_engine, weights_of
from language_models import Language
from safetensors.torch import load_file
from toys import Masked, Noisy

import oarlock
from oarlock import cli
from oarlock.checkpoint import save

RECIPE = {
    "precision": "fp64",
    "batch_size": 8,
    "micro_batch_size": 2,
    "optimizer": "adamw",
    "lr": 0.01,
    "clip_norm": 1,
}


@pytest.mark.parametrize(
    "family", [pytest.param("gpt", marks=pytest.mark.long), pytest.param("gpt2", marks=pytest.mark.slow)]
)
def test_a_3d_run_resumes_under_zero_3_and_in_one_process(family):
    task = Language(family)
    oarlock.train(
        task, layout="dp=2,tp=2,pp=2,zero=1", steps=4, output_dir="3d", save_in_background=True, **RECIPE
    )
    assert {f"rank-{rank}.safetensors" for rank in range(8)} <= {
        each.name for each in Path("3d").rglob("step-4/*/*")
    }
    expected, _ = run_engine(task, steps=7, **RECIPE)
    for name, options in {"sharded": {"nproc": 3, "layout": "zero=3"}, "alone": {}}.items():
        shutil.copytree("3d", name)
        oarlock.train(task, steps=7, output_dir=name, resume=True, **options)
        assert difference(final_weights(name), expected) < 1e-9
    assert oarlock.evaluate(task, "alone", layout="tp=2,pp=2").loss == pytest.approx(
        lines("alone")[-1]["loss"]
    )


@pytest.mark.parametrize(
    ("task", "layouts"),
    [
        (Language(), ["zero=3,tp=2", "pp=4", "zero=1", "tp=4", "zero=2,shard=2", "pp=2,zero=3", "dp=4"]),
        (Noisy(), ["zero=3", "pp=2,zero=1", "zero=2", "pp=4"]),
    ],
)
@pytest.mark.oldest
@pytest.mark.slow
def test_a_run_can_change_its_layout_at_every_step(task, layouts):
    def work():
        for steps, layout in enumerate(layouts, 1):
            offload = "optimizer" if steps % 2 else None
            with oarlock.Engine(
                task, layout=layout, steps=steps, output_dir="run", resume=True, offload=offload, **RECIPE
            ) as engine:
                assert [engine.step(batch).step for batch in engine.batches()] == [steps]
                engine.save()
                weights = weights_of(engine)
        return weights

    weights, expected = on_ranks(4, work)[0], run_engine(task, steps=len(layouts), **RECIPE)[0]
    assert difference(weights, expected) < 1e-9
    assert cli.run(["export", "run", "--output", "plain.safetensors"]) == 0
    assert difference(load_file("plain.safetensors"), weights) == 0


def test_a_background_save_holds_its_own_step_while_training_goes_on(monkeypatch):
    def work():
        may_write, write = threading.Event(), save.write_durably
        monkeypatch.setattr(save, "write_durably", lambda *arguments: may_write.wait() and write(*arguments))
        with oarlock.Engine(Masked(), layout="zero=3", save_in_background=True, **RECIPE) as engine:
            batches = engine.batches()
            engine.step(next(batches))
            then, path = weights_of(engine), engine.save("saved")
            engine.step(next(batches))
            assert not path.exists()
            later = weights_of(engine)
            may_write.set()
            engine.load(path)
            assert difference(weights_of(engine), then) == 0 < difference(later, then)

    on_ranks(2, work)


def test_a_background_save_that_fails_fails_the_job(monkeypatch):
    def full(path, chunks):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(save, "write_durably", full)
    with pytest.raises(oarlock.TrainingFailed, match="No space left"):
        oarlock.train(Masked(), nproc=2, save_in_background=True, epochs=2)


def test_an_export_that_would_be_incomplete_fails_when_written():
    run = oarlock.train(Masked(), nproc=2, layout="zero=3").output_dir
    manifest = json.loads((path := run / "checkpoints/step-1/checkpoint.json").read_text())
    del manifest["files"]["model/rank-0.safetensors"], manifest["crc32"]
    path.write_text(json.dumps(manifest))
    assert cli.run(["export", str(run), "--output", "plain.safetensors"]) == 2
    assert not list(Path().glob("plain*"))


@pytest.mark.parametrize(("family", "layout"), [("gpt2", "tp=2,pp=2"), ("llama", "zero=3")])
def test_a_hugging_face_model_exports_a_folder_that_from_pretrained_loads(family, layout):
    from transformers import AutoModelForCausalLM

    class Task(Language):
        def save_assets(self, folder):
            (folder / "notes.txt").write_text("mine")

    run = oarlock.train(Task(family), nproc=4, layout=layout, lr=0.1).output_dir
    assert cli.run(["export", str(run), "--output", "exported"]) == 0
    for folder in (run / "model", Path("exported")):
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()) and model.config.use_cache
        assert difference(model.state_dict(), final_weights(run)) == 0
        assert (folder / "notes.txt").read_text() == "mine"
    assert oarlock.evaluate(Task(family), "exported").loss == pytest.approx(lines(run)[-1]["loss"])


@pytest.mark.slow
def test_a_sharded_adapter_exports_unsharded_and_gives_the_same_outputs():
    import peft

    task, ids = Language("llama", lora=True), torch.tensor([[3, 1, 4, 1, 5]])
    run = oarlock.train(task, nproc=3, layout="zero=3", lr=0.1).output_dir
    trained = task.model()
    trained.load_state_dict(final_weights(run), strict=True)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(Language("llama").model(), run / "model")
    assert torch.equal(loaded(ids).logits, trained(ids).logits)
    assert all("lora_" in key for key in load_file(run / "model/adapter_model.safetensors"))

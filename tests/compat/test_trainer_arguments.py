"""`oarlock convert` on the arguments of transformers' Trainer and of TRL, and the hints for their names."""

import json
import os
from pathlib import Path

import pytest
import torch
import yaml
from harness import difference, final_weights

import oarlock
from oarlock import cli
from oarlock.config import resolve


def converted(capsys, content, *flags, name="arguments.yaml"):
    if content is not None:
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    capsys.readouterr()
    code = cli.run(["convert", name, *flags])
    out, err = capsys.readouterr()
    return yaml.safe_load(out) if code == 0 else None, err


@pytest.mark.unit
def test_trainers_defaults_are_written_out(capsys):
    settings, _ = converted(
        capsys, {"gradient_accumulation_steps": 2, "optim": "adamw_torch"}, "--nproc", "4"
    )
    expected = {"nproc": 4, "batch_size": 64, "micro_batch_size": 8, "epochs": 3, "seed": 42, "lr": 5e-5}
    expected |= {
        "optimizer": "adamw",
        "weight_decay": 0,
        "clip_norm": 1,
        "schedule": "linear",
        "warmup_steps": 0,
    }
    assert settings == expected | {"momentum": 0.9, "beta2": 0.999, "adam_epsilon": 1e-8}


@pytest.mark.unit
def test_a_trl_file_becomes_the_chat_task_with_trls_defaults(capsys):
    text = "model_name_or_path: a/b\ndataset_name: c/d\nuse_peft: true\nlora_target_modules: [q, v]\n"
    settings, remarks = converted(
        capsys, text + "eos_token: <EOS_TOKEN>\nsave_strategy: no\npacking: true\nwarmup_ratio: 1e-1\n"
    )
    assert settings["set"] == {
        "model": "a/b",
        "context": 1024,
        "lora": 16,
        "lora_alpha": 32,
        "lora_targets": "q,v",
    }
    chosen = [settings[name] for name in ("task", "lr", "precision", "warmup_ratio", "save_freq")]
    assert chosen == ["chat", 2e-5, "bf16", 0.1, 0]
    assert all(key in remarks for key in ("dataset_name", "packing", "lora_dropout", "assistant_only_loss"))
    settings, _ = converted(capsys, "beta: 0.3\nloss_type: [sigmoid]\nfp16: true")
    assert (settings["lr"], settings["precision"], settings["set"]["beta"]) == (1e-6, "fp16", 0.3)


@pytest.mark.unit
def test_all_that_cannot_be_followed_is_named_at_once(capsys):
    faults = {"optim": "lion_8bit", "label_smoothing_factor": 0.1, "num_train_epochs": 0.5, "lerning_rate": 1}
    faults |= {
        "lr_scheduler_type": "inverse_sqrt",
        "loss_type": "ipo",
        "deepspeed": {"fp16": {"enabled": True}},
    }
    settings, error = converted(capsys, faults, name="arguments.json")
    assert settings is None and [key for key in faults if f"\n  {key} " not in error] == []


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.unit
def test_nothing_that_a_bin_file_names_is_run(capsys):
    torch.save(MakesAFolder(), "training_args.bin")
    settings, error = converted(capsys, None, name="training_args.bin")
    assert settings is None and "training_args.bin" in error and not Path("made").exists()
    assert "cannot be read safely" in converted(capsys, "text", name="training_args.bin")[1]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("per_device_train_batch_size", "--micro-batch-size, with --batch-size for a whole update"),
        ("eval_strategy", "--eval-steps"),
        ("save_strategy", "--save-freq or --save-steps"),
        ("early_stopping_patience", "--patience"),
        ("lora_r", "--set lora=VALUE"),
    ],
)
def test_trainers_names_get_their_hint_as_flags_and_as_keys(name, hint, capsys):
    assert cli.run(["train", f"--{name}", "1"]) == 2
    assert hint in capsys.readouterr().err
    with pytest.raises(oarlock.BadInput, match=hint.split()[0].strip("-,").replace("-", "_")):
        resolve.checked({name: 1}, "run.yaml")


class Tiny(oarlock.Task):
    def model(self):
        from transformers import GPT2Config, GPT2ForSequenceClassification

        torch.manual_seed(0)
        dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
        config = GPT2Config(
            vocab_size=9, n_positions=4, n_embd=8, n_layer=1, n_head=1, pad_token_id=0, **dropout
        )
        return GPT2ForSequenceClassification(config).double()

    def dataset(self, split):
        ids = torch.randint(1, 9, (24, 4), generator=torch.Generator().manual_seed(0))
        return [{"input_ids": row, "labels": row[0] % 2} for row in ids] if split == "train" else None

    def loss(self, output, batch):
        return torch.nn.functional.cross_entropy(output.logits, batch["labels"])


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param({"warmup_steps": 0.25, "weight_decay": 0.5}, marks=pytest.mark.slow),
        pytest.param({}, marks=pytest.mark.long),
        pytest.param(
            {"lr_scheduler_type": "constant", "warmup_steps": 3, "optim": "sgd"}, marks=pytest.mark.long
        ),
        pytest.param({"lr_scheduler_type": "polynomial", "max_steps": 7}, marks=pytest.mark.long),
        pytest.param(
            {
                "lr_scheduler_type": "cosine_with_min_lr",
                "lr_scheduler_kwargs": {"min_lr": 0.003},
                "warmup_steps": 2,
            },
            marks=pytest.mark.long,
        ),
    ],
)
def test_converted_arguments_give_trainers_weights(recipe, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(
        "theirs", train_sampling_strategy="sequential", **sizes, **recipe
    )
    trainer = transformers.Trainer(Tiny().model(), arguments, train_dataset=Tiny().dataset("train"))
    trainer.model_accepts_loss_kwargs = False  # this head ignores the count, and Trainer would not divide
    trainer.train()
    trainer.save_model()
    settings, _ = converted(capsys, arguments.to_json_string(), name="arguments.json")
    assert converted(capsys, None, name="theirs/training_args.bin")[0] == settings
    result = oarlock.train(Tiny(), **settings | {"output_dir": "ours"})
    assert difference(final_weights(result.output_dir), trainer.model.state_dict()) < 1e-6

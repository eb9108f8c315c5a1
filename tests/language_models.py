"""Tiny language models as tasks, with padding, masked labels and a length that changes by micro-batch."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import oarlock
from oarlock.tasks.gpt import GPT

VOCABULARY = 37


def hugging_face(family, experts="eager", **changes):
    import transformers

    sizes = {"vocab_size": VOCABULARY, "num_hidden_layers": 4, "num_attention_heads": 4, "hidden_size": 16}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 16}
    if family == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    options = {"experts_implementation": experts} if hasattr(config, "num_experts_per_tok") else {}
    return transformers.AutoModelForCausalLM.from_config(config, **options)


class Language(oarlock.Task):
    def __init__(
        self, family: str = "gpt", meta: bool = False, lora: bool = False, samples: int = 21, **changes
    ):
        self.family, self.meta, self.lora, self.samples, self.changes = family, meta, lora, samples, changes

    def model(self):
        with torch.device("meta" if self.meta else "cpu"):
            if self.family == "gpt":
                model = GPT(VOCABULARY, 16, **{"layers": 4, "width": 16, "heads": 4} | self.changes)
            else:
                model = hugging_face(self.family, **self.changes)
        if not self.meta:
            # Zero biases and unit norms would hide a bias added twice.
            for parameter in model.parameters():
                parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        if self.lora:
            import peft

            options = {
                "fan_in_fan_out": self.family == "gpt2",
                "init_lora_weights": False,
                "task_type": "CAUSAL_LM",
            }
            return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **options))
        return model

    def dataset(self, split):
        generator = torch.Generator().manual_seed(len(split))
        lengths = torch.randint(3, 13, (self.samples if split == "train" else 5,), generator=generator)
        return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]

    def collate(self, samples):
        ids = pad_sequence([sample[:-1] for sample in samples], batch_first=True)
        labels = pad_sequence([sample[1:] for sample in samples], batch_first=True, padding_value=-100)
        if self.family == "gpt":
            return {"ids": ids, "labels": labels}
        # Hiding the second token makes the mask matter, as padding on the right would not.
        return {
            "input_ids": ids,
            "attention_mask": ((ids != 0) & (torch.arange(ids.shape[1]) != 1)).long(),
            "labels": labels,
        }

    def logits(self, output):
        return (output if self.family == "gpt" else output.logits).flatten(0, 1)

    def loss(self, output, batch):
        labels = batch["labels"].flatten()
        return oarlock.Mean(
            F.cross_entropy(self.logits(output), labels, reduction="sum"), (labels >= 0).sum()
        )

    def metrics(self, output, batch):
        labels = batch["labels"].flatten()
        return {
            "accuracy": oarlock.Mean((self.logits(output).argmax(1) == labels).sum(), (labels >= 0).sum()),
            "rows": oarlock.WholeSet(len, batch["labels"][:, 0]),
        }


class Frozen(Language):
    """Its whole first half is frozen, so a first stage has nothing to learn."""

    def model(self):
        model = super().model()
        nn.ModuleList(
            [model.tokens, model.positions, *model.blocks[:2], model.blocks[3].mlp.up]
        ).requires_grad_(False)
        return model


class Deep(Language):
    """Twelve blocks. `lengths` has one for each sample."""

    def __init__(self, family="gpt", lengths=(9,) * 8, **changes):
        super().__init__(family, **{"layers" if family == "gpt" else "num_hidden_layers": 12}, **changes)
        self.lengths = lengths

    def dataset(self, split):
        generator = torch.Generator().manual_seed(0)
        return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in self.lengths]


class CheckpointsItself(Deep):
    def model(self):
        (model := super().model()).gradient_checkpointing_enable()
        return model

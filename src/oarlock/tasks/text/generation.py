"""Sample an answer from a trained language model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import oarlock
from oarlock.tasks.arguments import refuse


@dataclass(frozen=True)
class Request:
    prompt: str
    system: str | None
    max_new_tokens: int
    temperature: float
    seed: int

    def __post_init__(self) -> None:
        if not self.prompt:
            raise oarlock.BadInput("--prompt is empty; give some text")
        try:
            (self.prompt + (self.system or "")).encode()
        except UnicodeEncodeError:
            raise oarlock.BadInput("the prompt is not valid UTF-8; check the terminal's encoding") from None


@torch.no_grad()
def of_bytes(model: Any, request: Request) -> str:
    """Continue the prompt with the byte-level GPT."""
    refuse("for a model without a chat template; leave it out", **{"--system": request.system})
    ids, generator = list(request.prompt.encode()), torch.Generator().manual_seed(request.seed)
    model.eval()
    for _ in range(request.max_new_tokens):
        logits = model(torch.tensor([ids[-model.positions.num_embeddings :]]))[0, -1].double()
        if request.temperature:
            logits = torch.multinomial(
                ((logits - logits.max()) / request.temperature).softmax(0), 1, generator=generator
            )
        ids.append(int(logits if request.temperature else logits.argmax()))
    return bytes(ids[-request.max_new_tokens :]).decode(errors="replace")


def of_folder(folder: Path, state: dict[str, Tensor] | None, request: Request, is_chat: bool | None) -> str:
    """Generate with a Hugging Face model, with `state` as its weights if given.

    If `is_chat` is None, the prompt is a user's turn where the tokenizer has a chat template.
    """
    from oarlock.tasks.text.huggingface.files import refusing
    from oarlock.tasks.text.huggingface.model import LanguageModel

    files = LanguageModel(folder, pretrained=True, dropout=None, name="this model")
    tokenizer = files.tokenizer
    if tokenizer.chat_template and is_chat is not False:
        messages = [{"role": "system", "content": request.system}] if request.system is not None else []
        with refusing("the chat template refuses the prompt", "leave out --system"):
            text = tokenizer.apply_chat_template(
                [*messages, {"role": "user", "content": request.prompt}],
                tokenize=False,
                add_generation_prompt=True,
            )
        (ids,) = files.encode([str(text)])
    else:
        refuse("for a model that continues plain text; leave it out", **{"--system": request.system})
        ids = files.special_tokens[0] + files.encode([request.prompt])[0]
    if (room := (files.context_limit or 2**62) - len(ids)) < 1:
        raise oarlock.BadInput(
            f"the prompt has {len(ids)} tokens, and the model takes {files.context_limit}; shorten it"
        )
    model: Any = files.for_generation(state)
    _to_best_device(model)
    sampling: dict[str, Any] = {"do_sample": request.temperature > 0}
    sampling |= {"temperature": request.temperature} if request.temperature else {}
    torch.manual_seed(request.seed)
    with refusing("the model cannot generate", "check its generation_config.json"):
        inputs = torch.tensor([ids], device=model.device)
        output = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(room, request.max_new_tokens),
            **sampling,
        )
    # Decoded alone, an answer may lose its first space.
    before, whole = (str(tokenizer.decode(each, skip_special_tokens=True)) for each in (ids, output[0]))
    return (
        whole.removeprefix(before)
        if whole.startswith(before)
        else str(tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True))
    )


def _to_best_device(model: nn.Module) -> None:
    size = sum(each.nbytes for each in model.parameters())
    if torch.cuda.device_count() and 1.2 * size < torch.cuda.mem_get_info()[0]:
        model.cuda()
    else:
        model.float()  # half precision is slow on most CPUs

"""Packed conversations, with the variable-length kernel and with 4-bit layers, against padded ones in float32."""

import pytest
from chat_models import conversations, save, write
from harness import lines

import oarlock
from oarlock.tasks.text.chat.task import Chat


@pytest.mark.parametrize("options", [{}, {"lora": 2, "quantize": "nf4"}], ids=["whole", "QLoRA"])
def test_packing_in_half_precision_gives_the_padded_losses(device, options, caplog):
    pytest.importorskip("bitsandbytes" if options else "transformers")
    save(hidden_size=64, intermediate_size=64, head_dim=16)
    write("a.jsonl", [{"messages": each} for each in conversations(24)])

    def losses(packing, **settings):
        task = Chat("a.jsonl", "tiny", packing=packing, **options)
        run = oarlock.train(task, device=device, steps=3, lr=1e-3, print_freq=1, **settings).output_dir
        return [line["loss"] for line in lines(run)]

    assert losses(True, amp=True) == pytest.approx(losses(False), rel=0.02)
    assert "kernel fails" not in caplog.text

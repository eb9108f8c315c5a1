import os
import re
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

CELL = """
import sys, time, oarlock
sys.path.insert(0, {tests!r})
from toys import Masked
for nproc in (1, 2):
    oarlock.train(Masked(), nproc=nproc, steps=4, batch_size=6, print_freq=1, output_dir=f"run{{nproc}}",
                  callbacks=lambda *_: time.sleep(0.11))
"""


@pytest.mark.long
def test_a_notebooks_cell_gets_a_bar_also_from_forked_ranks():
    environment = os.environ | {"IPYTHONDIR": "ipython"}
    environment.pop("PYTEST_CURRENT_TEST")  # with it, the kernel captures less
    manager, client = start_new_kernel(env=environment)
    shown = []
    try:
        reply = client.execute_interactive(
            CELL.format(tests=str(Path(__file__).parents[1])),
            output_hook=lambda message: shown.append(message["content"].get("text", "")),
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    for run in "".join(shown).split("Training Masked")[1:3]:
        assert re.search("\r█{10}░{10} 2/4 loss", run) and "step 2/4" not in run and "Finished after 4" in run
    assert "█" not in Path("run2/logs/rank-0.log").read_text()

import pytest

from oarlock.tasks.digits import Digits
from oarlock.tasks.text import Text
from oarlock.tasks.text.chat.task import Chat

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("task", [Text("books"), Chat("talk.jsonl", model="folder")])
def test_a_language_models_contract_has_its_adapters_and_nothing_about_a_silos_files(task):
    arguments = set(task.contract().arguments)
    assert {"context", "lora", "lora_alpha", "dropout"} <= arguments
    assert not arguments & {"data_dir", "model", "encoding", "field", "val_fraction", "mix"}


def test_a_subclass_with_other_data_does_not_declare_the_digits():
    class Odd(Digits):
        def dataset(self, split):
            return None

    assert Odd().contract().classes is None

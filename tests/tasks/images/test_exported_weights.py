import pytest

import oarlock
from oarlock.tasks.images import Images


@pytest.mark.unit
def test_weights_of_another_model_than_the_default_name_the_argument_to_add():
    state = {"classes": ["a", "b"], "model": "logistic", "size": 8, "stored_shape": None, "pretrained": None}
    with pytest.raises(oarlock.BadInput, match="add --set model=logistic"):
        Images("photos").load_preprocessing_state(state)
    task = Images("photos", model="logistic")
    task.load_preprocessing_state(state)
    assert task.preprocessing_state()["size"] == 8

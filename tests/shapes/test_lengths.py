import datasets
import pytest

from neuron_hf.shapes.lengths import Table

TEXTS = ["", "four", "eleven more", "ab"]


@pytest.mark.parametrize(
    "nest", [str, lambda text: [{"content": text[:1]}, {"content": text[1:]}], lambda text: [[text], []]]
)
def test_the_size_of_a_text_is_read_from_arrow_however_it_is_nested(nest):
    rows = datasets.Dataset.from_list([{"prompt": nest(text)} for text in TEXTS])
    rows = datasets.concatenate_datasets([rows, rows.select(range(1, 3))])
    assert Table(rows).text_sizes("prompt").tolist() == [0, 4, 11, 2, 4, 11]
    assert Table(rows.select([5, 3])).text_sizes("prompt").tolist() == [11, 2]

import numpy as np

from tests import tiny
from tokenmill.runtime.runner import Span


def test_rows_keep_no_more_memory_alive_than_they_are_charged_for(exported, model):
    runner = tiny.open_folder(exported(precision="fp32", layout="dynamic"), rows=16)
    lengths, text = dict(enumerate([250] + [3 + row for row in range(15)])), list(range(100, 400))
    expected = tiny.logits_of(model, text)

    def check_memory():
        arrays = [array for row in lengths for array in runner.read(row, lengths[row])]
        alive = {id(array.base): array.base.nbytes for array in arrays}
        # Half of the charge is for a call's second copy.
        assert sum(alive.values()) <= sum(map(runner.row_size.bytes_for, lengths.values())) / 2

    def decode(rows):
        found = runner.run([Span(row, lengths[row], [text[lengths[row]]], 1) for row in rows])
        assert np.abs(found - expected[[lengths[row] for row in rows]]).max() < 1e-3
        lengths.update({row: lengths[row] + 1 for row in rows})
        check_memory()

    for row, length in lengths.items():
        runner.run([Span(row, 0, text[:length], 0)])
    for finished in range(8):
        decode(range(16 - finished))
    runner.copy(0, 1, 0, 2)
    lengths[1] = 2
    for row in [0, *range(3, 16)]:
        runner.truncate(row, 0)
        del lengths[row]
        check_memory()
    decode([1, 2])

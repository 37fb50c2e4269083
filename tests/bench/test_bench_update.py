import pytest
import torch

from mla_core.bench import runner, update
from mla_core.bench.cells import Options
from mla_core.bench.peers import Peers
from mla_core.bench.workloads import Shape


@pytest.mark.parametrize("suite", [update.fused, update.in_place])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_only_a_contestant_that_does_the_work_is_timed(suite, dtype, device):
    (cell,) = suite(Options(device, Peers(device), shapes=[Shape(2, 3)], dtypes=[dtype]))
    contestants = cell.prepare()
    ours = contestants[-1]
    for contestant in (*contestants[1:], ours):  # Each starts from the same inputs.
        result = contestant.launch(0)
        assert contestant.error(result) <= contestant.bound

    idle = ours._replace(launch=lambda _: result)
    with pytest.raises(runner.WrongResult):
        runner.measure(cell._replace(prepare=lambda: [ours, idle]), device)

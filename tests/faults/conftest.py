import warnings

import pytest

from tests.faults.plans import SHORT, STAGES

SEED = 1


@pytest.fixture(scope="session", params=list(SHORT))
def evidence(request, tmp_path_factory):
    """What the short set of faults left. Playing it fails if the deployment does not serve again after one."""
    stage = STAGES[request.param](tmp_path_factory.mktemp(request.param), SEED)
    evidence = stage.play(SHORT[request.param])
    assert stage.injected.keys() | stage.left_out == SHORT[request.param].keys()
    if stage.left_out:
        warnings.warn(f"{stage.left_out} needs the right to mount a disk, and was left out", stacklevel=1)
    return evidence

"""The speed benchmark's contenders compute one layer, and its check would notice otherwise."""

import pytest

from benchmarks.layer.cases import Case
from benchmarks.layer.contenders import chainer_contenders
from benchmarks.layer.speed import check_agreement


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("width", [12, 13])
def test_contenders_agree(device, kind, ndim, width):
    case = Case(8, width, 5, 3, pattern=kind, ndim=ndim)
    contenders = chainer_contenders(case, device)
    check_agreement(case, contenders)
    contenders["L.Linear"].leaves[1].array[0, 0] += 1
    with pytest.raises(AssertionError, match=r"L\.Linear is off"):
        check_agreement(case, contenders)

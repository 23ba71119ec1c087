"""CUDA and CuPy give what the CPU gives."""

import pytest
import torch

from benchmarks.gpu import disagreements
from couchside import pipeline
from couchside.bundle import load_models
from couchside.morphology import label
from couchside.plan import prepare_plan
from couchside.report import Options
from couchside.tensors import choose_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


def test_the_gpu_is_chosen_by_itself():
    assert choose_device().type == "cuda"


def test_cupy_finds_the_same_pieces_as_scipy():
    pytest.importorskip("cupy")
    mask = torch.rand(20, 30, 40, generator=torch.Generator().manual_seed(0)) < 0.25
    here, there = label(mask), label(mask.cuda()).cpu()
    assert len(torch.stack([here, there]).flatten(1).unique(dim=1).T) == here.max() + 1 == there.max() + 1


@pytest.mark.parametrize("method", ["default", "published"])
def test_whole_job_matches_the_cpu(course, fraction, plan, models, method):
    cuda = choose_device("cuda")
    on_gpu = prepare_plan(course.ct, course.structures, cuda, {})
    here = pipeline.run(plan, fraction.volume, models, Options(method=method), {}).report
    there = pipeline.run(on_gpu, fraction.volume, load_models(cuda), Options(method=method), {}).report
    assert there.device == "cuda" and disagreements(here, there) == []

"""The table of patches, against the installed packages. Nothing is compiled."""

from types import SimpleNamespace

import pytest
import torch

from harness._torch.patches import Patch
from harness.model.moved_names import UnsupportedTorchError

# These attributes are made by their class's constructor.
INSTANCES = {
    Patch.GRAPH_CODE: lambda config: torch.fx.Graph(),
    Patch.RESTARTS: lambda config: Patch.RESTARTS.owner(config),
}


@pytest.mark.parametrize("patch", Patch, ids=lambda patch: patch.name)
def test_every_target_exists(patch, project):
    if patch.module.startswith("triton"):
        pytest.importorskip("triton")
    owner = INSTANCES[patch](project.pytester.parseconfig()) if patch in INSTANCES else patch.owner
    assert patch.purpose and patch.attribute in dir(owner)


def test_no_target_is_listed_twice():
    assert len({(each.module, each.owner_name, each.attribute) for each in Patch}) == len(Patch)


def test_a_patch_is_undone_after_an_error():
    original = Patch.BISECTOR.original
    with pytest.raises(ZeroDivisionError), Patch.BISECTOR.replace({}):
        1 / len(Patch.BISECTOR.original)
    assert Patch.BISECTOR.original is original


def test_only_a_required_target_is_missed():
    bare = SimpleNamespace()
    with pytest.raises(UnsupportedTorchError, match=r"Graph\._codegen \(with which"):
        Patch.GRAPH_CODE.replace(None, on=bare)
    with Patch.RESTARTS.replace(True, on=bare):
        assert not vars(bare)

"""Only a module that is sure to declare the same everywhere may lose a golden."""

import pytest

from harness.goldens.certainty import declares_plainly

START = "import os, torch\nfrom harness import case, op\nfrom helpers import declare, MODES\n"


@pytest.mark.parametrize(
    ("text", "is_plain"),
    [
        ("@case(inputs=lambda: f() if g else 0)\ndef one(x):\n    if x: declare()", True),
        ("V2 = ['v2']\none = case(modes=V2, params={'d': [torch.half]})(torch.nn.ReLU)", True),
        ("@op('(Tensor x) -> ()')\ndef f(x): ...\nLIMIT = torch.ones(2)", True),
        ("declare('one')", False),
        ("if os.environ.get('BIG'):\n    declare('one')", False),
        ("for name in MODES:\n    case(name=name)(abs)", False),
        ("[case(name=name)(abs) for name in MODES]", False),
        ("torch.cuda.is_available() and case(name='one')(abs)", False),
        ("@declare\ndef one(x): ...", False),
        ("class Holder:\n    one = declare('one')", False),
        ("@case(modes=MODES)\ndef one(x): ...", False),
        ("@case(**MODES)\ndef one(x): ...", False),
        ("BIG = torch.cuda.is_available()\n@case(golden=BIG)\ndef one(x): ...", False),
        ("class Holder:\n    if MODES:\n        @case()\n        def one(x): ...", False),
        ("class Holder:\n    @declare\n    def one(x): ...", False),
        ("P = {'k': [1]}\nP['k'] = MODES\n@case(params=P)\ndef one(x): ...", False),
        ("M = ['v2']\nfrom helpers import M\n@case(modes=M)\ndef one(x): ...", False),
        ("M = ['v2']\nfrom helpers import *\n@case(modes=M)\ndef one(x): ...", False),
        ("from helpers import case\n@case()\ndef one(x): ...", False),
        ("one = case()(declare)", False),
        ("import torch.nn\nclass Net(torch.nn.Module): pass\none = case()(Net)", True),
        ("def (", False),
    ],
)
def test_forms(tmp_path, text, is_plain):
    (tmp_path / "cases.py").write_text(START + text)
    assert declares_plainly(tmp_path / "cases.py") == is_plain

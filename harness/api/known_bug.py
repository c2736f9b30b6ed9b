"""`known_bug`: a failure that is expected, and must stay exactly as declared."""

from collections.abc import Sequence

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harness.model.errors import DeclarationError, did_you_mean, points_at_user
from harness.model.findings import KINDS
from harness.model.known_bugs import KnownBug
from harness.model.modes import DEVICES, Selector

# A changed graph is accepted by updating the golden, not by a mark.
_MARKABLE = [kind for kind in KINDS if kind not in ("golden", "unchecked")]


@points_at_user
def known_bug(
    reason: str,
    *,
    kinds: str | Sequence[str],
    modes: Selector | None = None,
    torch: str = "",
    match: str = "",
    device: str | None = None,
    strict: bool = True,
) -> KnownBug:
    """Expects a failure of one of `kinds` in `modes`, on the versions in `torch` (">=2.8,<2.16").

    The cell fails if the bug is gone, and on any other kind of failure. `match` narrows the mark
    to findings that contain this text, and `device` to "cpu" or "cuda". With `strict=False`, a cell
    in which the bug does not show passes.
    """
    if not isinstance(reason, str) or not reason.strip():
        raise DeclarationError(f"known_bug needs a reason or a URL first; got {reason!r}.")
    named = tuple(kinds) if isinstance(kinds, list | tuple | set) else (kinds,)
    for kind in named or [None]:
        if kind not in _MARKABLE:
            raise DeclarationError(
                f"known_bug cannot mark the kind {kind!r}.{did_you_mean(kind, _MARKABLE)} "
                f"The kinds are {', '.join(_MARKABLE)}."
            )
    if not isinstance(match, str):
        raise DeclarationError(f"match= takes text to look for in the message; got {match!r}.")
    if device not in (None, *DEVICES):
        raise DeclarationError(f'device= takes "cpu" or "cuda"; got {device!r}.')
    if not isinstance(strict, bool):
        raise DeclarationError(f"strict= takes True or False; got {strict!r}.")
    versions = _parse_versions(torch)
    return KnownBug(reason, tuple(map(str, named)), modes, versions, match, device, strict)


def _parse_versions(text: object) -> SpecifierSet:
    try:
        return SpecifierSet(str(text))
    except InvalidSpecifier:
        raise DeclarationError(
            f'torch= takes a version range such as ">=2.8,<2.16" or "==2.13.*"; got {text!r}.'
        ) from None

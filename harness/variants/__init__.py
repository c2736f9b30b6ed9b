"""The ways to vary a call, for the `stock` modes and for audits."""

from collections.abc import Collection, Iterator

from harness.model.errors import DeclarationError, did_you_mean
from harness.variants.autocast import AUTOCAST
from harness.variants.channels_last import CHANNELS_LAST
from harness.variants.dimensions import DIMENSIONS
from harness.variants.dtypes import DTYPES
from harness.variants.edges import MASKS
from harness.variants.floats import FLOATS
from harness.variants.indices import INDICES
from harness.variants.inner_sizes import INNER_SIZES
from harness.variants.large_offsets import LARGE_OFFSETS
from harness.variants.layouts import LAYOUT_KINDS, UNALIGNED
from harness.variants.leading_sizes import EMPTY, SIZES
from harness.variants.long_rows import LONG_ROWS
from harness.variants.mixed_dtypes import MIXED_DTYPES
from harness.variants.optional import OPTIONAL
from harness.variants.overlapping import OVERLAP
from harness.variants.pieces import PIECES
from harness.variants.scalars import SCALARS
from harness.variants.values import VALUE_KINDS
from harness.variants.variant import FOR_AUDIT, FOR_STOCK, CallArgs, Variant, VariantKind
from harness.variants.vector_sizes import VECTOR_SIZES

__all__ = ["CallArgs", "Variant", "VariantKind", "register"]

VARIANT_KINDS: dict[str, VariantKind] = {
    kind.word: kind
    for kind in (
        *(FLOATS, *LAYOUT_KINDS, UNALIGNED, CHANNELS_LAST, PIECES, OVERLAP),
        *(SIZES, EMPTY, DIMENSIONS, INNER_SIZES, DTYPES, MIXED_DTYPES, OPTIONAL, AUTOCAST),
        *(*VALUE_KINDS, SCALARS, VECTOR_SIZES),  # Those that need no new compile come first.
        *(MASKS, INDICES, LONG_ROWS, LARGE_OFFSETS),
    )
}


def register(kind: VariantKind) -> None:
    """Adds a kind of variant from outside the harness."""
    taken = {*VARIANT_KINDS, *(each.covered_by for each in VARIANT_KINDS.values())}
    if not kind.word.isidentifier() or kind.word in taken:
        raise DeclarationError(f"A variant needs one word that is not taken; got {kind.word!r}.")
    if not kind.used_by or not set(kind.used_by) <= {FOR_STOCK, FOR_AUDIT}:
        raise DeclarationError(f'used_by= lists "stock", "audit" or both; got {kind.used_by!r}.')
    VARIANT_KINDS[kind.word] = kind


def kinds_for(user: str) -> list[VariantKind]:
    return [each for each in VARIANT_KINDS.values() if user in each.used_by]


def variants_for(user: str, args: CallArgs) -> Iterator[Variant]:
    return (variant for kind in kinds_for(user) for variant in kind.variants(args))


def unsupported_words(value: object, user: str, others: Collection[str]) -> set[str]:
    """Reads `unsupported=`: words of variants, or `others`. Adds the words that those cover."""
    kinds = kinds_for(user)
    known = [*(x.word for x in kinds), *others, *(x.covered_by for x in kinds if x.covered_by)]
    known, found = list(dict.fromkeys(known)), set[str]()
    for word in value if isinstance(value, list | tuple | set) else [value]:
        if not isinstance(word, str) or word not in known:
            raise DeclarationError(
                f"{word!r} cannot be declared unsupported.{did_you_mean(word, known)} "
                f"The words are {', '.join(known)}."
            )
        found.add(word)
    while covered := {each.word for each in kinds if each.covered_by in found} - found:
        found |= covered
    return found

"""The lines that make an op exist in a script: its definition, or the imports that bring it."""

import keyword
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from harness._torch.ops.definitions import Definition, definition_of, loaded_libraries
from harness._torch.ops.library import KERNELS, Op, schema_of, signature_of
from harness.diagnose.reproducer.python_syntax import UnportableError, is_test_tool, package_of
from harness.system.origins import is_installed


class Definitions(Protocol):
    """What registering an op needs of the script's top."""

    seen: Mapping[Op, Definition]
    local_modules: set[str]
    stands_alone: bool

    def name(self, value: object, wanted: str) -> str: ...

    def expression(self, value: object) -> str: ...


def registration(op: Op, source: Definitions) -> list[str]:
    found = definition_of(op, source.seen.get(op))
    home = getattr(found.kernel, "__module__", None)
    if home in source.local_modules:
        return []
    if found.kernel is None or is_installed(package_of(found.kernel)):
        return list(_imports(op, found, source))
    name, signature = op.name(), signature_of(op)
    kernel = _function(op, found.kernel, "kernel", source)
    if op in KERNELS:
        kernel = f"torch.no_grad()({kernel})"
    tags = [f"torch.Tag.{tag.name}" for tag in op.tags if tag.name != "pt2_compliant_tag"]
    tagged = f", tags=({', '.join(tags)},)" if tags else ""
    if found.dispatch_key:
        lines = [
            f"torch.library.define({name!r}, {signature!r}{tagged})",
            f"torch.library.impl({name!r}, {found.dispatch_key!r}, {kernel})",
        ]
    else:
        lines = [
            f"torch.library.custom_op({name!r}, {kernel}, mutates_args={schema_of(op).mutated}, "
            f"schema={signature!r}{tagged})"
        ]
    if found.fake:
        fake = _function(op, found.fake, "fake", source)
        lines.append(f"torch.library.register_fake({name!r}, {fake})")
    if found.backward:
        backward, context = map(source.expression, (found.backward, found.setup_context))
        lines.append(
            f"torch.library.register_autograd({name!r}, {backward}, setup_context={context})"
        )
    return lines


def _function(op: Op, function: Callable[..., Any], role: str, source: Definitions) -> str:
    """The function's source. `op` fills in the schema's defaults, which a lambda does here."""
    wanted = f"{op.name().partition('::')[2]}_{role}"
    inner = getattr(function, "__wrapped__", None)
    if inner is None or not is_test_tool(sys.modules.get(function.__globals__["__name__"])):
        return source.name(function, wanted)
    if is_test_tool(inner):  # The fake kernel of an op that returns nothing.
        return "lambda *args, **kwargs: None"
    name, arguments = source.name(inner, wanted), schema_of(op).arguments
    if "=" not in signature_of(op):
        return name
    defaults = source.expression([item.default for item in arguments if not item.keyword_only])
    keywords = source.expression({arg.name: arg.default for arg in arguments if arg.keyword_only})
    return f"lambda *args, **kwargs: {name}(*args, *{defaults}[len(args):], **{keywords} | kwargs)"


def _imports(op: Op, found: Definition, source: Definitions) -> Iterator[str]:
    packages = {package_of(each) for each in (found.kernel, found.fake) if each}
    if found.kernel is None:
        packages |= {name for name in sys.modules if name.startswith(op.namespace.lstrip("_"))}
        for library in loaded_libraries():
            if owners := [name for name in Path(library).parts if _is_package(name)]:
                packages.add(owners[0])
            elif source.stands_alone:
                raise UnportableError(f"it would need your library {Path(library).name} beside it")
            else:
                yield f"torch.ops.load_library({library!r})"
    for package in sorted(filter(_is_package, packages)):
        source.name(sys.modules[package], package)
    if found.fake and not is_installed(package_of(found.fake)):
        fake = _function(op, found.fake, "fake", source)
        yield f"torch.library.register_fake({op.name()!r}, {fake})"


def _is_package(name: str) -> bool:
    is_name = name.isidentifier() and not keyword.iskeyword(name) and name in sys.modules
    return is_name and name not in sys.stdlib_module_names and is_installed(name)

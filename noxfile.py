"""The sessions of `./nox -s NAME`. Arguments after `--` go to pytest."""

import nox

TORCH = "torch==2.13.0"

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "virtualenv"


@nox.session
def cases(session: nox.Session) -> None:
    """Run the bundled cases against their goldens."""
    session.install(TORCH, "ninja", "-e", ".")
    session.run("pytest", "-n", "auto", "-o", "testpaths=cases", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the harness's own tests, and the bundled cases."""
    session.install(TORCH, "-e", ".[test]")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz for ten minutes. A later --harness-fuzz sets another time."""
    session.install(TORCH, "-e", ".")
    session.run("pytest", "-n", "auto", "--harness-fuzz=600", "cases/fuzzed.py", *session.posargs)


@nox.session
def catalogue(session: nox.Session) -> None:
    """Generate the catalogue's page and data from cases/known_bugs."""
    session.install(TORCH, "-e", ".")
    session.run("python", "tools/catalogue.py")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the layering of imports."""
    session.install(TORCH, "-e", ".[lint]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")

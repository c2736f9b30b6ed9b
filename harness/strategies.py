"""Hypothesis strategies for schemas and programs. See docs/fuzzing.md."""

from harness.fuzzing.drawing_programs import programs
from harness.fuzzing.drawing_schemas import schemas
from harness.fuzzing.evaluating import traits
from harness.fuzzing.generated_kernels import op_for
from harness.fuzzing.signatures import unsupported
from harness.fuzzing.syntax import Program

__all__ = ["Program", "op_for", "programs", "schemas", "traits", "unsupported"]

"""The models as cases, with every check on."""

from models import MODELS

from harness import case

for name, (model, inputs) in MODELS.items():
    case(inputs=inputs, name=name)(model)

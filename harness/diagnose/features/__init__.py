"""What a program does, in the terms by which the catalogue knows torch's bugs."""

import inspect

from harness.diagnose.features import custom_ops, production, shared_memory, training

FEATURES = {
    name: function
    for module in (custom_ops, shared_memory, production, training)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}

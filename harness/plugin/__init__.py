"""The pytest plugin. `torch_op_harness_plugin` starts it in projects that have cases."""

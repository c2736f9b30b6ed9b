from importlib.metadata import entry_points

pytest_plugins = ["pytester"]

# A GPU host may be offline, and have torch and pytest but not this package.
if not entry_points(group="pytest11", name="torch-op-harness"):
    pytest_plugins.append("torch_op_harness_plugin")

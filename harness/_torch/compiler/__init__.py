"""Dynamo, AOTAutograd and Inductor: their settings, logs and passes."""

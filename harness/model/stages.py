"""The names of a compile's graphs, in the order in which they arise. See docs/goldens.md."""

PASS_STAGES = ("before_pass", "after_pass")
BACKWARD_STAGES = ("aot_backward", "post_grad_backward")
STAGES = ("dynamo", "rewritten", "export", "aot", *PASS_STAGES, "post_grad", *BACKWARD_STAGES)
INDUCTOR_STAGES = (*PASS_STAGES, "post_grad", "post_grad_backward")

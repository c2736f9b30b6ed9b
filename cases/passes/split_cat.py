"""torch's own split and cat passes. Each program runs with its pass on, and with it off."""

import torch

from harness import case, counter

PRE, POST = "pre_grad_fusion_options", "post_grad_fusion_options"
# The other passes match only what these have put in a normal form.
NORMALIZATION = {PRE: "normalization_pass", POST: "normalization_aten_pass"}
# No op here writes, so v1 and v2 give the same graphs.
MODES = "inductor-v2-default"


def inputs():
    return torch.randn(3, 8)


def fires(name, times=1, setting=PRE, **options):
    def declare(program):
        on = {NORMALIZATION[setting]: {}, name: options}
        off = {other: value for other, value in on.items() if other != name}
        for state, passes, n in (("on", on, times), ("off", off, 0)):
            case(
                name=f"{program.__name__}_{state}",
                inputs=inputs,
                modes=MODES,
                inductor_config={setting: passes},
                expect=counter(name, n),
            )(program)
        return program

    return declare


@fires("normalization_pass")
def normalization(x):
    return [part.relu() for part in torch.split(x, [4, 4], 1)]


@fires("remove_split_with_size_one_pass")
def split_into_one(x):
    return torch.split(x, [8], 1)[0].relu()


@fires("merge_getitem_cat_pass")
def cat_of_neighbours(x):
    parts = torch.split(x, [2, 2, 4], 1)
    return torch.cat([parts[0], parts[1]], 1).sin(), parts[2].relu()


@fires("merge_stack_tahn_unbind_pass", times=0)
def stack_tanh_unbind(x):
    """torch still takes this option, but has no pattern behind it. This fails if one returns."""
    stacked = torch.stack(torch.split(x, [4, 4], 1), 1).tanh()
    return [part * 2 for part in stacked.unbind(1)]


@fires("merge_splits_pass")
def split_of_a_split(x):
    left, right = torch.split(x, [4, 4], 1)
    return [part.relu() for part in (*torch.split(left, [2, 2], 1), right)]


@fires("mutate_cat_pass")
def cat_of_parts_still_in_use(x):
    parts = torch.split(x, [2, 2, 4], 1)
    return torch.cat([parts[0], parts[1]], 1).sin(), parts[0].relu(), parts[2].relu()


@fires("split_cat_pass")
def split_and_squeeze(x):
    return [torch.squeeze(part, 1).relu() for part in torch.split(x, [1] * 8, 1)]


@fires("unbind_stack_pass")
def unbind_then_stack(x):
    return torch.stack(torch.unbind(x, 1), 1).relu()


@fires("normalization_aten_pass", setting=POST)
def normalization_aten(x):
    return [part.relu() for part in torch.split(x, [4, 4], 1)]


@fires("split_cat_aten_pass", setting=POST, threshold_to_cat=2)
def cat_of_a_split(x):
    parts = torch.split(x, [2, 2, 4], 1)
    return torch.cat([parts[0], parts[1], x.relu()], 1), parts[2].relu()


@fires("select_cat_aten_pass", setting=POST)
def cat_of_selects(x):
    planes = x.view(3, 2, 4).relu()
    return torch.cat([planes[:, 0], planes[:, 1]], 1)


@case(
    inputs=inputs,
    modes=MODES,
    inductor_config={
        PRE: {"normalization_pass": {}, "split_cat_pass": {}, "unbind_stack_pass": {}}
    },
    expect=[
        counter("normalization_pass", 2),
        counter("split_cat_pass", 1),
        counter("unbind_stack_pass", 1),
    ],
)
def three_in_a_row(x):
    """The split and the squeezes become an unbind, which then cancels against the stack."""
    return torch.stack([torch.squeeze(part, 1) for part in torch.split(x, 1, 1)], 1).relu()

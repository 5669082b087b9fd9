"""`post_balance` in other loops. As a script, this is one of three ranks."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from plait import PlaitError
from plait.balancing import post_balance
from tests.support.checkout import ROOT
from tests.support.ranks import torchrun

# Each rank's pictures' lengths: uneven, with ranks that have none, and with fewer than there are ranks.
CASES = [
    ([9, 8, 7, 6, 1], [2], [1, 1]),
    ([5, 5, 5, 4], [], []),
    ([], [3, 3], []),
    ([], [], []),
    ([2], [2], [2]),
]


@dataclass
class Row:
    name: str
    tensors: dict


def picture(rank, at, length):
    return torch.randn(length, 4, generator=torch.Generator().manual_seed(10 * rank + at)).requires_grad_()


def check_gradients(case, rank):
    """Of the weights, and of inputs that went to another rank, against all the work in this process."""
    torch.manual_seed(0)
    encoder, everyones = (
        torch.nn.Linear(4, 3),
        [
            [picture(owner, at, length) for at, length in enumerate(lengths)]
            for owner, lengths in enumerate(case)
        ],
    )

    def loss_of(features):
        return sum(
            ((at + 1) * each.tanh().sum() for at, each in enumerate(features)), 0 * encoder.weight.sum()
        )

    sum(loss_of(map(encoder, own)) for own in everyones).backward()
    expected, encoder.weight.grad = encoder.weight.grad, None
    own = [picture(rank, at, length) for at, length in enumerate(case[rank])]
    shared = post_balance(own, case[rank])
    shared.tie(loss_of(shared.restore(list(map(encoder, shared.items))))).backward()
    dist.all_reduce(encoder.weight.grad)
    torch.testing.assert_close(encoder.weight.grad, expected)
    torch.testing.assert_close([each.grad for each in own], [each.grad for each in everyones[rank]])
    if case == CASES[0]:
        assert sum(map(len, shared.items)) <= 13


def check_inside_ddp(rank):
    """A rank without pictures reduces its gradients before it returns any, and the others after."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

        def forward(self, rows):
            states = [self.encoder(each) if rank == 0 else each.detach() for each in rows]
            shared = post_balance(states, list(map(len, rows)))
            return shared.tie(sum(self.head(each.mul_(2)).sum() for each in shared.items))

    model = torch.nn.parallel.DistributedDataParallel(Model(), find_unused_parameters=True)
    model([picture(rank, at, 1 if rank else 9) for at in range(6)]).backward()
    assert model.module.head.bias.grad == (6 * 9 + 12) / 3


def check_any_item(rank):
    def row(at):
        kinds = (torch.bool, torch.bfloat16, torch.int16, torch.float64)
        tensors = {kind: torch.arange(6 * at).view(at, 6).T.to(kind) for kind in kinds}
        return Row(f"{rank} {at}", tensors | {"scalar": torch.tensor(at)})

    own = [row(at) for at in range(6 * (rank == 1))]
    shared = post_balance(own, [50, 1, 1, 1, 1, 1][: len(own)], padded=True)
    assert shared.items
    for back, given in zip(shared.restore(shared.items), own, strict=True):
        assert back.name == given.name
        torch.testing.assert_close(back.tensors, given.tensors, rtol=0, atol=0)


def test_items_results_and_gradients_reach_their_ranks():
    result = torchrun(3, __file__)
    assert result.returncode == 0, result.stderr[-4000:]


def test_alone_nothing_moves():
    shared = post_balance(["a", "b"], torch.tensor([3, 1]))
    assert (shared.items, shared.restore([1, 2])) == (["a", "b"], [1, 2])
    with pytest.raises(PlaitError, match="each of the 2 items, not 1"):
        shared.restore([1])


@pytest.mark.slow
@pytest.mark.parametrize("example", ["ddp", "trainer"])
def test_an_example_ends_with_its_unbalanced_loops_weights(example, tmp_path):
    # Each rank's are all long or all short, in DDP's order, so that some must move.
    (tmp_path / "shapes.json").write_text(
        str([[30 + at, [9, 4]] if at % 2 else [3 + at, []] for at in range(16)])
    )
    flags = "--steps", 2, "--shapes", tmp_path / "shapes.json"

    def run(*more):
        script, saved = ROOT / "examples" / "balancing" / f"{example}.py", tmp_path / "result.pt"
        result = torchrun(2, script, "--save", saved, *flags, *more)
        assert result.returncode == 0, result.stderr
        return torch.load(saved)

    plain, balanced = run(), run("--balance")
    torch.testing.assert_close(balanced["weights"], plain["weights"], rtol=1e-6, atol=1e-7)
    assert any(not torch.equal(each, plain["weights"][name]) for name, each in balanced["weights"].items())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in CASES:
        check_gradients(case, dist.get_rank())
    check_any_item(dist.get_rank())
    check_inside_ddp(dist.get_rank())
    with pytest.raises(PlaitError, match="on rank 2: each of the 1 items needs a length"):
        post_balance([0], [1] * (1 + (dist.get_rank() == 2)))
    pair = dist.new_group([1, 2])
    if dist.get_rank():
        assert (
            len(
                post_balance([0, 1] * (dist.get_rank() - 1), [4, 4] * (dist.get_rank() - 1), group=pair).items
            )
            == 1
        )
    dist.destroy_process_group()

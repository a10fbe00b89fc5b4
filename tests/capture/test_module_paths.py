import gc

import pytest
import torch
from torch import nn

from rankscope.core.capture.module_paths import ModulePaths


class Probe(nn.Module):
    """Asks for its own path while it runs."""

    def forward(self, paths):
        return paths.path_of(self)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.probe = Probe()

    def forward(self, paths):
        return self.probe(paths)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, paths):
        return [block(paths) for block in self.blocks]

    def improvise(self, paths):
        return Probe()(paths)


PATHS = ["Net.blocks.0.probe", "Net.blocks.1.probe"]


@pytest.fixture
def paths():
    return ModulePaths()


def test_a_module_is_named_by_its_owners(paths):
    assert Net()(paths) == PATHS


def test_the_owner_is_found_when_its_method_is_called_directly(paths):
    assert Net().forward(paths) == PATHS


def test_wrappers_are_left_out(paths):
    assert nn.DataParallel(Net())(paths) == PATHS


def test_a_function_that_takes_the_model_and_wraps_it_adds_no_name(paths):
    def train(net):
        return nn.DataParallel(net)(paths)

    assert train(Net()) == PATHS


def test_wrapping_later_changes_no_name(paths):
    net = Net()
    net(paths)
    wrapper = nn.DataParallel(net)
    assert (wrapper(paths), paths.path_of(wrapper)) == (PATHS, "Net")


def test_a_part_that_first_ran_alone_is_renamed_with_its_model(paths):
    net, outdated = Net(), []
    paths.outdated.connect(outdated.append)
    assert net.blocks[1](paths) == "Block.probe"
    assert net(paths) == PATHS
    assert id(net.blocks[1].probe) in outdated


def test_two_models_of_one_class_differ(paths):
    first, second = Block(), Block()
    assert [first(paths), second(paths)] == ["Block.probe", "Block#2.probe"]


def test_modules_made_later_or_on_the_spot(paths):
    net = Net()
    net(paths)
    net.blocks[0].probe = Probe()
    net.blocks.append(Block())
    assert net(paths) == [*PATHS, "Net.blocks.2.probe"]
    assert net.improvise(paths) == "Net.Probe"


def test_a_shared_module_is_named_after_each_caller(paths):
    net = Net()
    net.blocks[1].probe = net.blocks[0].probe
    assert net(paths) == PATHS
    assert paths.path_of(net.blocks[1].probe) == PATHS[0]


def test_so_are_its_children_and_a_module_that_nobody_owns(paths):
    net, shared = Net(), Block()
    for block in net.blocks:
        block.probe = shared
    assert net(paths) == [f"{path}.probe" for path in PATHS]
    other, loose = Net(), Probe()
    for block in other.blocks:
        vars(block)["probe"] = loose
    assert other(paths) == ["Net#2.blocks.0.Probe", "Net#2.blocks.1.Probe"]


def test_a_dead_model_is_let_go_and_frees_its_name(paths):
    block = Block()
    block.weight = nn.Parameter(torch.ones(1))
    block(paths)
    address, outdated = id(block), []
    paths.outdated.connect(outdated.append)
    del block
    gc.collect()
    assert address in outdated
    assert Block()(paths) == "Block.probe"

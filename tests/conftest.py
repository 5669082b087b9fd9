import pytest

pytest.register_assert_rewrite("tests.support.cases")


@pytest.fixture(scope="session", autouse=True)
def forked_ranks():
    from tests.support.processes.forks import forking_ranks

    with forking_ranks():
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with small models, tied and untied, and the data files that `save_data` lists."""
    from tests.support.tiny import save_data, save_model

    folder = tmp_path_factory.mktemp("tiny")
    save_model(folder / "untied")
    save_model(folder / "tied", tied=True)
    save_model(folder / "deep", layers=4)
    save_model(folder / "deep_tied", tied=True, layers=4)
    save_model(folder / "odd", tied=True, layers=4, heads=(6, 3), ffn=47)
    save_data(folder)
    return folder


@pytest.fixture(scope="session")
def omni(tmp_path_factory):
    """A folder with a small piece of every kind, and the data files that `omni.save_data` lists."""
    from tests.support.omni import HAS_LIBRARIES, save_data, save_pieces
    from tests.support.processes.shortcuts import sizing_generators_once

    if not HAS_LIBRARIES:
        pytest.skip("needs diffusers, soundfile, soxr and av")
    folder = tmp_path_factory.mktemp("omni")
    save_pieces(folder)
    save_data(folder)
    with sizing_generators_once():
        yield folder


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with a small model of each released family, and the files that `families.save_data` lists."""
    from tests.support.models.families import FAMILIES, save_data, save_family

    folder = tmp_path_factory.mktemp("released")
    for name in FAMILIES:
        save_family(folder / name, name)
    save_data(folder)
    return folder

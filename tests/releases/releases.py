"""Each release beside the module that defines what is recorded from it. No name is used twice."""

from tests.releases import chains, chains_0_2, chains_0_3

RELEASES = {"0.1.0": chains, "0.2.0": chains_0_2, "0.3.0": chains_0_3}


def values_of(module):
    """All that is pickled and written as a config."""
    trained = {name: run.tx for name, run in module.runs().items()}
    return trained | module.other_values() | module.schedules()

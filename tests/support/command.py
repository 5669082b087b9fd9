import sys

from tests.support.processes import forks

PLAIT = [sys.executable, "-m", "plait"]


def plait(*arguments, timeout=600, fresh=False, **environment):
    """Runs the command. A `fresh` process and its ranks import everything, as a user's do."""
    return forks.run([([*PLAIT, *arguments], forks.ENVIRONMENT | environment)], timeout=timeout, fresh=fresh)


def assert_one_clear_message(result, *phrases):
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    (message,) = result.stderr.splitlines()
    for phrase in phrases:
        assert phrase in message

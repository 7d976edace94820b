from tools import public_interface


def test_the_public_interface_is_the_snapshot():
    """A released line never goes. To add lines on purpose, run `python -m tools.public_interface`."""
    assert public_interface.describe() == public_interface.SNAPSHOT.read_text().splitlines()

"""A private network for commands that listen beyond loopback, so that nothing else can reach them."""

import subprocess

ADDRESS = "198.51.100.1"
"""Its one address beside loopback, from a range that is reserved for documentation."""


def wrapper(*options):
    """The words to put before a command. `options` are further ones of `unshare`."""
    script = f'ip link set lo up && ip address add {ADDRESS}/32 dev lo && exec "$@"'
    return ["unshare", "--user", "--map-root-user", "--net", *options, "sh", "-c", script, "sh"]


def is_available():
    try:
        return subprocess.run([*wrapper(), "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False

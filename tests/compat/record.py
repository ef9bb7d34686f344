"""Records a release: `python -m tests.compat.record VERSION COMMIT` writes `releases/VERSION`.

The commit's own code does the writing, in a neutral folder and in new Linux namespaces. So the files hold no path or
host name of this machine, `up --listen` can be reached from nowhere, and no process outlives the recording.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.compat import namespace

HERE = Path(__file__).resolve().parent
NEUTRAL = Path("/tmp/rollstream-compat")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("version", help="the name of the new folder, such as 0.1.0")
    parser.add_argument("commit", help="the release's commit or tag")
    arguments = parser.parse_args()
    if (target := HERE / "releases" / arguments.version).exists():
        sys.exit(f"{target} exists, and a release is recorded only once")
    if NEUTRAL.exists():
        sys.exit(f"{NEUTRAL} is left from an earlier recording: remove it")

    (tree := NEUTRAL / "source").mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=HERE.parents[1])
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    shutil.copytree(HERE, tree / "tests/compat", dirs_exist_ok=True)
    private = ["--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*namespace.wrapper(*private), sys.executable, "-m", "tests.compat.write_release", NEUTRAL]
    if subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree / "src")}).returncode:
        sys.exit(f"the recording failed; its logs are in {NEUTRAL}")

    _refuse_private_text(NEUTRAL / "release")
    shutil.copytree(NEUTRAL / "release", target)
    shutil.rmtree(NEUTRAL)


def _refuse_private_text(folder):
    """Tracebacks name the files of Python and its packages, which are wherever this machine keeps them."""
    private = [sys.prefix, sys.base_prefix + "/lib", f"{Path.home()}/", str(HERE.parents[1])]
    for path in folder.rglob("*"):
        if path.is_file() and (found := [text for text in private if text.encode() in path.read_bytes()]):
            sys.exit(f"{path} holds {found[0]}, which is a path of this machine")


if __name__ == "__main__":
    main()

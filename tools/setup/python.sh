# shellcheck shell=bash
# The Python environment of the end-to-end tests and the linters. The product itself needs no Python.

VENV=$CACHE/python
REQUIREMENTS=$ROOT/tools/setup/requirements.txt

create_venv() {
  say "installing the tests' Python packages into $1 (once; PyTorch makes it several GB)"
  python3 -m venv "$1"
  "$1/bin/python" -m pip install --quiet --no-compile --no-cache-dir -r "$REQUIREMENTS" >&2 ||
    fail "could not install $REQUIREMENTS; check the network and the free space in $CACHE"
}

need_python() {
  need_packages python3 python3-venv
  provide "$VENV" "$(python3 --version; cat "$REQUIREMENTS")" create_venv
}

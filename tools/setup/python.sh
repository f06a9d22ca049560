# shellcheck shell=bash
# The Python environment of the end-to-end tests and the linters. The product itself needs no Python.

VENV=$CACHE/python
REQUIREMENTS=$ROOT/tools/setup/requirements.txt

# A changed list is installed over the old one, since PyTorch takes minutes to fetch.
update_venv() {
  say "installing the tests' Python packages into $VENV (once; PyTorch makes it several GB)"
  [[ -x $VENV/bin/pip && $("$VENV/bin/python" --version 2>&1) == "$(python3 --version)" ]] ||
    python3 -m venv --clear "$VENV"
  "$VENV/bin/python" -m pip install --quiet --no-compile --no-cache-dir -r "$REQUIREMENTS" >&2 ||
    fail "could not install $REQUIREMENTS; check the network and the free space in $CACHE"
}

need_python() {
  need_packages python3 python3-venv
  once "$VENV" .installed "$(python3 --version; cat "$REQUIREMENTS")" update_venv
}

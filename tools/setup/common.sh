# shellcheck shell=bash
# What every set-up step needs: messages, Debian packages, and folders in the download cache.

# Downloads live outside the checkout, so that every clone on this machine shares them.
# shellcheck disable=SC2034  # The other steps read it.
CACHE=${TANDEM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tandem}

say() { printf 'tandem: %s\n' "$*" >&2; }

fail() {
  say "$*"
  exit 1
}

has() { command -v "$1" >/dev/null; }

# need_packages NAME...: installs those of these Debian packages that are missing.
need_packages() {
  if ! has dpkg-query; then
    say "this system has no Debian packages; expecting its equivalents of: $*"
    return
  fi
  local name missing=() as_root=()
  for name in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status} ' "$name" 2>/dev/null) =~ (^| )installed ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0

  local remedy="as root, run: apt-get update && apt-get install ${missing[*]}"
  if ((EUID != 0)); then
    has sudo || fail "packages are missing, and so is sudo; $remedy"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  "${apt[@]}" update >&2 || say "some package lists could not be updated; trying with those at hand"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 </dev/null ||
    fail "could not install the packages; $remedy"
}

# once FOLDER STAMP RECIPE COMMAND...: runs COMMAND unless FOLDER/STAMP holds this RECIPE (any text that
# changes when the folder's contents should). The stamp is written last, so an interrupted run is redone,
# and a lock keeps two runs from filling one folder. In a condition `set -e` is off, so there COMMAND must
# stop with `fail`.
once() {
  local folder=$1 stamp=$1/$2 recipe=$3
  shift 3
  mkdir -p "$(dirname "$folder")"
  (
    flock -w 3600 9 || fail "another set-up has held $folder.lock for an hour; stop it and try again"
    [[ -f $stamp && $(<"$stamp") == "$recipe" ]] && exit
    rm -f "$stamp"
    "$@"
    printf '%s\n' "$recipe" >"$stamp"
  ) 9>"$folder.lock"
}

afresh() {
  rm -rf "${*: -1}"
  "$@"
}

# provide FOLDER RECIPE COMMAND...: once for each RECIPE, empties FOLDER and runs `COMMAND... FOLDER`.
provide() { once "$1" .complete "$2" afresh "${@:3}" "$1"; }

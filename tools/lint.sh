#!/usr/bin/env bash
# Checks formatting and runs the linters, on the named files or on all that git does not ignore.
#
#   tools/lint.sh [FILE...]

# shellcheck source=tools/setup/all.sh
. "$(dirname "$(readlink -f "$0")")/setup/all.sh"

need_packages git
files=()
for argument; do
  [[ -f $argument ]] || { say "$argument is not a file; usage: tools/lint.sh [FILE...]" && exit 2; }
  files+=("$(realpath --relative-to "$ROOT" -- "$argument")")
done
cd "$ROOT"
if (($# == 0)); then
  mapfile -d '' files < <(git ls-files -z --cached --others --exclude-standard)
  ((${#files[@]})) || fail "git lists no files in $ROOT; name the files to check"
fi

cpp=() python=() typed=() shell=() scripts=()
for file in "${files[@]}"; do
  [[ -f $file ]] || continue
  case $file in
    *.cc | *.h | *.cu | *.cuh | *.inc) cpp+=("$file") ;;
    tests/*.py) python+=("$file") ;;
    *.py) python+=("$file") typed+=("$file") ;;
    *.js) scripts+=("$file") ;;
    *.sh | *.bash | .ci/run) shell+=("$file") ;;
  esac
done

failures=()
# check NAME COMMAND...: goes on after a failure, so that one run shows everything.
check() {
  say "$1"
  "${@:2}" || failures+=("$1")
}

need_python
if ((${#shell[@]})); then
  need_packages shellcheck
  check shellcheck shellcheck --external-sources "${shell[@]}"
fi
if ((${#python[@]})); then
  check "ruff format" "$VENV/bin/python" -m ruff format --quiet --diff "${python[@]}"
  check "ruff check" "$VENV/bin/python" -m ruff check --quiet "${python[@]}"
fi
if ((${#typed[@]})); then
  check mypy "$VENV/bin/python" -m mypy --no-error-summary "${typed[@]}"
fi
if ((${#scripts[@]})); then
  need_packages "${JS_LINT_PACKAGES[@]}"
  # NODE_PATH lets a Node that is not Debian's find Debian's modules.
  check eslint env NODE_PATH=/usr/share/nodejs eslint --format unix --max-warnings 0 "${scripts[@]}"
  check tsc tsc --project tools/serve/page
fi
if ((${#cpp[@]})); then
  need_build_packages
  need_test_packages
  need_packages "${CPP_LINT_PACKAGES[@]}"
  want_llama_cpp
  check clang-format clang-format --dry-run --Werror "${cpp[@]}"

  # Configured only for its units and their flags, and again each time, to find new files.
  use_fetched_toolkit "" 37
  configure build-lint "${CUDA_OPTIONS[@]}"
  cmake build-lint >/dev/null
  xgrammar=(build-lint/third_party/xgrammar-*/{cpp,include,3rdparty/picojson,3rdparty/dlpack/include})
  check clang-tidy "$VENV/bin/python" tools/checks/tidy.py --build build-lint --cuda "$CUDA11" \
    --passes "$CACHE/clang-tidy" --include "$LLAMA_CPP/include" "${xgrammar[@]/#/--include=}" \
    --jobs "$(job_count)" "${cpp[@]}"
fi

((${#failures[@]} == 0)) || fail "lint failed: ${failures[*]}"
say "lint passed"

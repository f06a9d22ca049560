# shellcheck shell=bash
# Configures and compiles a build folder.

# configure FOLDER CMAKE_OPTION...: starts FOLDER's configuration afresh if the options, the compiler
# variables or MPI have changed, since CMake can neither change compilers nor forget an option.
configure() {
  local folder=$1 stamp=$1/options.txt log=$1/configure.log options
  shift
  set -- "${HOST_OPTIONS[@]}" "$@"
  options=$(printf '%s\n' "$ROOT" "$@" "${CXX:-}" "${CXXFLAGS:-}" "${CUDAHOSTCXX:-}" "${CUDAFLAGS:-}" \
    "$(command -v mpicxx || true)")
  [[ -f $stamp && -f $folder/build.ninja && $(<"$stamp") == "$options" ]] && return
  mkdir -p "$folder"
  rm -rf "$stamp" "$folder/CMakeCache.txt" "$folder/CMakeFiles"
  if ! cmake -S "$ROOT" -B "$folder" -G Ninja --no-warn-unused-cli "$@" >"$log" 2>&1; then
    cat "$log" >&2
    fail "CMake could not configure $folder; its reason is above"
  fi
  printf '%s\n' "$options" >"$stamp"
}

# One job per core, but no more than fit in memory at 1.5 GB each.
job_count() {
  awk -v cores="$(nproc)" '/^MemAvailable:/ { fit = int($2 / 1500000) }
    END { print (fit < 1 ? 1 : fit < cores ? fit : cores) }' /proc/meminfo
}

# compile FOLDER TARGET...: all build folders share their host objects through ccache.
compile() {
  local folder=$1
  shift
  CCACHE_BASEDIR=$ROOT cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(job_count)}" \
    --target "$@" >&2 </dev/null || fail "the build in $folder failed; the compiler's reason is above"
}

# run_unit_tests FOLDER
run_unit_tests() { (cd "$1" && ctest --output-on-failure --no-tests=error --timeout 1200); }

#!/usr/bin/env bash
# Builds the threaded tests under ThreadSanitizer, and runs them. Arguments go to GoogleTest.

# shellcheck source=tools/setup/all.sh
. "$(dirname "$(readlink -f "$0")")/../../tools/setup/all.sh"

need_build_packages
need_test_packages
configure "$ROOT/build-threads" -DTANDEM_CUDA=OFF -DTANDEM_TSAN=ON
compile "$ROOT/build-threads" threads_test

# The million exchanges take the same paths as the short ones, and the sanitizer makes them slow.
filter='-*AMillion*'
[[ ${TANDEM_TEST_FULL:-} != 1 ]] || filter='*'
# g++ 12's sanitizer cannot start under the wider address randomisation of recent kernels.
cd "$ROOT/build-threads"
TSAN_OPTIONS="halt_on_error=1 ${TSAN_OPTIONS:-}" timeout 1200 setarch --addr-no-randomize \
  tests/threads_test --gtest_brief=1 "--gtest_filter=$filter" "$@"

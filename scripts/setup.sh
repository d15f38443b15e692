# Sourced by the other scripts. Brings .venv in line with the lock files, and sets `root` and `venv`.
# It writes only to stderr and keeps the working directory, so the caller's output and relative paths are its own.
# shellcheck shell=bash

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv
stamp=$venv/v41-set-up
locks=("$root/requirements.lock" "$root/recipe/v41/plugin/launcher/vllm.lock")

say() { echo "v41 set-up: $*" >&2; }

fail() {
    say "$*"
    exit 1
}

# The checkout's path counts too: the editable install points at it.
fingerprint() { sha256sum "${locks[@]}" "$root/pyproject.toml" "$root/recipe/v41/__init__.py"; }

is_current() { [[ -x $venv/bin/python && -x $venv/bin/v41 && -f $stamp && $(<"$stamp") == "$(fingerprint)" ]]; }

is_supported() { "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; }

# bash runs no trap while a foreground command runs, so long steps go to the background.
interruptible() {
    "$@" &
    wait $!
}

stop() {
    # shellcheck disable=SC2046
    kill $(jobs -p) 2>/dev/null || true
    wait
    say "interrupted; run the same command again to go on"
    exit "$1"
}

find_python() {
    if [[ -n ${PYTHON:-} ]]; then
        is_supported "$PYTHON" || fail "PYTHON is '$PYTHON'; it must name a Python from 3.11 to 3.13"
        python=$PYTHON
        return
    fi
    for python in python3 python3.13 python3.12 python3.11; do
        if is_supported "$python"; then return; fi
    done
    fail "there is no Python from 3.11 to 3.13 on PATH; install one, or name it in PYTHON"
}

# Installers write these two files last. Without them a package was cut short, yet it would pass for installed.
forget_unfinished_packages() {
    local info
    for info in "$venv"/lib/python*/site-packages/*.dist-info; do
        [[ -f $info/INSTALLER && -f $info/RECORD ]] || rm -rf -- "$info"
    done
}

find_installer() {
    if uv --version &>/dev/null; then
        installer=(uv pip install --python "$venv/bin/python")
    elif "$venv/bin/python" -m ensurepip &>/dev/null; then
        installer=("$venv/bin/python" -m pip install)
    elif python3 -m pip --python "$venv/bin/python" --version &>/dev/null; then
        installer=(python3 -m pip --python "$venv/bin/python" install)
    else
        fail "this Python has neither pip nor ensurepip; on Debian and Ubuntu, install python3-venv"
    fi
}

set_up() {
    local python installer
    rm -f -- "$stamp"
    if ! is_supported "$venv/bin/python"; then
        find_python
        say "making $venv with $("$python" --version)"
        "$python" -m venv --clear --without-pip "$venv"
    fi
    forget_unfinished_packages
    find_installer
    say "installing the locked packages; the first time, that is 8 GB and takes some minutes"
    interruptible "${installer[@]}" --no-deps --require-hashes --only-binary :all: -r "${locks[0]}" -r "${locks[1]}" ||
        fail "the packages could not be installed (see above); run the same command again to go on"
    interruptible "${installer[@]}" --no-deps --no-build-isolation --editable "$root" ||
        fail "v41 itself could not be installed (see above)"
    fingerprint >"$stamp"
    say "done"
}

if ! is_current; then
    trap 'stop 130' INT
    trap 'stop 143' TERM
    mkdir -p -- "$root/.cache"
    {
        if ! flock --nonblock 9; then
            say "waiting for another set-up of this checkout"
            interruptible flock 9
        fi
        is_current || set_up
    } >&2 9>"$root/.cache/setup.lock"
    trap - INT TERM
fi

"""Ubuntu's restriction of user namespaces, since 24.04, and the commands that lift it."""

import os
import shlex
import shutil
from pathlib import Path

SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
PROFILES = Path("/etc/apparmor.d")
# It takes every capability from bubblewrap's children, but the fork server makes namespaces too.
UBUNTU_PROFILE = "bwrap-userns-restrict"


def restricts_namespaces() -> bool:
    try:
        return SWITCH.read_text().strip() == "1"
    except OSError:
        return False


def how_to_allow_namespaces() -> str:
    """Each command is on a line of its own."""
    found = shutil.which("bwrap")
    program = os.path.realpath(found) if found else "/usr/bin/bwrap"
    rules = f'abi <abi/4.0>, profile bwrap "{program}" flags=(unconfined) {{ userns, }}'
    setting, own = f"kernel.{SWITCH.name}=0", PROFILES / UBUNTU_PROFILE
    for_bubblewrap = [
        *["sudo apt install bubblewrap libseccomp2"] * (not found),
        # If two profiles name one program, neither applies.
        *[f"sudo ln -sf {own} {PROFILES}/disable/ && sudo apparmor_parser -R {own}"] * own.exists(),
        f"echo {shlex.quote(rules)} | sudo tee {PROFILES}/bwrap",
        f"sudo apparmor_parser -r {PROFILES}/bwrap",
    ]
    for_all = [
        f"sudo sysctl -w {setting}",
        f"echo {setting} | sudo tee /etc/sysctl.d/60-apparmor-namespace.conf",
    ]
    return "\n".join(
        [
            "AppArmor restricts user namespaces here. To allow them for bubblewrap alone:",
            *(f"  {command}" for command in for_bubblewrap),
            "Or for every program, at once and after each boot:",
            *(f"  {command}" for command in for_all),
        ]
    )
